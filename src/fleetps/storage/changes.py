"""Which rows of a table have changed since each geo worker last pulled its changes."""

import numpy as np

from fleetps.protocol.specs import Ids


class ChangeTracker:
    def __init__(self) -> None:
        self._unseen: dict[int, list[Ids]] = {}
        # This counts the ids after the first part, which has each id once.
        self._sizes: dict[int, int] = {}
        self._sent: dict[int, tuple[int, Ids]] = {}  # The seq and the ids of the last reply.

    def __contains__(self, worker: int) -> bool:
        return worker in self._unseen

    def track(self, worker: int, unseen: Ids | None = None) -> None:
        self._unseen[worker] = [np.empty(0, np.int64) if unseen is None else unseen]
        self._sizes[worker] = 0

    def forget(self, worker: int) -> None:
        for by_worker in (self._unseen, self._sizes, self._sent):
            by_worker.pop(worker, None)

    def note(self, ids: Ids, known_to: int | None = None) -> None:
        for worker, parts in self._unseen.items():
            if worker == known_to or not len(ids):
                continue
            parts.append(ids.copy())  # The ids may lie in a shared block that is used again.
            self._sizes[worker] += len(ids)
            # Deduplicate once the new ids outnumber the old. That bounds the list at twice the
            # table's size, however long the worker stays away.
            if self._sizes[worker] > len(parts[0]):
                parts[:], self._sizes[worker] = [np.unique(np.concatenate(parts))], 0

    def take(self, worker: int, seq: int, installed_seq: int) -> Ids:
        """The ids of the last reply go again unless the worker installed it, so this may repeat."""
        sent_seq, sent = self._sent.get(worker, (installed_seq, None))
        again = [sent] if sent is not None and sent_seq != installed_seq else []
        ids = np.unique(np.concatenate(self._unseen[worker] + again))
        self.track(worker)
        self._sent[worker] = seq, ids
        return ids
