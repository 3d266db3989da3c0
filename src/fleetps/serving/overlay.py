"""A served table's rows: an exported file, under the rows that deltas have changed since."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetps.formats.delta import Change
from fleetps.formats.export import TableFile
from fleetps.formats.row_dtypes import decode
from fleetps.protocol.specs import Floats, Ids, Numbers

_REMOVED = -1  # This is the position of an id that the file has, and that has no row now.
_NO_IDS = np.empty(0, np.int64)


class Overlay(NamedTuple):
    """It is laid out as a `TableFile` is. Later overlays append to `values`, after `used` rows."""

    ids: Ids
    positions: Ids
    values: Numbers
    used: int


class ServedRows:
    """One version of a table, which never changes. Any number of threads may read it."""

    def __init__(self, file: TableFile, overlay: Overlay | None = None) -> None:
        self.file = file
        self.overlay = overlay or Overlay(_NO_IDS, _NO_IDS, file.values[:0].copy(), 0)
        layers: list[Overlay | TableFile] = [self.overlay, file]
        self._layers = [layer for layer in layers if len(layer.ids)]

    def __reduce__(self) -> tuple[Any, ...]:
        used = self.overlay.values[: self.overlay.used]
        return ServedRows, (self.file, self.overlay._replace(values=np.array(used)))

    def __deepcopy__(self, memo: object) -> "ServedRows":
        return self

    @property
    def is_blank(self) -> bool:
        return not self._layers

    @functools.cached_property
    def count(self) -> int:
        ids, positions, *_ = self.overlay
        hidden, shown = _search(self.file.ids, ids)[1], positions != _REMOVED
        return self.file.distinct_ids - int(hidden.sum()) + int(shown.sum())

    def read(self, ids: Ids, out: Floats) -> int:
        """An unknown id reads as zeros. Returns how many of the ids have rows."""
        out[:], known = 0, 0
        for values, where, positions in self._find(ids):
            out[where] = decode(values.take(positions, 0))
            known += len(where)
        return known

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        has_row = np.zeros(len(ids), np.bool_)
        for _, where, _ in self._find(ids):
            has_row[where] = True
        return has_row

    def scan(self, max_rows: int) -> Iterator[tuple[Ids, Numbers]]:
        """Yields every id with its row, as it is stored."""
        for layer in self._layers:
            for first in range(0, len(layer.ids), max_rows):
                ids, positions = (a[first : first + max_rows] for a in (layer.ids, layer.positions))
                shown = positions != _REMOVED
                if layer is self.file:
                    shown = self.file.is_last(first, max_rows) & ~_search(self.overlay.ids, ids)[1]
                if shown.any():
                    yield ids[shown], layer.values.take(positions[shown], 0)

    def with_changes(self, changes: Sequence[Change]) -> "ServedRows":
        """Returns the next version. Of several that are made from this one, use only the last."""
        old, added = self.overlay, sum(len(change.ids) for change in changes)
        if old.used + added > len(old.values):
            old = _compacted(old, added)
        each_ids, each_positions, used = [_NO_IDS], [_NO_IDS], old.used
        for change in changes:
            old.values[used : (end := used + len(change.ids))] = change.values
            each_ids += change.removed, change.ids
            each_positions += np.full(len(change.removed), _REMOVED), np.arange(used, end)
            used = end
        ids, last = _last_of_each(np.concatenate(each_ids))
        ids, positions = _merged(old, ids, np.concatenate(each_positions)[last])
        if any(len(change.removed) for change in changes):
            removed = np.flatnonzero(positions == _REMOVED)
            needless = removed[~_search(self.file.ids, ids[removed])[1]]
            ids, positions = np.delete(ids, needless), np.delete(positions, needless)
        return ServedRows(self.file, Overlay(ids, positions, old.values, used))

    def _find(self, ids: Ids) -> Iterator[tuple[Numbers, Ids, Ids]]:
        """Yields a layer's values, the indexes of the ids that have rows there, and those rows."""
        left = ids.argsort()  # Searches in order share their first steps, and pages.
        for layer in self._layers:
            at, is_found = _search(layer.ids, ids[left])
            where, positions = left[is_found], layer.positions[at[is_found]]
            if layer is self.overlay:
                left, has_row = left[~is_found], positions != _REMOVED
                where, positions = where[has_row], positions[has_row]
            yield layer.values, where, positions


def _search(ordered: Ids, ids: Ids) -> tuple[Ids, NDArray[np.bool_]]:
    """The index of the last entry that is not above each id, and whether it is that id."""
    at = ordered.searchsorted(ids, "right") - 1
    return at, ordered[at] == ids if len(ordered) else np.zeros(len(ids), np.bool_)


def _last_of_each(ids: Ids) -> tuple[Ids, Ids]:
    """The distinct ids in rising order, and the index at which each occurs last."""
    order = ids.argsort()
    ordered, is_first = ids[order], np.ones(len(ids), np.bool_)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first], np.maximum.reduceat(order, np.flatnonzero(is_first))


def _merged(old: Overlay, ids: Ids, positions: Ids) -> tuple[Ids, Ids]:
    at, is_found = _search(old.ids, ids)
    before, is_new = at[~is_found] + 1, ~is_found
    merged = np.insert(old.positions, before, positions[is_new])
    merged[(at + is_new.cumsum())[is_found]] = positions[is_found]
    return np.insert(old.ids, before, ids[is_new]), merged


def _compacted(old: Overlay, added: int) -> Overlay:
    """Moves the rows that are in use to new memory, with room for as many again and `added`."""
    has_row, positions = old.positions != _REMOVED, old.positions.copy()
    used = int(has_row.sum())
    values = np.empty((2 * (used + added), old.values.shape[1]), old.values.dtype)
    old.values.take(positions[has_row], 0, values[:used], "clip")  # This mode makes no copy.
    positions[has_row] = np.arange(used)
    return Overlay(old.ids, positions, values, used)
