"""Decides whether and when each request to one shard runs, and keeps its reply for a repeat.

It takes a message and the time, and returns messages to send. It has no socket and no clock.
"""

from concurrent.futures import Executor
from typing import Any

from msgspec.structs import replace

from fleetps.coordinator.conditions import Call, WaitCondition
from fleetps.coordinator.membership import Member, Membership, State
from fleetps.coordinator.registry import ModelRegistry
from fleetps.protocol import messages as m
from fleetps.protocol.messages import Effect
from fleetps.protocol.replication import ToPeer
from fleetps.server import bypass
from fleetps.server.checkpoints.fence import Phase
from fleetps.server.checkpoints.runner import CheckpointRunner
from fleetps.server.handlers import Handlers
from fleetps.server.options import Options
from fleetps.server.session import Session, Sessions
from fleetps.server.waiting import Answer, ParkedRequests
from fleetps.storage.dense import Allocate
from fleetps.storage.shard import Shard

# Each message comes with its worker's peer id, or with another server's endpoint.
Outgoing = list[tuple[bytes | str, m.ToWorker | ToPeer]]


class Dispatcher:
    def __init__(
        self, shard: Shard, options: Options, files: Executor, may_restore: bool = True
    ) -> None:
        self.shard, self.membership = shard, Membership()
        self.registry = ModelRegistry(self.membership, shard)
        self.sessions: Sessions = {}
        self.bypass = bypass.make_bypass(options.lets_lookups_bypass)
        self.waits = ParkedRequests(self.membership, self.sessions, shard.id.total)
        self.checkpoints = CheckpointRunner(
            shard, self.registry, self.sessions, self.waits, options, files, may_restore
        )
        self._fence = self.checkpoints.fence
        self.handlers = Handlers(shard, self.registry, self.waits, self.checkpoints.autosave)
        self._queued: set[int] = set()  # The workers whose requests are held back.

    @property
    def holds_requests(self) -> bool:
        """Whether a queue waits for something other than its worker's lookups."""
        return bool(self._queued)

    def handle(
        self, peer: bytes, message: m.FromWorker, allocate: Allocate, now: float
    ) -> Outgoing:
        member = self.membership.note_contact(message.process, peer, now)
        if isinstance(message, m.Envelope):
            outgoing = self._receive(peer, member, message, allocate, now)
        else:
            assert isinstance(message, m.Probe)
            outgoing = self._answer_probe(peer, member, message, now)
        return outgoing + self._settle(now) if self.waits.parked or self._queued else outgoing

    def work(self, now: float) -> Outgoing:
        """Takes a save or a load one piece further."""
        return self._respond(self.checkpoints.work(now)) + self._settle(now)

    def run_due(self, now: float) -> Outgoing:
        """Applies the pushes that have been delayed for long enough. See `bypass.due_at`."""
        while (worker := self.bypass.take_due(now)) is not None:
            self._queued.add(worker)
        return self._settle(now)

    def queue_again(self, call: Call[Any]) -> None:
        """Takes back a request that the data plane has admitted, and has not run."""
        self.sessions[call.worker].queue.append(call)
        if not self.bypass.is_delaying(call.worker):
            self._queued.add(call.worker)

    def tick(self, now: float) -> Outgoing:
        """Pings quiet workers, gives absent ones up, and ends overdue waits."""
        outgoing: Outgoing = [(peer, m.Ping()) for peer in self.membership.tick(now)]
        for worker in self.membership.having(State.LOST) if self.shard.trackers else ():
            for tracker in self.shard.trackers.values():
                tracker.forget(worker)  # If it comes back, it is sent every row.
        outgoing += self._respond(self.checkpoints.tick(now)) + self.run_due(now)
        return outgoing + self._respond(self.waits.tick(now, self.registry.is_paused))

    def why_waiting(self, worker: int, now: float) -> str | None:
        if self.checkpoints.call_of(worker):
            return f"it waits for {self.checkpoints.activity}"
        return self.waits.reason(worker, now)

    def note_effect(self, call: Call[Any]) -> None:
        """It is called when a request has had its effect, and must never have it again."""

    def _receive(
        self, peer: bytes, member: Member | None, sent: m.Envelope, allocate: Allocate, now: float
    ) -> Outgoing:
        """A request that is dropped here is sent again after the worker's next probe."""
        worker, process, request = sent.worker, sent.process, sent.request
        if self._fence.drops_requests():
            return []
        if member is None:
            if not isinstance(request, m.Join):
                return []
            member = self.handlers.join(process, peer, request, now)
            self.sessions[worker] = Session(process)
        session = self.sessions[worker]
        session.acknowledge(sent.acked)
        call = Call.of(sent, allocate)
        if sent.seq <= session.received:
            return self._repeat(member, session, call, now)
        member.requested_at = now
        if not session.admit(call, sent.previous):
            return []
        queue = session.queue
        ends = bypass.describe(queue[0].request), bypass.describe(request)
        if self._fence.holds_writes or not self.bypass.delays(worker, len(queue), *ends, now):
            return self._run_queue(session, now)
        return self._run(queue.pop(), False, now) if bypass.may_bypass(request) else []

    def _run_queue(self, session: Session, now: float) -> Outgoing:
        """Runs a worker's queued requests, as far as the write fence lets them."""
        outgoing: Outgoing = []
        while session.queue and not self._fence.holds(session.queue[0]):
            call = session.queue.popleft()
            request = call.request
            if call.seq in session.responses:  # The primary before this one has run it.
                outgoing += self._respond_again(session, call)
                continue
            if request.effect is not Effect.READ:
                session.written = max(session.written, call.seq)
                session.skipped = call.seq, call.skipped
            if request.effect is Effect.WRITE and getattr(request, "push", True):
                session.last_change = call.seq
            outgoing += self._run(call, call.seq <= session.in_checkpoint, now)
        if session.queue:
            self._queued.add(session.process[0])
        return outgoing

    def _run(self, call: Call[Any], is_applied: bool, now: float) -> Outgoing:
        if isinstance(call.request, m.Transfer):
            return self._respond(self.checkpoints.begin(call, now))
        try:
            outcome = (self.handlers.repeat if is_applied else self.handlers.run)(call)
        except Exception as error:
            outcome = m.Failure.of(error)
        if isinstance(outcome, WaitCondition):
            if outcome.has_applied:
                self.note_effect(call)
            return self._respond(self.waits.park(call, outcome, now))
        response = m.Response(self.shard.id.number, call.seq, outcome, is_rounded=call.is_rounded)
        if call.request.effect is not Effect.READ:
            response.counts = self.shard.counts
            kept = response
            if isinstance(outcome, m.Pushed):  # Its values are too large to keep.
                kept = replace(response, reply=replace(outcome, dense={}, rows=[], changes={}))
            self.sessions[call.worker].record(call.seq, kept, lacks_pull=kept is not response)
            self.note_effect(call)
        return [(self.membership.members[call.worker].peer, response)]

    def _respond(self, answers: list[Answer]) -> Outgoing:
        """Answers requests that waited. These are kept whole, since the tables move on at once."""
        outgoing: Outgoing = []
        for call, reply, lost, verdict in answers:
            if member := self.membership.find(call.process):
                number, counts = self.shard.id.number, self.shard.counts
                response = m.Response(
                    number, call.seq, reply, counts, list(lost), verdict, call.is_rounded
                )
                self.sessions[call.worker].record(call.seq, response, lacks_pull=False)
                self.note_effect(call)
                outgoing.append((member.peer, response))
        return outgoing

    def _repeat(self, member: Member, session: Session, call: Call[Any], now: float) -> Outgoing:
        """Answers a request that came before, and applies none of it."""
        has_left = member.state in (State.STOPPED, State.FAILED)
        if call.seq <= session.acked or call.seq in self._held(session) or self._fence.holds_reads:
            return []
        if has_left and not isinstance(call.request, m.Leave):
            return []
        if call.seq not in session.responses:
            return self._run(call, True, now)
        return self._respond_again(session, call)

    def _respond_again(self, session: Session, call: Call[Any]) -> Outgoing:
        response, lacks_pull = session.responses[call.seq]
        if lacks_pull:
            assert isinstance(response.reply, m.Pulled)
            reply = replace(response.reply, dense=dict(response.reply.dense), rows=[], changes={})
            response = replace(response, reply=self.shard.read(call.request.pull, call, reply))
        return [(self.membership.members[call.worker].peer, response)]

    def _held(self, session: Session) -> list[int]:
        worker = session.process[0]
        parked = self.waits.parked.get(worker)
        calls = parked and parked.call, self.checkpoints.call_of(worker), *session.queue
        return [call.seq for call in calls if call and call.process == session.process]

    def _answer_probe(
        self, peer: bytes, member: Member | None, probe: m.Probe, now: float
    ) -> Outgoing:
        worker, report = probe.worker, m.Report(probe.shard, probe.number)
        if self._fence.drops_requests():
            waiting = f"it waits for {self.checkpoints.activity}"
            return [(peer, replace(report, held=probe.unanswered, waiting=waiting))]
        if member is None:
            if probe.resume is None:
                return [(peer, replace(report, is_unknown=True))]
            member = self.handlers.resume(peer, probe, probe.resume, now)
            # The checkpoint has left a session for each process that it knew.
            if worker not in self.sessions or self.sessions[worker].process != probe.process:
                self.sessions[worker] = Session(probe.process)
        session, outgoing = self.sessions[worker], []
        session.expect(probe.unanswered, probe.last)
        if probe.ended and not self._fence.holds_waits:
            outgoing = self._respond(self.waits.follow(worker, *probe.ended))
        report.held, report.restart = self._held(session), member.restart
        report.waiting = self.why_waiting(worker, now)
        if session.queue and self._fence.phase >= Phase.STREAMING and not report.waiting:
            report.waiting = f"{self.checkpoints.activity} holds its request back"
        return [*outgoing, (peer, report)]

    def _settle(self, now: float) -> Outgoing:
        outgoing: Outgoing = []
        queued, self._queued = sorted(self._queued), set()
        for session in (self.sessions[worker] for worker in queued):
            if self.membership.find(session.process):
                outgoing += self._run_queue(session, now)
        while answers := self.waits.settle(self._fence.holds_waits):
            outgoing += self._respond(answers)
        return outgoing
