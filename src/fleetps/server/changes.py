"""Which rows of a table have changed since each geo worker last heard."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Changes:
    def __init__(self) -> None:
        self._unseen: dict[int, list[Ids]] = {}
        self._sizes: dict[int, int] = {}

    def follow(self, worker: int) -> None:
        self._unseen[worker], self._sizes[worker] = [np.empty(0, np.int64)], 0

    def note(self, ids: Ids, known_to: int | None = None) -> None:
        for worker, parts in self._unseen.items():
            if worker == known_to or not len(ids):
                continue
            parts.append(ids)
            self._sizes[worker] += len(ids)
            # Whenever it has doubled, so a worker that is away costs at most twice the table's ids.
            if self._sizes[worker] > len(parts[0]):
                parts[:], self._sizes[worker] = [np.unique(np.concatenate(parts))], 0

    def take(self, worker: int) -> Ids:
        ids = np.unique(np.concatenate(self._unseen[worker]))
        self.follow(worker)
        return ids
