"""A worker's sockets. This is the one file on that side that knows ZeroMQ and the real clock."""

import contextlib
import itertools
import os
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from fleetps.errors import ConfigurationError
from fleetps.protocol.messages import ToServer, ToWorker
from fleetps.protocol.specs import Floats
from fleetps.transport import codec, shared_memory
from fleetps.transport.ahead import SentAhead
from fleetps.transport.blocks import Packed, WorkerBlocks
from fleetps.transport.context import HEARTBEATS, NOW, NOW_WITH_MORE, receive_frames, watch
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret
from fleetps.util import buffers

_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# Under CURVE, a server with other keys just hangs up. This many hang-ups in a row are no accident.
_HANG_UPS, _HANG_UPS_WITHIN_S = 3, 5.0
# The start of ZMTP's greeting makes a peer send the whole of its own.
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
_SETTINGS = {
    "NULL": "no FLEETPS_SECRET",
    "PLAIN": "a FLEETPS_SECRET, without FLEETPS_ENCRYPT",
    "CURVE": "a FLEETPS_SECRET and FLEETPS_ENCRYPT=1",
}


def _copied(packed: Packed, ahead: SentAhead | None = None) -> Packed:
    """Gives the frames memory of their own, so that the caller may change its arrays."""
    frames: list[Any] = list(packed.frames)
    if len(frames) == 1:
        return packed
    sent = ahead.match(frames) if ahead else {}
    positions = [at for at in range(1, len(frames)) if at not in sent]
    arrays = [frames[at] for at in positions]
    ends = list(itertools.accumulate(map(len, arrays), initial=0))
    if not (is_small := ends[-1] < buffers.LARGE_BYTES):
        copy = buffers.joined([np.frombuffer(array, np.uint8) for array in arrays], np.uint8).data
        arrays = [copy[start:end] for start, end in itertools.pairwise(ends)]
    for at, array in zip(positions, arrays, strict=True):
        frames[at] = zmq.Frame(array, copy=is_small)
    for at, (_, frame) in sent.items():
        frames[at] = frame
    packed.frames = frames
    if ahead and sent:
        packed.shortened = ahead.without(frames, {at: number for at, (number, _) in sent.items()})
    return packed


class WorkerSockets:
    """Messages may be lost, as when a connection breaks.

    One thread at a time may call, and beside it one thread may `sleep`.
    """

    now = staticmethod(time.monotonic)

    def __init__(
        self, context: "zmq.Context[Any]", endpoints: Sequence[str], secret: Secret
    ) -> None:
        self.endpoints: list[str] = []  # By the number that `connect` gives, which is never reused.
        self._context, self._mechanism = context, secret.mechanism
        self._dealers: dict[int, zmq.Socket[bytes]] = {}
        self._servers: dict[zmq.Socket[bytes], int] = {}
        self._monitors: dict[zmq.Socket[bytes], int] = {}
        self._blocks: dict[int, WorkerBlocks] = {}
        self._ahead: dict[int, SentAhead] = {}
        self._hung_up_at: dict[int, deque[float]] = {}
        self._earlier_bytes = [0, 0]  # Sent to servers that are gone, and received from them.
        self._options = secret.worker_options() | HEARTBEATS
        self._options |= {zmq.LINGER: 0, zmq.MAXMSGSIZE: codec.MAX_FRAME_BYTES}
        # It outlives a reconnection, and a server that takes a shard over knows the worker by it.
        self._options[zmq.ROUTING_ID] = os.urandom(8).hex().encode()
        self._poller = zmq.Poller()
        self._woken, self._waker = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._descriptors = select.poll()
        self._descriptors.register(self._woken, select.POLLIN)
        for endpoint in endpoints:
            self.connect(endpoint)

    def connect(self, endpoint: str) -> int:
        """Returns the number by which the other calls name that server."""
        server, dealer = len(self.endpoints), self._context.socket(zmq.DEALER)
        for option, value in self._options.items():
            dealer.set(option, value)
        sockets = [dealer]
        if "://" not in endpoint:
            sockets.append(monitor := watch(self._context, dealer, _REFUSALS))
            self._monitors[monitor] = server
        dealer.connect(endpoint if "://" in endpoint else f"tcp://{endpoint}")
        self.endpoints.append(endpoint)
        self._dealers[server], self._servers[dealer] = dealer, server
        self._blocks[server] = WorkerBlocks(shared_memory.is_on())
        self._ahead[server] = SentAhead()
        self._hung_up_at[server] = deque(maxlen=_HANG_UPS)
        for each in sockets:
            self._poller.register(each, zmq.POLLIN)
            self._descriptors.register(each.fileno(), select.POLLIN)
        return server

    def disconnect(self, server: int, linger_s: float = 0) -> None:
        dealer, blocks = self._dealers.pop(server), self._blocks.pop(server)
        self._earlier_bytes[0] += blocks.sent_bytes
        self._ahead[server].forget()
        self._earlier_bytes[1] += blocks.received_bytes
        del self._servers[dealer], self._hung_up_at[server]
        monitors = [monitor for monitor, of in self._monitors.items() if of == server]
        for each in (dealer, *monitors):
            self._poller.unregister(each)
            self._descriptors.unregister(each.fileno())
        for monitor in monitors:
            del self._monitors[monitor]
            dealer.monitor(None, 0)
            monitor.close(linger=0)
        dealer.close(linger=int(linger_s * 1000))

    def pack(self, server: int, message: ToServer) -> Packed:
        """Makes the message's one copy, which every sending of it shares."""
        buffers.sweep(self.now())
        return _copied(self._blocks[server].pack(message), self._ahead[server])

    def send(self, server: int, packed: Packed) -> None:
        dealer, (*frames, last) = self._dealers[server], packed.shortened or packed.frames
        packed.shortened = None
        try:
            if offer := self._blocks[server].offer():
                dealer.send(offer, NOW)
            for frame in frames:
                dealer.send(frame, NOW_WITH_MORE)
            dealer.send(last, NOW)
        except zmq.Again:  # The queue is full. Only a first frame can fail, so nothing was sent.
            pass

    def send_ahead(self, server: int, values: Floats) -> int:
        """Sends an array that a later message is likely to have. Returns the bytes that went."""
        if self._blocks[server].shares:
            return 0
        try:
            for tagged in self._ahead[server].tag(values):
                self._dealers[server].send_multipart(tagged, NOW)
        except zmq.Again:
            self._ahead[server].forget()
        return values.nbytes

    def forget_ahead(self) -> None:
        for ahead in self._ahead.values():
            ahead.forget()

    def count_used_ahead(self) -> int:
        """Returns how many of all the bytes that were sent ahead have served a message."""
        return sum(ahead.used_bytes for ahead in self._ahead.values())

    def send_again(self, server: int, packed: Packed) -> Packed:
        """Returns what to keep for the next time."""
        if packed.owner:
            packed = _copied(packed.owner.unshared(packed))
        self.send(server, packed)
        return packed

    def ready(self) -> list[int]:
        """The servers that have a message to `receive`. Raises if one has refused this worker."""
        ready = []
        for source, _ in self._poller.poll(0):
            if source in self._servers:
                ready.append(self._servers[source])
                continue
            events = []
            while source.poll(0):
                events.append(recv_monitor_message(source)["event"])
            self._explain_refusals(self._monitors[source], events)
        return ready

    def receive(self, server: int) -> ToWorker:
        return self._blocks[server].unpack(receive_frames(self._dealers[server]))

    def sleep(self, timeout_s: float) -> None:
        """Waits until something may be `ready`, without touching a socket.

        ZeroMQ signals a socket's descriptor only for news since the socket was last used. So call
        this after `ready` has found nothing, and `wake` it if another thread uses a socket.
        """
        if (self._woken.fileno(), select.POLLIN) in self._descriptors.poll(timeout_s * 1000):
            with contextlib.suppress(OSError):  # It ends when the queue is empty, or closed.
                while self._woken.recv(1):
                    pass

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b"!")

    def count_bytes(self) -> tuple[int, int]:
        """Returns all that was sent and received, whether as frames or in shared memory."""
        (sent, received), each = self._earlier_bytes, list(self._blocks.values())
        sent += sum(ahead.sent_bytes - ahead.used_bytes for ahead in list(self._ahead.values()))
        sent += sum(blocks.sent_bytes for blocks in each)
        return sent, received + sum(blocks.received_bytes for blocks in each)

    def why_silent(self, server: int) -> str:
        if "://" in self.endpoints[server]:
            return "Its own error, if it had one, is above."
        try:
            self._connect(server).close()
        except OSError as error:
            return (
                f"Connecting to it gives: {error}. If it ran before, it has died or is cut off: "
                "see its log, and the system's for a lack of memory. If not, check the endpoint, "
                "and that `fleetps serve` runs there."
            )
        return (
            "Its port is open, so it is frozen, overloaded or not a fleetps server. See its log, "
            "or raise timeout_s (FLEETPS_TIMEOUT_S)."
        )

    def close(self, linger_s: float) -> None:
        for server in list(self._dealers):
            self.disconnect(server, linger_s)
        self._woken.close()
        self._waker.close()
        buffers.clear()

    def _connect(self, server: int) -> socket.socket:
        return socket.create_connection(Endpoint.parse(self.endpoints[server], ""), 0.5)

    def _explain_refusals(self, server: int, events: list[int]) -> None:
        name, times = f"server {server} at {self.endpoints[server]}", self._hung_up_at[server]
        times.extend([self.now()] * len(events))
        is_refused = zmq.EVENT_HANDSHAKE_FAILED_AUTH in events
        theirs = self._mechanism if is_refused else self._mechanism_of(server)
        if theirs in _SETTINGS and theirs != self._mechanism:
            raise ConfigurationError(
                f"{name} has {_SETTINGS[theirs]}, but this worker has "
                f"{_SETTINGS[self._mechanism]}. Give every worker and server the same secret and "
                "the same setting."
            )
        hangs_up = len(times) == _HANG_UPS and times[-1] - times[0] < _HANG_UPS_WITHIN_S
        if is_refused or (theirs == "CURVE" and hangs_up):
            raise ConfigurationError(
                f"{name} refused this worker: wrong secret. Give every worker and server the same "
                "FLEETPS_SECRET."
            )

    def _mechanism_of(self, server: int) -> str | None:
        """ZeroMQ does not report a peer's security mechanism, but the peer's greeting has it."""
        try:
            with self._connect(server) as connection, connection.makefile("rb") as greeting:
                connection.sendall(_GREETING)
                return greeting.read(32)[12:].rstrip(b"\0").decode("ascii", "replace")
        except OSError:
            return None
