"""The memory that a server's tables may take, over all of its shards."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

from fleetps import _native
from fleetps.errors import ConfigurationError, FleetError, TableFullError
from fleetps.protocol.placement import DenseLayout, ShardId
from fleetps.protocol.specs import TableSpec
from fleetps.storage.dense import DenseTable, dense_bytes
from fleetps.storage.devices import open_device
from fleetps.storage.mutations import AddDense
from fleetps.storage.spill import Spill
from fleetps.util.text import name_bytes


class StorageError(FleetError):
    """A table's rows on disk cannot be read. Every later call on that table raises it too."""


_native.raise_disk_errors_as(StorageError)


class TableMemory:
    """Makes tables on the server's device, and counts them against its limit."""

    def __init__(
        self,
        device: str,
        max_bytes: int,
        threads: int = 1,
        spill_folder: Path | None = None,
        max_spill_bytes: int | None = None,
    ) -> None:
        _check_spill(device, spill_folder, max_spill_bytes)
        self.server = 0  # Errors name the server by this index.
        self.max_bytes = max_bytes
        self.device = open_device(device, threads)
        self.gpu, self.threads = self.device.gpu, self.device.threads
        self._dense_bytes = self._overdrafts = 0
        self._charged: dict[tuple[str, ShardId], int] = {}  # The bytes of each dense table.
        self._budget = _native.Budget()  # Sparse tables share what the dense ones leave.
        self._budget.limit = max_bytes
        self.spill = Spill(spill_folder, max_spill_bytes, self._budget) if spill_folder else None

    @property
    def nbytes(self) -> int:
        """What the tables take of RAM, and of a GPU."""
        return self._dense_bytes + (self.spill.tier.ram_bytes if self.spill else self._budget.used)

    @property
    def free_bytes(self) -> int:
        """How much more it can take, in the units of a table's `nbytes`, counting any disk."""
        if self.spill:
            return self.spill.free_bytes
        return max(0, self._budget.limit - self._budget.used)

    @property
    def advice(self) -> str:
        """How its user can give it more room."""
        if self.spill:
            return "raise --max-spill (FLEETPS_MAX_SPILL) or --max-memory (FLEETPS_MAX_MEMORY)"
        spill = "" if self.gpu else " or give it a --spill-dir (FLEETPS_SPILL_DIR)"
        return f"raise --max-memory (FLEETPS_MAX_MEMORY){spill}"

    def make_dense(self, add: AddDense, shard: ShardId, place: ShardId) -> DenseTable:
        """`place` is the shard's among those that have the table."""
        key, sizes, columns, _, made = add
        if sum(sizes) >= 2**53:
            raise ValueError(f"the sizes of {key} are out of range")
        layout = DenseLayout(sizes, place)
        nbytes = dense_bytes(layout.stop - layout.start, max(columns, 1))
        try:
            if not self._has_room_in_ram(nbytes):
                raise MemoryError
            table = made or self.device.dense_table(sizes, place)
            table.reserve(columns)
        except MemoryError:
            raise self.full_error(f"{key} needs {name_bytes(nbytes)}, and does not fit") from None
        self._dense_bytes += nbytes
        self._budget.limit -= nbytes
        self._charged[key, shard] = nbytes
        if self.spill:
            self.spill.tier.settle()
        return table

    def release_dense(self, key: str, shard: ShardId) -> None:
        nbytes = self._charged.pop((key, shard))
        self._dense_bytes -= nbytes
        self._budget.limit += nbytes

    def make_sparse(self, spec: TableSpec, shard: ShardId) -> _native.SparseTable:
        """An empty table, which counts towards the limit from its first row."""
        if self.gpu and spec.row_dtype != "float32":
            raise ConfigurationError(
                f"table {spec.name!r} has row_dtype={spec.row_dtype!r}, but server {self.server} "
                "keeps its tables on a GPU, which holds only float32 rows. Leave row_dtype out, or "
                "use --device cpu (FLEETPS_DEVICE)."
            )
        make = self.device.sparse_table
        if self.spill:
            make = functools.partial(_native.TieredTable, self.spill.tier)
        digest = hashlib.blake2b(f"{spec.seed}:{spec.name}".encode(), digest_size=8)
        table = make(
            spec.dim,
            normal=spec.initializer == "normal",
            scale=spec.init_scale,
            seed=int.from_bytes(digest.digest(), "little"),
            pushes=spec.count_filter or 0,
            probability=spec.probability or 1,
            max_rows=spec.max_rows and (spec.max_rows + shard.number) // shard.total,
            budget=self._budget,
            row_dtype=spec.row_dtype,
        )
        if isinstance(table, _native.TieredTable):
            table.set_name(f"table {spec.name!r}")
        return table

    @contextlib.contextmanager
    def overdraft(self) -> Iterator[None]:
        """Lifts the limit for a load that was estimated to fit, and must not stop half way."""
        self._lift_limit(1)
        try:
            yield
        finally:
            self._lift_limit(-1)

    def full_error(self, what: str) -> TableFullError:
        source = "or what the system gives"
        if self.gpu:
            source = f"or what its GPU gives, which has {name_bytes(self.gpu.free_bytes())} free"
        elif self.spill:
            source = f"and {self.spill.describe_fullness()}"
        return TableFullError(
            f"{what}: server {self.server} holds {name_bytes(self.nbytes)} of tables, and its "
            f"limit is {name_bytes(self.max_bytes)}, {source}. It goes on serving, and can save. "
            f"Load the checkpoint on more servers, {self.advice}, or bound the table with max_rows "
            "or fleet.shrink()."
        )

    def _has_room_in_ram(self, nbytes: int) -> bool:
        if nbytes <= self._budget.limit - (self.nbytes - self._dense_bytes):
            return True
        if self.spill is None:
            return False
        return nbytes <= min(self.spill.free_bytes, self.spill.tier.room()[2])  # Rows make way.

    def _lift_limit(self, change: int) -> None:
        """With a spill file, RAM keeps its limit, and the rows may use the file's spare room."""
        self._overdrafts += change
        if self.spill:
            self.spill.tier.is_lenient = self._overdrafts > 0
        else:
            self._budget.limit += change * self.max_bytes


def _check_spill(device: str, folder: Path | None, max_bytes: int | None) -> None:
    if max_bytes is not None and folder is None:
        raise ConfigurationError(
            "--max-spill (FLEETPS_MAX_SPILL) is set, but there is no --spill-dir "
            "(FLEETPS_SPILL_DIR). Set that too, or neither."
        )
    if folder is not None and device.startswith("cuda"):
        raise ConfigurationError(
            f"--spill-dir (FLEETPS_SPILL_DIR) is set, but --device (FLEETPS_DEVICE) is {device}, "
            "and a GPU's rows cannot spill to disk. Use cpu, or no spill folder."
        )
