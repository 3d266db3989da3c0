"""A shard's tables as they were at the cut, handed out in pieces while training goes on.

A sparse table copies a row aside if it is about to change before it has been handed out. Dense
tables change as a whole in every step, so they are copied whole.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from fleetps import _native
from fleetps.errors import CheckpointError
from fleetps.formats.checkpoint import FLOAT_BYTES, ID_BYTES, Checkpoint, PieceKind, Tensors
from fleetps.storage.shard import Shard

Piece = tuple[PieceKind, str, int, int, Tensors]  # With its key, start and count.

# About ten pieces are in memory at once, counting their copies. That is 4% of a large shard, and
# under a tenth of the memory limit.
_PIECES_A_SHARD, _PIECES_A_LIMIT = 256, 128
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 1 << 20, 16 << 20
_MAX_KEPT_PIECES = 3  # Writes wait while the rows that were copied aside would fill more.
_MAX_DENSE_COPY_BYTES, _DENSE_COPIES_A_LIMIT = 256 << 20, 8


class ShardSnapshot:
    """It holds the tables of `part`, which must have been described in this very moment."""

    def __init__(self, shard: Shard, part: Checkpoint) -> None:
        self._part, limit = part, shard.memory.max_bytes
        self._dense = {key: shard.dense[key] for key in part.dense}
        self._sparse = {key: shard.sparse[key] for key in part.sparse}
        self.nbytes = sum(table.nbytes for table in self._dense.values()) + sum(
            table.rows * _row_bytes(table.width) + table.waiting * ID_BYTES
            for table in part.sparse.values()
        )
        size = min(self.nbytes // _PIECES_A_SHARD, limit // _PIECES_A_LIMIT, _MAX_PIECE_BYTES)
        self._piece_bytes = max(size, _MIN_PIECE_BYTES)
        self._dense_copy_bytes = min(limit // _DENSE_COPIES_A_LIMIT, _MAX_DENSE_COPY_BYTES)
        self._rows_left = {key: table.rows for key, table in part.sparse.items() if table.rows}

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        try:
            for table in self._sparse.values():
                table.begin_snapshot()
            yield
        finally:
            for table in self._sparse.values():
                table.end_snapshot()

    def is_behind(self) -> bool:
        kept = sum(t.snapshot_row_bytes + t.snapshot_waiting_bytes for t in self._sparse.values())
        return kept > _MAX_KEPT_PIECES * self._piece_bytes

    def pieces(self, let_writes_go_on: Callable[[], None] | None) -> Iterator[Piece]:
        """Calls that function as soon as the tables may change: mostly before it returns."""
        stretches = deque(
            (key, start, min(start + step, table.size))
            for key, table in self._dense.items()
            for step in [self._piece_bytes // (FLOAT_BYTES * table.columns)]
            for start in range(0, table.size, step)
        )
        dense = self._dense_pieces(stretches, let_writes_go_on)
        first = list(itertools.islice(dense, 1))
        return itertools.chain(_drain(deque(first)), dense, self._waiting_pieces(), self._rows())

    def _dense_pieces(
        self, stretches: deque[tuple[str, int, int]], let_writes_go_on: Callable[[], None] | None
    ) -> Iterator[Piece]:
        """What is too large to copy is written first, while writes wait."""

        def nbytes(key: str, start: int, stop: int) -> int:
            return (stop - start) * FLOAT_BYTES * self._dense[key].columns

        left = sum(itertools.starmap(nbytes, stretches))
        while stretches and (left > self._dense_copy_bytes or not let_writes_go_on):
            left -= nbytes(*stretches[0])
            yield self._dense_piece(*stretches.popleft())
        try:
            copies = deque(itertools.starmap(self._dense_piece, stretches))
        except MemoryError:
            yield from itertools.starmap(self._dense_piece, stretches)
            copies = deque()
        if let_writes_go_on:
            let_writes_go_on()
        yield from _drain(copies)

    def _dense_piece(self, key: str, start: int, stop: int) -> Piece:
        table = self._dense[key]
        values = table.dump(start, stop)
        return "dense", key, table.layout.start + start, stop - start, {"values": values}

    def _waiting_pieces(self) -> Iterator[Piece]:
        for key, table in self._sparse.items():
            nbytes = ID_BYTES * self._part.sparse[key].waiting
            groups = min(-(-nbytes // self._piece_bytes), _native.TABLE_PARTS)
            for group in np.array_split(range(_native.TABLE_PARTS), groups) if groups else ():
                with _naming(key):
                    parts = list(map(table.take_waiting, group))
                ids, usage = map(np.concatenate, zip(*parts, strict=True))
                yield "waiting", key, 0, len(ids), {"ids": ids, "usage": usage}
                while self._kept_row_bytes() > self._piece_bytes:
                    yield self._next_rows()

    def _rows(self) -> Iterator[Piece]:
        while self._rows_left:
            yield self._next_rows()

    def _kept_row_bytes(self) -> int:
        return sum(self._sparse[key].snapshot_row_bytes for key in self._rows_left)

    def _next_rows(self) -> Piece:
        """The table that has copied the most goes next, and gives its copies first."""
        key = max(self._rows_left, key=lambda key: self._sparse[key].snapshot_row_bytes)
        saved, table, left = self._part.sparse[key], self._sparse[key], self._rows_left[key]
        count = min(left, max(1, self._piece_bytes // _row_bytes(saved.width)))
        with _naming(key):
            ids, usage, values = table.take_rows(count)
            if len(ids) != count:
                raise RuntimeError(f"{left - len(ids):,} of its rows were not found")
        self._rows_left[key] -= count
        if count == left:
            del self._rows_left[key]
        return "rows", key, 0, count, {"ids": ids, "usage": usage, "values": values}


def _row_bytes(width: int) -> int:
    return width * FLOAT_BYTES + ID_BYTES


def _drain(pieces: deque[Piece]) -> Iterator[Piece]:
    """Yields the pieces, and holds on to none."""
    while pieces:
        yield pieces.popleft()


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = "the server ran out of memory" if isinstance(error, MemoryError) else error
        raise CheckpointError(
            f"{key} could not be saved as it was at the cut: {cause}. Nothing that was saved "
            "before is harmed. Save again."
        ) from None
