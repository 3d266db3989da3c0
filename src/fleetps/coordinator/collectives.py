"""Barriers and collectives: the calls that every running worker makes together."""

import functools
from collections.abc import Callable, Collection

import numpy as np

from fleetps.coordinator.conditions import Replies, WaitCondition, Waiting, read_for_all
from fleetps.coordinator.membership import Member, Membership
from fleetps.errors import FleetError
from fleetps.protocol.messages import Meet, Met, Progress, Push
from fleetps.protocol.specs import Numbers
from fleetps.storage.mutations import ApplyPush
from fleetps.storage.shard import Shard

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Barrier(WaitCondition):
    """A collective is a barrier at which the coordinator also combines numbers."""

    def __init__(
        self, membership: Membership, shard: Shard, progress: Callable[[bool], dict[str, Progress]]
    ) -> None:
        """`progress(all_have_met)` gives every optimizer's progress."""
        self.passed = 0
        self._membership, self._shard, self._progress = membership, shard, progress

    def arrive(self, member: Member, request: Meet) -> None:
        """A worker can join one shard before a barrier and another after it.

        That barrier then goes on without the worker on every shard, and its first is the next.
        """
        member.barriers_passed = max(member.barriers_passed, request.first_barrier)
        if member.first_barrier is not None:
            member.first_barrier = max(member.first_barrier, request.first_barrier)

    def release(self, waiting: Waiting) -> Replies:
        # A worker that was cut off while the others met must not count for their next barrier.
        members, awaited = self._membership.members, self._membership.awaited
        if late := {w: c for w, c in waiting.items() if members[w].barriers_passed < self.passed}:
            for worker in late:
                members[worker].barriers_passed += 1
            return self.answer_late(late)
        if len(waiting) < len(awaited) or not awaited <= waiting.keys():
            return {}
        fewest = min(members[worker].barriers_passed for worker in waiting)
        due = {w: call for w, call in waiting.items() if members[w].barriers_passed == fewest}
        return self.complete(due, due.keys())

    def complete(self, waiting: Waiting, workers: Collection[int]) -> Replies:
        members = self._membership.members
        self.passed = max(self.passed, *(members[w].barriers_passed for w in waiting)) + 1
        self._shard.apply(ApplyPush(Push()))  # This makes the deferred writes.
        for worker in workers:
            members[worker].barriers_passed = self.passed
        requests: dict[int, Meet] = {w: waiting[w].request for w in sorted(waiting)}
        first = min(requests)
        self._check_in_step(requests)
        for worker, request in requests.items():
            if request.call != requests[first].call:
                raise FleetError(
                    f"worker {first} is in {requests[first].call}, but worker {worker} is in "
                    f"{request.call}. Every running worker must make the same barriers and "
                    "collectives, in one order."
                )
        progress, values = self._progress(True), self._combine(requests, requests[first].combine)
        common = functools.partial(Met, progress=progress, training=len(self._membership.awaited))
        # All read now, so that they leave with the same weights, whoever pushes first afterwards.
        return read_for_all(
            self._shard, waiting, lambda _: common(barriers_passed=self.passed, values=values)
        )

    def excuse(self, waiting: Waiting, barrier: int) -> Replies:
        return self.answer_late(waiting) if barrier <= self.passed else {}

    def answer_late(self, waiting: Waiting) -> Replies:
        """Answers the workers whose barrier is over, so that they have nothing left to wait for."""
        members, training = self._membership.members, len(self._membership.awaited)
        late = functools.partial(Met, progress=self._progress(False), training=training)
        return read_for_all(
            self._shard,
            waiting,
            lambda worker: late(barriers_passed=members[worker].barriers_passed, is_late=True),
        )

    def resume(self, member: Member, barriers_passed: int) -> None:
        """After a restart, the count comes from the workers. Those that joined since are level."""
        member.barriers_passed, self.passed = barriers_passed, max(self.passed, barriers_passed)
        for other in self._membership.members:
            if other.restart is None:
                other.barriers_passed = max(other.barriers_passed, self.passed)

    def explain(self, waiting: Waiting, free: Collection[int]) -> tuple[str, Collection[int]]:
        call = next(iter(waiting.values())).request.call
        return f"{call:.200} waits for", self._membership.awaited - waiting.keys()

    def _check_in_step(self, requests: dict[int, Meet]) -> None:
        """A node that torchrun restarts alone makes the script's first collectives again."""
        members = ((worker, self._membership.members[worker]) for worker in requests)
        starts = {
            m.first_barrier: w for w, m in members if m.attempt and m.first_barrier is not None
        }
        if len(starts) > 1 and (
            call := next((r.call for r in requests.values() if r.combine), None)
        ):
            raise FleetError(
                f"torchrun restarted worker {starts[max(starts)]} but not worker "
                f"{starts[min(starts)]}, so {call:.200} would combine numbers from different "
                "points of the script. Let this error end the worker, so that every node restarts. "
                "With --rdzv-backend c10d they always restart together."
            )

    def _combine(
        self, requests: dict[int, Meet], how: str | None
    ) -> list[tuple[list[int], Numbers] | None]:
        given = {worker: request.value for worker, request in requests.items() if request.value}
        if how is None:
            return []
        if how == "gather":
            return [given.get(worker) for worker in range(len(self._membership.members))]
        shapes, arrays = zip(*given.values(), strict=True)
        with np.errstate(all="ignore"):
            return [(shapes[0], functools.reduce(_REDUCTIONS[how], arrays))]
