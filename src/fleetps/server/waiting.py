"""Requests whose replies wait for other workers. A worker has at most one, and is blocked in it.

Such a request goes to every shard, and its worker goes on only when all have answered. So when one
shard finds every worker blocked, the others find the same, as long as they agree on who runs.
Around a fault they may not. The first shard to end a wait then decides: its reply has a verdict,
which the worker shows to the other shards, and they follow it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fleetps.coordinator.conditions import Call, Replies, WaitCondition, Waiting
from fleetps.coordinator.membership import Membership, State
from fleetps.errors import FleetError
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.messages import Failure, Met, Reply, Verdict
from fleetps.server.session import Session, Sessions


class Answer(NamedTuple):
    call: Call[Any]
    reply: Reply
    lost: Sequence[int] = ()
    verdict: Verdict | None = None


@dataclass
class Parked:
    call: Call[Any]
    condition: WaitCondition
    deadline: float


class ParkedRequests:
    def __init__(self, membership: Membership, sessions: Sessions, shard_count: int) -> None:
        self.parked: dict[int, Parked] = {}  # By worker.
        self._membership, self._sessions, self._shard_count = membership, sessions, shard_count
        self._waiting: dict[WaitCondition, Waiting] = {}
        self._reasons: dict[WaitCondition, str] = {}  # Each is worked out once a tick.
        self._completed: list[WaitCondition] = []  # The latest comes last, so that they take turns.
        self._checked_for = membership.awaited
        self._ticked_at: float | None = None

    def waiting_for(self, condition: WaitCondition) -> Waiting:
        return self._waiting.get(condition, {})

    def applied_through(self, session: Session) -> int:
        """Every request of that process up to this seq has had its effect on the tables."""
        parked = self.parked.get(session.process[0])
        if parked and parked.call.process == session.process and not parked.condition.has_applied:
            return min(session.reached, parked.call.seq - 1)
        return session.reached

    def park(self, call: Call[Any], condition: WaitCondition, now: float) -> list[Answer]:
        self._drop_departed()
        worker, answers = call.worker, []
        if worker in self.parked:
            answers += self._fail(worker, "gave this wait up, before it was answered.")
        self.parked[worker] = Parked(call, condition, now + PEER_TIMEOUT_S)
        self._waiting.setdefault(condition, {})[worker] = call
        return answers

    def settle(self, is_held: bool) -> list[Answer]:
        """Answers the requests that need wait no longer, unless a checkpoint holds them."""
        self._drop_departed()
        if is_held:
            return []
        answers = []
        for condition, waiting in list(self._waiting.items()):
            answers += self._decide(condition, waiting, condition.release)
        if len(self.parked) >= len(self._membership.awaited) and not self._free():
            turns = {condition: turn for turn, condition in enumerate(self._completed)}
            if able := [each for each in self._waiting if each.deadlock_priority is not None]:
                first = min(able, key=lambda c: (c.deadlock_priority, turns.get(c, -1), str(c)))
                self._completed = [*(each for each in self._completed if each is not first), first]
                waiting = self._waiting[first]
                answers += self._decide(first, waiting, first.complete, list(waiting))
        return answers

    def follow(self, worker: int, seq: int, verdict: Verdict | int) -> list[Answer]:
        """Ends a wait as another shard did, once this one has had all that the other had."""
        parked = self.parked.get(worker)
        if not (parked and parked.call.seq == seq and parked.condition.blocks):
            return []
        condition = parked.condition
        if isinstance(verdict, int):
            return self._decide(condition, {worker: parked.call}, condition.excuse, verdict)
        tags, seqs = verdict.tags.tolist(), verdict.seqs.tolist()
        for other in self._free():
            member = self._membership.members[other]
            is_behind = member.tag == tags[other] and self._session(other).reached < seqs[other]
            if is_behind or (seqs[other] and member.state is State.EXPECTED):
                return []
        workers, waiting = set(verdict.workers.tolist()), self._waiting[condition]
        ended = {w: call for w, call in waiting.items() if w in workers and call.seq <= seqs[w]}
        if not ended:
            return []
        return self._decide(condition, ended, condition.complete, workers, is_followed=True)

    def tick(self, now: float, is_paused: bool) -> list[Answer]:
        """Ends overdue waits. Their clocks stand still while a checkpoint holds requests back."""
        self._reasons.clear()
        elapsed_s, self._ticked_at = now - (self._ticked_at or now), now
        self._drop_departed()
        answers = []
        for worker, parked in list(self.parked.items()):
            if is_paused:
                parked.deadline += elapsed_s
            elif now >= parked.deadline:
                answers += self._fail(
                    worker,
                    f"gave up after {PEER_TIMEOUT_S:.0f} s: {self.reason(worker, now)}. Every "
                    "worker must make the same calls, or call fleet.stop_worker().",
                )
        return answers

    def reason(self, worker: int, now: float) -> str | None:
        """Why the worker's request waits, if it has one here."""
        if worker not in self.parked:
            return None
        if (condition := self.parked[worker].condition) not in self._reasons:
            subject, awaited = condition.explain(self._waiting[condition], self._free())
            names = self._membership.name_awaited(awaited, now)
            self._reasons[condition] = f"{subject} {names}".strip()
        return self._reasons[condition]

    def _free(self) -> set[int]:
        return self._membership.awaited - {w for w, p in self.parked.items() if p.condition.blocks}

    def _session(self, worker: int) -> Session:
        """Returns the session of the worker's current process, or an empty one if it has none."""
        process = worker, self._membership.members[worker].incarnation
        session = self._sessions.get(worker)
        return session if session and session.process == process else Session(process)

    def _drop_departed(self) -> None:
        """Drops the requests of processes that have left or are being replaced.

        The request of a worker that is only lost stays and counts, since it may come back.
        """
        if self._checked_for is self._membership.awaited:
            return
        self._checked_for = self._membership.awaited
        for worker, parked in list(self.parked.items()):
            member = self._membership.find(parked.call.process)
            is_restarting = member and member.attempt and member.state is State.EXPECTED
            if member is None or is_restarting or member.state in (State.STOPPED, State.FAILED):
                self._unpark(worker)

    def _decide(
        self,
        condition: WaitCondition,
        waiting: Waiting,
        decide: Callable[..., Replies],
        *arguments: object,
        is_followed: bool = False,
    ) -> list[Answer]:
        try:
            replies = decide(waiting, *arguments)
        except Exception as error:  # A bad request spoils the wait that it shares, and no more.
            replies = dict.fromkeys(waiting, Failure.of(error))
        is_late = any(isinstance(reply, Met) and reply.is_late for reply in replies.values())
        if not replies or is_late or not condition.blocks:
            return [Answer(self._unpark(worker), reply) for worker, reply in replies.items()]
        lost = [w for w in self._membership.having(State.LOST, State.FAILED) if w not in replies]
        if is_followed and condition.needs_all:  # The other shard went on without the free ones.
            lost += sorted(self._free())
        verdict = self._verdict(replies, lost) if self._shard_count > 1 else None
        return [Answer(self._unpark(w), reply, lost, verdict) for w, reply in replies.items()]

    def _verdict(self, answered: Collection[int], lost: list[int]) -> Verdict:
        members = self._membership.members
        seqs = np.array([self._session(worker).written for worker in range(len(members))], np.int64)
        seqs[lost] = 0
        tags = np.array([member.tag for member in members], np.int64)
        return Verdict(np.array(list(answered), np.int64), tags, seqs)

    def _fail(self, worker: int, what_it_did: str) -> list[Answer]:
        failure = Failure.of(FleetError(f"worker {worker} {what_it_did}"))
        return [Answer(self._unpark(worker), failure)]

    def _unpark(self, worker: int) -> Call[Any]:
        parked = self.parked.pop(worker)
        del self._waiting[parked.condition][worker]
        if not self._waiting[parked.condition]:
            del self._waiting[parked.condition]
        return parked.call
