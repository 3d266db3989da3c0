"""A server's sockets. With `zmq_peers`, it is all on that side that knows ZeroMQ and the clock."""

import hmac
import logging
import math
import sys
import time
from typing import Any, NamedTuple

import zmq

from fleetps import _native
from fleetps.errors import ConfigurationError
from fleetps.protocol.messages import Failure, Response, ToWorker
from fleetps.protocol.replication import AnyToServer
from fleetps.transport import codec
from fleetps.transport.ahead import ReceivedAhead
from fleetps.transport.blocks import ServerBlocks
from fleetps.transport.context import HEARTBEATS, NOW, NOW_WITH_MORE, make_context, receive_frames
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret
from fleetps.transport.zmq_peers import PeerSockets
from fleetps.util import buffers
from fleetps.util.text import is_milestone

log = logging.getLogger(__name__)

_LINGER_MS = 2000  # The last replies get this long to leave.


class Received(NamedTuple):
    peer: bytes
    message: AnyToServer
    arena: _native.Arena | None = None  # Arrays that are made here need no copy into the reply.


class ServerSockets:
    """Binds at once. `endpoint` is then where workers reach it."""

    now = staticmethod(time.monotonic)

    def __init__(
        self, bind: Endpoint | str, secret: Secret, context: "zmq.Context[Any] | None" = None
    ) -> None:
        """`bind` is a TCP endpoint, or an `inproc://` address in the worker's `context`."""
        self._context, self._owns_context = context or make_context(), context is None
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self._zap: zmq.Socket[bytes] | None = None
        self._credential, self._strangers = b"", 0
        self._blocks, self._poller = ServerBlocks(), zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._ahead, self._native = ReceivedAhead(), _native_socket(self._socket)
        self.can_run_plane = self._native is not None
        self._peers = PeerSockets(self._context, self._poller, secret)
        self.send_to_server, self.take_refusals = self._peers.send, self._peers.take_refusals
        options = HEARTBEATS | {
            zmq.ROUTER_MANDATORY: 1,  # A reply that cannot go is an error, not a silent drop.
            zmq.ROUTER_HANDOVER: 1,
            zmq.MAXMSGSIZE: codec.MAX_RECEIVED_FRAME_BYTES,
            zmq.LINGER: _LINGER_MS,
        }
        try:
            if secret.text:
                self._credential, self._zap = secret.credential(), self._context.socket(zmq.REP)
                self._zap.bind("inproc://zeromq.zap.01")
                self._poller.register(self._zap, zmq.POLLIN)
                options |= secret.server_options() | {zmq.ZAP_DOMAIN: b"fleetps"}
            for option, value in options.items():
                self._socket.set(option, value)
            self._bind(bind)
        except BaseException:
            self.close()
            raise
        self.endpoint = self._socket.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def _bind(self, bind: Endpoint | str) -> None:
        address = bind if isinstance(bind, str) else f"tcp://{bind.resolve()}:{bind.port or '*'}"
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            advice = (
                "Stop the program that has the port, or choose another."
                if error.errno == zmq.EADDRINUSE
                else "Use an address of this machine, and a port that this user may open."
            )
            cause = zmq.strerror(error.errno or 0)
            raise ConfigurationError(f"cannot listen on {bind}: {cause}. {advice}") from None

    def receive(self, timeout_s: float) -> Received | None:
        """The next message, if a valid one comes in time."""
        received = None
        for source, _ in self._poller.poll(math.ceil(timeout_s * 1000)):
            if source is self._socket:
                peer, *frames = receive_frames(self._socket)
                received = self.unpack(bytes(peer), frames)
            elif self._zap and source is self._zap:
                self._check_secret(source)
            else:
                self._peers.check(source)
        return received

    def run_plane(
        self, plane: _native.DataPlane, until: float, bounds_s: list[float]
    ) -> tuple[list[int], float]:
        """Has the plane serve until that time, or until it stops or a signal comes.

        Returns how many requests took up to each of the bounds, and the time of them all.
        """
        assert self._native is not None
        times = self._native.run(plane, until, bounds_s)
        while self._zap and self._zap.poll(0):
            self._check_secret(self._zap)
        return times

    def lend_blocks(self, plane: _native.DataPlane) -> None:
        self._blocks.lend(plane)

    def frames_in_block(self, peer: bytes, shard: int, seq: int) -> list[codec.Frame] | None:
        """With these frames, the data plane answers a waiting request in its shared block."""
        return self._blocks.frames_of(peer, shard, seq)

    def forget_request(self, peer: bytes, shard: int, seq: int) -> None:
        """The data plane answers that request, with no help from `send`."""
        self._blocks.forget(peer, shard, seq)

    def unpack(self, peer: bytes, frames: list[codec.Frame]) -> Received | None:
        """Returns the message, unless it is damaged or needs no more than this class."""
        try:
            whole = self._ahead.complete(peer, frames)
            unpacked = self._blocks.unpack(peer, whole) if whole else None
        except (codec.MalformedMessageError, MemoryError) as error:
            log.warning("%s", error)
            self.send(peer, Response(0, None, Failure.of(error)))
            return None
        if isinstance(unpacked, tuple):
            return Received(peer, *unpacked)
        if unpacked:
            self._send_frames(peer, [unpacked])
        return None

    def send(self, peer: bytes, message: ToWorker) -> bool:
        """Returns False if the peer's connection is closed or its queue is full."""
        try:
            frames = self._blocks.pack(peer, message)
        except Exception as error:  # It is too large, or echoes something that cannot be packed.
            shard, seq = (message.shard, message.seq) if type(message) is Response else (0, None)
            frames = codec.encode(Response(shard, seq, Failure.of(error)))
        return self._send_frames(peer, frames)

    def sweep(self) -> None:
        """Gives back the memory that recent messages have not needed."""
        self._blocks.sweep()
        self._ahead.sweep()
        self._peers.sweep()
        buffers.sweep(self.now())

    def close(self) -> None:
        self._socket.close()
        self._peers.close()
        if self._zap is not None:
            self._zap.close(linger=0)
        if self._owns_context:
            self._context.term()

    def _send_frames(self, peer: bytes, frames: list[codec.Frame]) -> bool:
        try:
            self._socket.send(peer, NOW_WITH_MORE)
            # A reply's arrays are its own and nothing writes to them again, so they need no copy.
            for frame in frames[:-1]:
                self._socket.send(frame, NOW_WITH_MORE, copy=False)
            self._socket.send(frames[-1], NOW, copy=len(frames) == 1)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def _check_secret(self, zap: "zmq.Socket[bytes]") -> None:
        version, number, _, address, *_, credential = zap.recv_multipart()
        is_known = hmac.compare_digest(credential, self._credential)
        zap.send_multipart([version, number, b"200" if is_known else b"400", b"", b"", b""])
        self._strangers += not is_known
        if not is_known and is_milestone(self._strangers):
            stranger, count = address.decode(), self._strangers
            log.warning("refused %s, which has another secret (%d so far)", stranger, count)


def _native_socket(socket: "zmq.Socket[bytes]") -> _native.ZmqSocket | None:
    library = sys.modules[zmq.backend.Socket.__module__].__file__
    try:
        return _native.ZmqSocket(str(library), socket.underlying)
    except RuntimeError as error:
        log.warning(
            "%s, so this server runs Python for each message, and is slower. Install pyzmq from a "
            "wheel, or build it against a shared libzmq.", error,
        )  # fmt: skip
        return None
