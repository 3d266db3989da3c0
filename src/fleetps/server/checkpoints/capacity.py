"""Whether a load fits a server's memory limit, and taking the memory that it needs of a GPU."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetps import _native
from fleetps.errors import CheckpointError
from fleetps.formats.checkpoint import Checkpoint
from fleetps.protocol.placement import Spans
from fleetps.protocol.specs import TableSpec
from fleetps.storage.dense import DenseTable, dense_bytes
from fleetps.storage.shard import Shard
from fleetps.storage.spill import Spill
from fleetps.util.locations import Location
from fleetps.util.text import name_bytes

_MAX_DOUBLED = 0.05  # The share of the new rows' size that old rows may take beside them.


class Incoming(NamedTuple):
    """A sparse table that is to be loaded."""

    source: str  # Its key in the checkpoint.
    key: str
    spec: TableSpec
    table: _native.SparseTable
    with_state: bool


@dataclass
class LoadCapacity:
    shard: Shard
    root: Location
    saved: Checkpoint
    sparse: list[Incoming]
    declared: dict[str, list[int]]  # The sizes in each dense table that the load makes, if need be.
    spans: Spans
    dense: dict[str, DenseTable] = field(default_factory=dict)  # Those that `reserve_gpu` has made.

    def check_limit(self, largest_file_bytes: int) -> bool:
        """Raises unless it fits once the old rows are gone.

        Returns whether those are so few that the new ones may be read in beside them.
        """
        memory = self.shard.memory
        old = sum(table.nbytes for table in self._replaced())
        rows = sum(map(self._rows_bytes, self.sparse))
        new_dense = self._new_dense().values()
        dense = sum(dense_bytes(floats, columns) for floats, columns in new_dense)
        if memory.spill:
            return self._check_spill(memory.spill, dense) and old <= _MAX_DOUBLED * rows
        if (needed := memory.nbytes - old + rows + dense) > memory.max_bytes:
            raise CheckpointError(
                f"{self.root} needs about {name_bytes(needed)} on server {memory.server}, "
                f"whose limit is {name_bytes(memory.max_bytes)}. Load it on more servers, or "
                f"{memory.advice}."
            )
        spare = 0.1 * rows + 4 * largest_file_bytes
        return old <= _MAX_DOUBLED * rows and memory.nbytes + rows + spare < memory.max_bytes

    def _check_spill(self, spill: Spill, dense: int) -> bool:
        """Raises as `check_limit` does. Returns whether the new rows fit beside the old ones."""
        memory, count, nbytes, in_ram = self.shard.memory, 0, 0, dense
        for incoming in self.sparse:
            saved, table = self.saved.sparse[incoming.source], incoming.table
            of_rows = table.bytes_for(self._mine(incoming, saved.rows), 0)
            count, nbytes = count + int(of_rows) // table.row_bytes, nbytes + int(of_rows)
            in_ram += int(table.bytes_for(0, self._mine(incoming, saved.waiting)))
        if not spill.has_room(count, nbytes, in_ram, self._replaced()):
            raise CheckpointError(
                f"{self.root} needs about {name_bytes(nbytes + in_ram)} on server {memory.server}, "
                f"whose limit is {name_bytes(memory.max_bytes)} of memory, and "
                f"{name_bytes(spill.max_bytes)} in {spill.folder} or what that disk has free. Load "
                f"it on more servers, or {memory.advice}."
            )
        return spill.has_room(count + count // 10, nbytes + nbytes // 10, in_ram + in_ram // 10)

    def reserve_gpu(self, beside_old_rows: bool) -> bool:
        """Takes all that the new tables need of the GPU, or raises. No table in use changes.

        Returns whether the new rows may be read in at once: that is, if `beside_old_rows` asks for
        it and there is room. If not, they will overwrite the old rows, which must be out of use.
        """
        if (gpu := self.shard.memory.gpu) is None:
            return beside_old_rows
        server, free, old = self.shard.memory.server, gpu.free_bytes(), self._replaced()
        rows = [(incoming.table, self._most_rows(incoming)) for incoming in self.sparse]
        needed = sum(gpu.rows_bytes(count, table.width) for table, count in rows)
        for floats, columns in self._new_dense().values():
            needed += columns * gpu.in_whole_pages(dense_bytes(floats, 1))
        reusable = sum(map(gpu.held_bytes, old))
        # Only an allocation shows that there is room. But one that cannot succeed is not tried,
        # since it would leave the GPU's other users with no memory for a moment.
        if needed <= free + reusable:
            with contextlib.suppress(MemoryError):
                self._make_dense()
                if beside_old_rows and needed <= free:
                    with contextlib.suppress(MemoryError):
                        gpu.reserve_rows(rows, [])
                        return True
                gpu.reserve_rows(rows, old)
                return False
        self.dense.clear()
        raise CheckpointError(
            f"{self.root} needs about {name_bytes(needed)} of the GPU of server {server}, and "
            f"cannot get it. The tables that it would replace have {name_bytes(reusable)}, and the "
            f"GPU reports {name_bytes(free)} free, not all of which can be used. Nothing was "
            "loaded. Free some of that GPU, or load it on more servers."
        )

    def _make_dense(self) -> None:
        for key, (_, columns) in self._new_dense().items():
            place = self.shard.place_in(self.spans.get(key))
            self.dense[key] = self.shard.memory.device.dense_table(self.declared[key], place)
            self.dense[key].reserve(columns)

    def _share(self, key: str) -> float:
        """The share of a table that this shard has."""
        number, total = self.shard.place_in(self.spans.get(key))
        return (number < total) / total

    def _mine(self, incoming: Incoming, count: int) -> int:
        """About how many of those saved ids come here. An own save has this shard's alone."""
        return int(count * self._share(incoming.key)) if self.saved.only is None else count

    def _replaced(self) -> list[_native.SparseTable]:
        held = self.shard.sparse
        return [held[incoming.key] for incoming in self.sparse if incoming.key in held]

    def _new_dense(self) -> dict[str, tuple[int, int]]:
        """Each table's floats on this shard, and its columns."""
        return {
            key: (math.ceil(sum(sizes) * self._share(key)), self.saved.dense[key].columns)
            for key, sizes in self.declared.items()
            if key not in self.shard.dense
        }

    def _rows_bytes(self, incoming: Incoming) -> int:
        saved = self.saved.sparse[incoming.source]
        rows, waiting = self._mine(incoming, saved.rows), self._mine(incoming, saved.waiting)
        return int(incoming.table.bytes_for(rows, waiting))

    def _most_rows(self, incoming: Incoming) -> int:
        """How many rows a table has here at the height of its load."""
        total = self.saved.sparse[incoming.source].rows
        mean = self._mine(incoming, total)
        rows = min(total, mean + 5 * math.sqrt(mean))  # Five deviations of a share of the hashes.
        if incoming.spec.max_rows:  # It is trimmed after each file.
            files, own = self.saved.files, ("rows", incoming.source)
            largest = max((f.count for f in files if (f.kind, f.table) == own), default=0)
            rows = min(rows, (incoming.spec.max_rows / self.shard.id.total + 1) * 16 / 15 + largest)
        return int(rows)
