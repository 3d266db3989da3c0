"""A server's event loop. The simulator runs this same loop, over its own network and clock."""

from collections.abc import Callable
from typing import Protocol

from fleetps import _native
from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.replication import Append, ToPeer
from fleetps.server import data_plane, status
from fleetps.server.dispatcher import Outgoing
from fleetps.server.node import Node
from fleetps.server.read_ahead import ReadAhead
from fleetps.storage.dense import fresh_floats
from fleetps.transport.zmq_server import Received

_TICK_S = 0.1
_REQUESTS_A_PIECE = 32  # Under load, a save or a load still gets a turn after this many requests.


class Transport(data_plane.Transport, Protocol):
    """`fleetps.transport.zmq_server.ServerSockets` describes these."""

    can_run_plane: bool

    def now(self) -> float: ...
    def receive(self, timeout_s: float) -> Received | None: ...
    def send(self, peer: bytes, message: m.ToWorker) -> bool: ...
    def send_to_server(self, endpoint: str, message: ToPeer) -> None: ...
    def take_refusals(self) -> list[str]: ...
    def run_plane(
        self, plane: _native.DataPlane, until: float, bounds_s: list[float]
    ) -> tuple[list[int], float]: ...


class Loop:
    def __init__(self, node: Node, transport: Transport, resident_bytes: Callable[[], int]) -> None:
        self._node, self._transport, self._now = node, transport, transport.now
        self._times, self._started_at = status.RequestTimes(), transport.now()
        self._finishing_until: dict[int, float] = {}  # By worker: when it counts as ended.
        self._resident_bytes = resident_bytes
        self._tick_at, self._turns = 0.0, 0
        source = ReadAhead(node, transport.receive) if node.memory.spill else transport
        self._receive = source.receive
        self._plane = data_plane.DataPlane(node, transport)

    def timeout_s(self) -> float:
        """How long the loop may wait for a message, before it has something else to do."""
        now = self._now()
        due_at = self._tick_at
        for shard in self._node.shards.values():
            due_at = min(due_at, shard.bypass.due_at or due_at)
            if shard.checkpoints.is_busy:
                due_at = min(due_at, now + shard.checkpoints.idle_s)
        if (cluster := self._node.cluster) and (idle_s := cluster.idle_s) is not None:
            due_at = min(due_at, now + idle_s)
        return max(0.0, due_at - now)

    def run_once(self, timeout_s: float) -> bool:
        """Serves a message, if one comes in time, and all that is due. Returns True on a tick.

        While the data plane is open, that serves all messages up to the next tick instead.
        """
        if self._transport.can_run_plane and (plane := self._plane.open()):
            times = self._transport.run_plane(plane, self._tick_at, status.BOUNDS_S)
            self._times.add_counts(m.Exchange.op, *times)
            if not plane.has_stopped and self._now() < self._tick_at:
                return False
            received = self._plane.close()
        else:
            received = self._receive(timeout_s)
        if received:
            self._serve(received)
        self._turns += 1
        for shard in self._node.shards.values():
            if (due_at := shard.bypass.due_at) and due_at <= (now := self._now()):
                self._send(shard.run_due(now))
                self._times.add_time(m.Exchange.op, self._now() - now)
            if shard.checkpoints.is_busy and (not received or self._turns % _REQUESTS_A_PIECE == 0):
                self._send(shard.work(self._now()))
        if cluster := self._node.cluster:
            for endpoint in self._transport.take_refusals():
                cluster.note_refusal(endpoint)
            if cluster.idle_s is not None:
                self._send(cluster.work(self._now()))
        if (now := self._now()) < self._tick_at:
            return False
        if cluster:
            self._send(cluster.tick(now))
        for shard in self._node.shards.values():
            self._send(shard.tick(now))
        self._times.tick(now)
        self._tick_at = now + _TICK_S
        return True

    def status(self) -> status.Fields:
        now = self._now()
        return status.describe(self._node, now) | {
            "uptime_s": now - self._started_at,
            "resident_bytes": self._resident_bytes(),
            "requests": self._times.summary(now),
            "native_requests": self._plane.requests,
            "finishing": [worker for worker, end in self._finishing_until.items() if now < end],
        }

    def _serve(self, received: Received) -> None:
        (peer, message, arena), now = received, self._now()
        if not isinstance(message, m.FromWorker):
            if isinstance(message, m.AskStatus):
                self._answer_status(peer, message, now)
            elif cluster := self._node.cluster:
                self._send(cluster.receive(peer, message, now))
                if type(message) is Append and message.entry:
                    self._times.note("replicate", self._now() - now)
            return
        self._send(self._node.handle(peer, message, now, arena.take if arena else fresh_floats))
        request = message.request if isinstance(message, m.Envelope) else None
        self._times.note(request.op if request else "probe", self._now() - now)
        if isinstance(request, m.Step | m.Lookup):
            self._plane.note_exchange()
        elif isinstance(request, m.Leave):  # The server may be done now.
            self._tick_at = now

    def _answer_status(self, peer: bytes, question: m.AskStatus, now: float) -> None:
        if question.finishing is not None:
            ends_at = now if question.has_ended else now + PEER_TIMEOUT_S
            self._finishing_until[question.finishing] = ends_at
        if question.drains and self._node.departure:
            self._node.departure.drain(now)
        self._transport.send(peer, m.Status(self.status()))

    def _send(self, outgoing: Outgoing) -> None:
        for peer, message in outgoing:
            if isinstance(peer, str):
                self._transport.send_to_server(peer, message)  # type: ignore[arg-type]
                continue
            is_sent = self._transport.send(peer, message)  # type: ignore[arg-type]
            for shard in self._node.shards.values():
                if is_sent:
                    shard.membership.unreachable.pop(peer, None)
                else:
                    shard.membership.unreachable.setdefault(peer, self._now())
