"""The pulls of the batches that one `fleet.prefetch` loop has yet to finish."""

import math
from collections import deque
from typing import Any

from torch import Tensor

from fleetps.client.router import Router
from fleetps.embedding.guesser import IdGuesser, Round
from fleetps.training.pulls import Located, PendingRows, PullKey, Pulls, send_pulls


class PrefetchWindow:
    """The pulls of the current batch and of the next few. A step carries those of its tables.

    One thread advances it, while a step of any thread may read it. So readers take snapshots.
    """

    def __init__(self, learns: bool) -> None:
        """Unless it `learns` the ids, it is told them."""
        self.guesser = IdGuesser[PullKey]() if learns else None
        self._round: Round[PullKey] | None = None
        self._current = Pulls({})
        self.queue: deque[tuple[Any, Pulls]] = deque()
        self._stepped: set[Router] = set()  # Their optimizers have stepped on the current batch.

    def find(self, key: PullKey, ids: Tensor) -> Located | None:
        place = self._current.places.get(key)
        found = place[0].find(place[1], ids) if place else None
        if found and (lookups := self._round):
            lookups.note_served(key, ids)
        return found

    def note_missed(self, key: PullKey, ids: Tensor) -> None:
        if lookups := self._round:
            lookups.note_missed(key, ids)

    def forget(self) -> None:
        """Must be called when a table leaves the servers, since its pulls would still be sent."""
        self.guesser, self._round = self.guesser and IdGuesser(), None
        for pulls in [self._current, *(pulls for _, pulls in list(self.queue))]:
            pulls.clear()

    def pulls_for_step(self, router: Router, unanswered: list[int], keep: int) -> list[PendingRows]:
        """The pulls that must go with an optimizer's push, to be fresh when their batch comes.

        `unanswered` has the seq of each earlier push in flight, and `keep` pushes may stay so.
        """
        self._stepped.add(router)
        seqs, wanted = [*unanswered, math.inf], []
        # By the batch `ahead` steps after the next, the pushes up to `answered` are answered.
        for ahead, (_, pulls) in enumerate(list(self.queue)[: keep + 1]):
            answered = len(unanswered) + ahead - keep
            oldest = seqs[answered] if answered >= 0 else 0
            wanted += [p for p in pulls.all if p.router is router and p.seq < oldest]
        return wanted

    def advance(self) -> Any:
        """Moves to the next batch, and sends the pulls that no step has taken along."""
        batch, self._current = self.queue.popleft()
        if self.guesser:
            self._round = self.guesser.begin(batch, self._current.count_ids())
        stepped, self._stepped = self._stepped, set()
        coming = [p for p in self.queue[0][1].all if p.router not in stepped] if self.queue else []
        if due := [pull for pull in self._current.all + coming if not pull.is_fresh()]:
            send_pulls(due)
        return batch
