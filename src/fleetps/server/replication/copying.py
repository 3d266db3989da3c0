"""Makes the first copy of a shard on another server, while training goes on.

The primary walks through its sparse tables and sends their ids as they are. Each piece also has
the ids that have changed since the piece before. The last piece has the dense tables and the job's
state, and from there the new backup follows the log. So one pass is enough, and no log piles up.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec.structs import astuple

from fleetps import _native
from fleetps.errors import FleetError
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.protocol.specs import Ids
from fleetps.storage import mutations
from fleetps.storage.observers import Applied
from fleetps.storage.shard import Shard

PIECE_BYTES = 2 << 20  # Reading or writing so much keeps a server busy for a few milliseconds.
_RECORD_BYTES = 20
# After these a table is another, and its copy must begin again.
_RESTARTS = m.ResetState, m.SetSteps, mutations.DropTable, mutations.ReplaceSparse


class ShardReader:
    def __init__(self, shard: Shard) -> None:
        self.is_outdated = False
        self.has_walked = False
        self.read_bytes = 0
        self._shard, self._walk = shard, _walk(shard)
        self._changed: dict[str, list[Ids]] = defaultdict(list)
        self._changed_bytes = 0

    @property
    def is_behind(self) -> bool:
        """Whether workers change the shard faster than it is copied, and so must wait."""
        return self._changed_bytes > 8 * PIECE_BYTES

    def note(self, applied: Applied) -> None:
        mutation, changed = applied.mutation, list(applied.removed.items())
        if isinstance(mutation, mutations.MakeDeferredWrite):
            mutation = mutation.write
        if isinstance(mutation, mutations.ApplyPush):
            parts = (each for rows in mutation.push.rows for each in self._shard.by_table(rows))
            changed += [(key, ids.copy()) for key, ids, _ in parts]
        elif isinstance(mutation, m.WriteRows | m.RenormRows):
            changed.append((mutation.key, mutation.ids.copy()))
        elif isinstance(mutation, (*_RESTARTS, mutations.FinishLoad)):
            self.is_outdated = True
        for key, ids in () if self.is_outdated else changed:
            self._changed[key].append(ids)
            self._changed_bytes += len(ids) * _bytes_an_id(self._shard.sparse[key])

    def read_piece(self) -> list[r.Records]:
        """All changed ids go in every piece, so the copy never has more than a bound allows."""
        # The walk goes further than the changes, so it ends even while the tables grow.
        ids, nbytes, goal = self._changed, 0, self._changed_bytes + PIECE_BYTES // 2
        self._changed, self._changed_bytes = defaultdict(list), 0
        for key, found, found_bytes in self._walk:
            ids[key].append(found)
            if (nbytes := nbytes + found_bytes) >= goal:
                break
        else:
            self.has_walked = True
        self.read_bytes += nbytes
        return [self._read(key, parts) for key, parts in ids.items()]

    def read_last(self, index: int, entry: r.Entry) -> tuple[list[r.Records], r.LastPiece]:
        shard = self._shard
        for key in shard.sparse:  # Each table's step goes, whether or not it has a row.
            self._changed[key].append(np.empty(0, np.int64))
        dense = [
            r.DenseCopy(
                r.AddDense(key, table.sizes, table.columns, shard.spans.get(key)),
                table.steps.copy(),
                table.moved,
                table.dump(0, table.size).ravel(),
            )
            for key, table in shard.dense.items()
        ]
        rest = list(shard.deferred), dict(shard.positions), shard.source, shard.has_lost_tables
        return self.read_piece(), r.LastPiece(index, entry, dense, *rest)

    def _read(self, key: str, parts: list[Ids]) -> r.Records:
        table, ids = self._shard.sparse[key], np.concatenate(parts)
        if len(parts) > 1:
            ids = ids[np.sort(np.unique(ids, return_index=True)[1])]
        records, rows = table.read_records(ids)
        spec, span = self._shard.specs[key], self._shard.spans.get(key)
        shape = r.AddSparse(key, spec, table.width - table.dim, span)
        return r.Records(shape, table.step, ids, records.view(np.uint8).ravel(), rows.ravel())


def write_piece(shard: Shard, piece: r.Piece) -> None:
    for each in piece.records or ():
        shard.apply(mutations.AddSparse(*astuple(each.table)))
        table = shard.sparse[each.table.key]
        table.step, records = each.step, each.records.copy().view(np.uint32)
        if table.write_records(each.ids, records, each.rows):
            raise FleetError(str(shard.memory.full_error(f"{each.table.key} does not fit")))
    if (last := piece.last) is None:
        return
    for dense in last.dense:
        shard.apply(mutations.AddDense(*astuple(dense.table)))
        made = shard.dense[dense.table.key]
        made.load(0, dense.values.reshape(dense.table.columns, made.size))
        made.steps[:], made.moved = dense.steps, dense.moved
    shard.deferred, shard.positions, shard.counts = last.deferred, last.positions, last.entry.counts
    shard.source, shard.has_lost_tables = last.source, last.has_lost_tables


def _walk(shard: Shard) -> Iterator[tuple[str, Ids, int]]:
    """Yields every id that the tables have had all along, with a measure of the work it takes."""
    for key, table in list(shard.sparse.items()):
        size = max(1, PIECE_BYTES // 2 // _bytes_an_id(table))
        first = 0
        while first < table.end:  # A row that goes to disk moves to the end, which then grows.
            ids = table.scan(first, first := min(first + size, table.end))
            yield key, ids, max(len(ids) * _bytes_an_id(table), min(size, table.end) * 16)
        for part in range(_native.TABLE_PARTS if table.waiting else 0):
            if len(ids := table.dump_waiting(part)[0]):
                yield key, ids, len(ids) * _RECORD_BYTES


def _bytes_an_id(table: _native.SparseTable) -> int:
    return _RECORD_BYTES + 4 * table.width
