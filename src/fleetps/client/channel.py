"""What one shard owes a worker. A channel sends again what was lost, and has no socket or clock."""

import logging
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.protocol.specs import Floats, belongs_to

log = logging.getLogger(__name__)


class Transport(Protocol):
    """`fleetps.transport.zmq_client.WorkerSockets` describes these. The simulator has its own."""

    endpoints: list[str]

    def now(self) -> float: ...
    def connect(self, endpoint: str) -> int: ...
    def disconnect(self, server: int) -> None: ...
    def pack(self, server: int, message: m.ToServer) -> Any: ...
    def send(self, server: int, packed: Any) -> None: ...
    def send_again(self, server: int, packed: Any) -> Any: ...
    def send_ahead(self, server: int, values: Floats) -> int: ...
    def forget_ahead(self) -> None: ...
    def count_used_ahead(self) -> int: ...
    def ready(self) -> list[int]: ...
    def receive(self, server: int) -> m.ToWorker: ...
    def sleep(self, timeout_s: float) -> None: ...
    def wake(self) -> None: ...
    def why_silent(self, server: int) -> str: ...
    def count_bytes(self) -> tuple[int, int]: ...
    def close(self, linger_s: float) -> None: ...


@dataclass(slots=True)
class _Sent:
    packed: Any
    probes: int  # How many probes had gone when it was last sent.
    setup: m.Request[Any] | None  # The request, if it bears on what a restarted shard is told.


class Channel:
    def __init__(
        self, transport: Transport, placement: Placement, shard: int, process: m.Process
    ) -> None:
        self.server = placement.owners[shard]
        self.name = f"server {self.server} at {transport.endpoints[self.server]}"
        self.what_was_lost = f"{self.name} was restarted"  # This is how its tables can go missing.
        self.last_seq = 0
        self.heard_at = 0.0  # When the shard last showed that it works on this worker's requests.
        self.waiting: str | None = None  # Why the shard holds a request, as it last said.
        self.is_stalled = False  # Whether it holds them for a backup that does not answer.
        self._transport, self._address = transport, (*process, shard, placement.epoch)
        self._unanswered: dict[int, _Sent] = {}
        self._probes = self._last_report = self._last_restart = 0
        self._resume: m.Resume | None = None  # It is kept up to date from the join on.

    @property
    def unanswered_probes(self) -> int:
        return self._probes - self._last_report

    def move(self, server: int, name: str) -> None:
        """The next report comes from that server, and has all sent again that it lacks."""
        self.server, self.name, self.waiting, self.is_stalled = server, name, None, False
        self.heard_at = self._transport.now()
        self.what_was_lost = f"shard {self._address[2]}, which is now on {name}, had no copy left"

    def owes(self, seq: int) -> bool:
        return seq in self._unanswered

    def pack(self, seq: int, request: m.Request[Any], is_rounded: bool, skipped: m.Skipped) -> Any:
        acked = next(iter(self._unanswered), seq) - 1
        envelope = m.Envelope(
            *self._address, seq, self.last_seq, acked, request, is_rounded, skipped
        )
        return self._transport.pack(self.server, envelope)

    def send(self, seq: int, request: m.Request[Any], packed: Any) -> None:
        setup = request if isinstance(request, (m.Join, m.Setup, m.DropOptimizer)) else None
        self._unanswered[seq], self.last_seq = _Sent(packed, self._probes, setup), seq
        self._transport.send(self.server, packed)

    def probe(
        self,
        last: int,
        ended: tuple[int, m.Verdict | int] | None = None,
        resume: m.Resume | None = None,
    ) -> None:
        self._probes += 1
        probe = m.Probe(*self._address, self._probes, list(self._unanswered), last, ended, resume)
        self._transport.send(self.server, self._transport.pack(self.server, probe))

    def on_response(self, response: m.Response) -> bool:
        """Returns whether it is the first answer to its request."""
        if (sent := self._unanswered.pop(response.seq or 0, None)) is None:
            return False
        reply, setup = response.reply, sent.setup
        if isinstance(reply, m.Welcome) and isinstance(setup, m.Join):
            self._resume = m.Resume(setup, reply.run, reply.barriers_passed)
        if (resume := self._resume) is None:
            return True
        resume.counts = response.counts or resume.counts
        if isinstance(reply, m.Pulled):
            resume.progress |= reply.progress
            if isinstance(reply, m.Met):
                resume.barriers_passed = reply.barriers_passed
        if isinstance(setup, m.DropOptimizer):
            resume.setup = [s for s in resume.setup if not belongs_to(s.key, setup.optimizer)]
            resume.progress.pop(setup.optimizer, None)
        is_setup = isinstance(setup, (m.OpenTable, m.TrackChanges, m.Create))
        if is_setup and not isinstance(reply, m.Failure) and setup not in resume.setup:
            resume.setup.append(setup)  # type: ignore[arg-type]
        return True

    def on_report(self, report: m.Report, last: int) -> bool:
        """Sends again what the shard lacks. Returns whether it holds any of the requests."""
        if report.number <= self._last_report:
            return False
        self._last_report, self.waiting = report.number, report.waiting
        self.is_stalled = report.is_stalled
        if report.is_unknown and self._resume:
            self.probe(last, resume=self._resume)
            return False
        if report.restart and report.restart.number > self._last_restart:
            self._note_restart(report.restart)
        for seq, sent in self._unanswered.items():
            if sent.probes < report.number and seq not in report.held:
                sent.probes = self._probes
                sent.packed = self._transport.send_again(self.server, sent.packed)
        return bool(report.held) and not report.is_stalled

    def _note_restart(self, restart: m.Restart) -> None:
        self._last_restart = restart.number
        if self._resume and (seen := self._resume.counts):
            updates, edits = seen.updates - restart.updates, seen.edits - restart.edits
            self._resume.counts = replace(seen, updates=max(updates, 0), edits=max(edits, 0))
        others = f", and {restart.edits} other changes such as assign()," if restart.edits else ""
        log.warning(
            "%s, and came back from %s. It has lost %d updates%s that worker %d "
            "knew of. Training goes on.",
            self.what_was_lost, restart.source, restart.updates, others, self._address[0],
        )  # fmt: skip
