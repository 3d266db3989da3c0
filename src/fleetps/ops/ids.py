"""Deduplicating and routing ids. That happens on the host, so it is no op of torch's."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fleetps import _native

# The shards that have a table's rows: the first, how many, and how many the job has.
Span = tuple[int, int, int]

MAX_IDS = 1 << 29  # Positions, and the slots that hold them, are 32-bit.


class Unique:
    """A batch's distinct `ids`, ordered by the shard that owns them. It keeps no part of it."""

    __slots__ = ("array", "counts", "ids", "positions")

    def __init__(self, ids: Tensor, span: Span = (0, 1, 1)) -> None:
        self.array, positions, counts = _deduplicated([_as_matrix(ids)], [1], [span]).arrays()
        self.ids = torch.from_numpy(self.array)
        # This has the position of each input in `ids`, in the input's shape.
        self.positions = torch.from_numpy(positions.reshape(ids.shape))
        self.counts: list[int] = counts.tolist()  # Of each shard's ids.


class UniqueByTable:
    """The same for several tables at once, each of which has one or more lookups.

    `array` has each table's distinct ids in turn, and `counts` has a row for each table. Lookups
    are numbered through all tables, and `positions` has those of each lookup in turn.
    """

    __slots__ = ("_batch", "array", "counts", "lookup_counts", "positions", "sizes")

    def __init__(self, lookups: Iterable[list[Tensor]], spans: Sequence[Span]) -> None:
        matrices: list[Any] = []
        self.lookup_counts = []  # Of each table.
        for own in lookups:
            matrices += map(_as_matrix, own)
            self.lookup_counts.append(len(own))
        self.sizes = [matrix[1] * matrix[2] for matrix in matrices]  # Of each lookup.
        self._batch = _deduplicated(matrices, self.lookup_counts, spans)
        self.array, self.positions, counts = self._batch.arrays()
        self.counts = counts.reshape(len(spans), -1)

    def match(self, table: int, ids: Tensor) -> int:
        """Returns the number of that table's lookup of just these ids, in this order, or -1."""
        return self._batch.match(table, _as_matrix(ids))

    def locate(self, table: int, ids: Tensor) -> Tensor | None:
        """Returns each id's position among that table's distinct ids, if it has them all."""
        positions = ids.new_empty(ids.shape, dtype=torch.int32)
        has_all = self._batch.locate(table, _as_matrix(ids), positions.data_ptr())
        return positions if has_all else None


def are_below(ids: Tensor, size: int) -> bool:
    """Whether every id is a row number of a table of that size."""
    return _native.are_below(_as_matrix(ids), size)


def _deduplicated(
    lookups: list[Any], lookup_counts: list[int], spans: Sequence[Span]
) -> _native.BatchIds:
    if (count := sum(lookup[1] * lookup[2] for lookup in lookups)) > MAX_IDS:
        raise ValueError(f"{count} ids are over the limit of {MAX_IDS}. Split the batch.")
    return _native.BatchIds(lookups, lookup_counts, spans)


def _as_matrix(ids: Tensor) -> Any:
    """Returns `_native.IdMatrix`, followed by the tensor that must stay alive while it is used."""
    if not ids.is_cpu:
        raise ValueError(f"ids must be on the CPU, not on {ids.device}")
    if ids.dtype is not torch.int64:
        raise ValueError(f"ids must be {torch.int64}, not {ids.dtype} {list(ids.shape)}")
    shape = ids.shape
    if len(shape) == 1 or (len(shape) == 2 and shape[1] == 1):
        return ids.data_ptr(), 1, shape[0], 0, ids.stride(0), ids
    if len(shape) == 2 and not ids.is_contiguous():
        return ids.data_ptr(), *shape, *ids.stride(), ids
    ids = ids.contiguous()
    return ids.data_ptr(), 1, ids.numel(), 0, 1, ids
