"""Sorts a table's ids in bounded memory, by merging sorted runs from a scratch file."""

import itertools
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from fleetps.protocol.specs import Ids

RUN_IDS = 1 << 21  # About so many ids are in memory together.
_SAMPLES_A_RUN = 1 << 11


class _Run(NamedTuple):
    first: int  # The position of its first id, among all that were added.
    size: int
    samples: Ids  # Every `stride`-th id.


class IdSorter:
    def __init__(self, scratch: IO[bytes]) -> None:
        """The file holds pairs of an id and its position."""
        self._scratch, self._stride = scratch, max(1, RUN_IDS // _SAMPLES_A_RUN)
        self._runs: list[_Run] = []
        self._unsorted: list[Ids] = []
        self.count = self._spilled = 0

    def add(self, ids: Ids) -> None:
        self._unsorted.append(ids.copy())
        self.count += len(ids)
        if self.count - self._spilled >= RUN_IDS:
            self._spill()

    def in_order(self) -> Iterator[tuple[Ids, Ids]]:
        """Yields the ids in rising order, each with the position at which it was added."""
        if not self._runs:
            yield self._sort_run()
            return
        self._spill()
        samples = np.sort(np.concatenate([run.samples for run in self._runs]))
        cuts = samples[_SAMPLES_A_RUN::_SAMPLES_A_RUN].tolist()
        for low, high in itertools.pairwise([None, *cuts, None]):
            pairs = np.concatenate([self._read(run, low, high) for run in self._runs])
            order = pairs[:, 0].argsort(kind="stable")  # This kind merges runs that are sorted.
            yield pairs[order, 0], pairs[order, 1]

    def _sort_run(self) -> tuple[Ids, Ids]:
        ids, self._unsorted = np.concatenate([np.empty(0, np.int64), *self._unsorted]), []
        order = ids.argsort()
        return ids[order], order + self._spilled

    def _spill(self) -> None:
        ids, positions = self._sort_run()
        self._scratch.write(np.stack([ids, positions], 1).data)
        self._runs.append(_Run(self._spilled, len(ids), ids[:: self._stride].copy()))
        self._spilled = self.count

    def _read(self, run: _Run, low: int | None, high: int | None) -> Ids:
        """The run's pairs whose ids lie from `low` up to `high`."""
        start = 0 if low is None else max(0, int(run.samples.searchsorted(low)) - 1) * self._stride
        stop = run.size if high is None else int(run.samples.searchsorted(high)) * self._stride
        self._scratch.seek(16 * (run.first + start))
        data = self._scratch.read(16 * (min(stop, run.size) - start))
        pairs = np.frombuffer(data, np.int64).reshape(-1, 2)
        edges = (None if edge is None else pairs[:, 0].searchsorted(edge) for edge in (low, high))
        return pairs[slice(*edges)]
