"""The server's socket loop: the one file on this side that knows ZeroMQ and the clock."""

import logging
import time
from collections.abc import Callable
from typing import Any

import zmq

from fleetps.errors import ConfigurationError
from fleetps.server.roster import Roster
from fleetps.server.shard import Shard
from fleetps.server.waits import Outgoing
from fleetps.wire import codec
from fleetps.wire.endpoint import Endpoint
from fleetps.wire.protocol import error_reply

log = logging.getLogger(__name__)

_TICK_S = 0.1
_LINGER_MS = 2000  # For the last replies to leave.


class Server:
    """Binds at once, and serves in `run`. `endpoint` is then where workers reach it."""

    def __init__(self, bind: Endpoint | str, context: "zmq.Context[Any] | None" = None) -> None:
        """`bind` is a TCP endpoint, or an `inproc://` address in the worker's `context`."""
        self._context, self._owns_context = context or zmq.Context(), context is None
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self._shard = Shard()
        for option, value in {
            zmq.ROUTER_MANDATORY: 1,  # A reply that cannot go is an error, not a silent drop.
            zmq.ROUTER_HANDOVER: 1,
            zmq.MAXMSGSIZE: codec.MAX_FRAME_BYTES,
            zmq.LINGER: _LINGER_MS,
            # A forked child can hold a dead worker's connection open, but answers no heartbeat.
            zmq.HEARTBEAT_IVL: 5_000,
            zmq.HEARTBEAT_TIMEOUT: 60_000,
        }.items():
            self._socket.set(option, value)
        try:
            self._bind(bind)
        except BaseException:
            self._close()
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

    def run(self, done: Callable[[Roster, float], bool], wake_fd: int | None = None) -> None:
        """Serves until `done(roster, now)`, which is asked each tick, then closes.

        `wake_fd` brings the next tick forward when it first becomes readable.
        """
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        if wake_fd is not None:
            poller.register(wake_fd, zmq.POLLIN)
        next_tick = 0.0
        try:
            while True:
                wait_ms = max(0.0, next_tick - time.monotonic()) * 1000
                for source, _ in poller.poll(int(wait_ms) + 1):
                    if source is self._socket:
                        self._serve_one()
                    else:
                        poller.unregister(source)
                        next_tick = 0.0
                if (now := time.monotonic()) >= next_tick:
                    self._send(self._shard.tick(now))
                    if done(self._shard.roster, now):
                        return
                    next_tick = now + _TICK_S
        finally:
            self._close()

    def _serve_one(self) -> None:
        frames = [self._socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._socket.recv(copy=False))
        peer = frames[0].bytes
        try:
            request = codec.decode([frame.buffer for frame in frames[1:]])
        except codec.MalformedMessageError as error:
            log.warning("%s", error)
            self._send([(peer, error_reply(error))])
        else:
            self._send(self._shard.handle(peer, request, time.monotonic()))

    def _send(self, outgoing: Outgoing) -> None:
        for peer, message in outgoing:
            try:  # No copy: a reply's arrays are its own, and nothing writes to them again.
                self._socket.send_multipart([peer, *codec.encode(message)], zmq.NOBLOCK, copy=False)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                self._shard.roster.lose(peer)

    def _close(self) -> None:
        self._socket.close()
        if self._owns_context:
            self._context.term()
