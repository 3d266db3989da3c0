"""The memory that a server's tables may take, over all of its shards."""

import contextlib
import hashlib
from collections.abc import Iterator

from fleetps import _native
from fleetps.errors import FleetError, TableFullError
from fleetps.protocol.placement import DenseLayout, ShardId
from fleetps.protocol.specs import TableSpec
from fleetps.storage.dense import DenseTable, dense_bytes
from fleetps.storage.devices import open_device
from fleetps.util.text import name_bytes


class StorageError(FleetError):
    """A table's rows on disk cannot be read. Every later call on that table raises it too."""


class TableMemory:
    """Makes tables on the server's device, and counts them against its limit."""

    def __init__(self, device: str, max_bytes: int, threads: int = 1) -> None:
        self.server = 0  # Errors name the server by this index.
        self.max_bytes = max_bytes
        self.device = open_device(device, threads)
        self.gpu, self.threads = self.device.gpu, self.device.threads
        self._dense_bytes = 0
        self._charged: dict[tuple[str, ShardId], int] = {}  # The bytes of each dense table.
        self._budget = _native.Budget()  # Sparse tables share what the dense ones leave.
        self._budget.limit = max_bytes

    @property
    def nbytes(self) -> int:
        return self._dense_bytes + self._budget.used

    @property
    def free_bytes(self) -> int:
        """How much more it can take, in the units of a table's `nbytes`, counting any disk."""
        return max(0, self._budget.limit - self._budget.used)

    def make_dense(
        self, key: str, sizes: list[int], columns: int, made: DenseTable | None, shard: ShardId
    ) -> DenseTable:
        if sum(sizes) >= 2**53:
            raise ValueError(f"the sizes of {key} are out of range")
        layout = DenseLayout(sizes, shard)
        nbytes = dense_bytes(layout.stop - layout.start, max(columns, 1))
        try:
            if nbytes > self._budget.limit - self._budget.used:
                raise MemoryError
            table = made or self.device.dense_table(sizes, shard)
            table.reserve(columns)
        except MemoryError:
            raise self.full_error(f"{key} needs {name_bytes(nbytes)}, and does not fit") from None
        self._dense_bytes += nbytes
        self._budget.limit -= nbytes
        self._charged[key, shard] = nbytes
        return table

    def release_dense(self, key: str, shard: ShardId) -> None:
        nbytes = self._charged.pop((key, shard))
        self._dense_bytes -= nbytes
        self._budget.limit += nbytes

    def make_sparse(self, spec: TableSpec, shard: ShardId) -> _native.SparseTable:
        """An empty table, which counts towards the limit from its first row."""
        digest = hashlib.blake2b(f"{spec.seed}:{spec.name}".encode(), digest_size=8)
        return self.device.sparse_table(
            spec.dim,
            normal=spec.initializer == "normal",
            scale=spec.init_scale,
            seed=int.from_bytes(digest.digest(), "little"),
            pushes=spec.count_filter or 0,
            probability=spec.probability or 1,
            max_rows=spec.max_rows and (spec.max_rows + shard.number) // shard.total,
            budget=self._budget,
        )

    @contextlib.contextmanager
    def overdraft(self) -> Iterator[None]:
        """Lifts the limit for a load that was estimated to fit, and must not stop half way."""
        self._budget.limit += self.max_bytes
        try:
            yield
        finally:
            self._budget.limit -= self.max_bytes

    def full_error(self, what: str) -> TableFullError:
        source = "the system gives"
        if self.gpu:
            source = f"its GPU gives, which has {name_bytes(self.gpu.free_bytes())} free"
        return TableFullError(
            f"{what}: server {self.server} holds {name_bytes(self.nbytes)} of tables, and its "
            f"limit is {name_bytes(self.max_bytes)}, or what {source}. It goes on serving, "
            "and can save. Load the checkpoint on more servers, raise --max-memory "
            "(FLEETPS_MAX_MEMORY), or bound the table with max_rows or fleet.shrink()."
        )
