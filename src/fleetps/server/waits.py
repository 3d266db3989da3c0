"""Requests whose replies depend on other workers. A worker has at most one, and is blocked in it.

Every such request but a declaration goes to every server, and its worker goes on only when all
have answered. So when one server finds every worker blocked, the others find the same,
unless a worker that had died joins between the two.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fleetps.errors import FleetError
from fleetps.server.roster import Roster
from fleetps.wire.codec import Message
from fleetps.wire.protocol import PEER_TIMEOUT_S, error_reply

Outgoing = list[tuple[bytes, Message]]
ByWorker = dict[int, Message]


class Judge:
    """Decides when one kind of wait ends. Its methods take the requests that wait for it."""

    blocks = True  # False if the wait is sure to end by itself, so others may wait for its worker.
    gives_way: int | None = None  # With every worker blocked, the lowest has `force` called.

    def release(self, waiting: ByWorker) -> ByWorker:
        """The replies that can go now."""
        return {}

    def force(self, waiting: ByWorker) -> ByWorker:
        """The replies, now that no worker can bring anything more."""
        raise NotImplementedError

    def explain(self, waiting: ByWorker, free: Collection[int]) -> tuple[str, Collection[int]]:
        """What waits, and for which workers. `free` are those that are blocked in nothing."""
        raise NotImplementedError


@dataclass
class _Parked:
    peer: bytes
    judge: Judge
    since: float


class Waits:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._parked: dict[int, _Parked] = {}
        self._waiting: dict[Judge, ByWorker] = {}
        self._forced: list[Judge] = []  # The latest last, so that they take turns.
        self._checked_for = roster.awaited

    def __bool__(self) -> bool:
        return bool(self._parked)

    def of(self, judge: Judge) -> ByWorker:
        return self._waiting.get(judge, {})

    def park(self, judge: Judge, peer: bytes, request: Message, now: float) -> Outgoing:
        worker = request["worker"]
        outgoing = self._fail([worker], "gave this wait up") if worker in self._parked else []
        self._parked[worker] = _Parked(peer, judge, now)
        self._waiting.setdefault(judge, {})[worker] = request
        return outgoing

    def settle(self) -> Outgoing:
        """Answers every request that need wait no longer."""
        outgoing: Outgoing = []
        if self._checked_for is not self._roster.awaited:
            self._checked_for = self._roster.awaited
            outgoing += self._fail(list(self._departed()), "left, or lost its connection")
        for judge in list(self._waiting):
            outgoing += self._decide(judge, forced=False)
        blocked = sum(len(waiting) for judge, waiting in self._waiting.items() if judge.blocks)
        if blocked == len(self._roster.awaited):
            order = {judge: turn for turn, judge in enumerate(self._forced)}
            yielding = [judge for judge in self._waiting if judge.gives_way is not None]
            if yielding:
                judge = min(yielding, key=lambda j: (j.gives_way, order.get(j, -1), str(j)))
                self._forced = [*(other for other in self._forced if other is not judge), judge]
                outgoing += self._decide(judge, forced=True)
        return outgoing

    def tick(self, now: float) -> Outgoing:
        """Ends overdue waits, and tells the other waiters whom they wait for."""
        outgoing = self.settle()
        free = self._roster.awaited - {w for w, p in self._parked.items() if p.judge.blocks}
        for judge, waiting in list(self._waiting.items()):
            subject, awaited = judge.explain(waiting, free)
            reason = f"{subject} {self._roster.name_awaited(awaited, now)}"
            for worker in list(waiting):
                if now - self._parked[worker].since < PEER_TIMEOUT_S:
                    outgoing.append((self._parked[worker].peer, {"waiting": reason}))
                    continue
                error = FleetError(
                    f"worker {worker} gave up after {PEER_TIMEOUT_S:.0f} s: {reason}. Every worker "
                    "must make the same calls, or call fleet.stop_worker()."
                )
                outgoing += self._answer({worker: error_reply(error)})
        return outgoing

    def _departed(self) -> Iterator[int]:
        for waiting in self._waiting.values():
            yield from (w for w, r in waiting.items() if not self._roster.runs(w, r["incarnation"]))

    def _decide(self, judge: Judge, forced: bool) -> Outgoing:
        waiting = self._waiting[judge]
        try:
            return self._answer(judge.force(waiting) if forced else judge.release(waiting))
        except Exception as error:  # One bad request spoils what they share, but not the server.
            return self._answer(dict.fromkeys(waiting, error_reply(error)))

    def _fail(self, workers: list[int], deed: str) -> Outgoing:
        return self._answer(
            {
                w: error_reply(FleetError(f"worker {w} {deed}, before it was answered."))
                for w in workers
            }
        )

    def _answer(self, replies: ByWorker) -> Outgoing:
        outgoing = []
        for worker, reply in replies.items():
            parked = self._parked.pop(worker)
            request = self._waiting[parked.judge].pop(worker)
            if not self._waiting[parked.judge]:
                del self._waiting[parked.judge]
            outgoing.append((parked.peer, reply | {"seq": request["seq"]}))
        return outgoing
