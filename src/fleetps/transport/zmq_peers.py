"""The sockets by which a server sends to the others of its cluster. It receives on its own port."""

import contextlib
import functools
import logging
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import zmq

from fleetps.protocol.replication import ToPeer
from fleetps.transport import codec
from fleetps.transport.context import HEARTBEATS, NOW, NOW_WITH_MORE, watch
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret

log = logging.getLogger(__name__)

_UNUSED_S = 10.0  # Heartbeats keep a connection in use while its server is in the map.
_LINGER_MS = 200
_CONNECT_S = 1.0


@dataclass
class _Connection:
    dealer: "zmq.Socket[bytes]"
    monitor: "zmq.Socket[bytes]"
    used_at: float = 0.0


class PeerSockets:
    """Messages may be lost. A server proves the job's secret exactly as a worker does."""

    def __init__(self, context: "zmq.Context[Any]", poller: zmq.Poller, secret: Secret) -> None:
        self._context, self._poller, self._secret = context, poller, secret
        self._connections: dict[str, _Connection] = {}
        self._checking: set[str] = set()
        self._refusals: deque[str] = deque()

    def send(self, endpoint: str, message: ToPeer) -> None:
        """The message's large arrays must stay as they are until it has been acknowledged."""
        try:
            *frames, last = codec.encode(message)
            connection = self._connections.get(endpoint) or self._connect(endpoint)
            connection.used_at = time.monotonic()
            for frame in frames:
                connection.dealer.send(frame, NOW_WITH_MORE, copy=False)
            connection.dealer.send(last, NOW, copy=False)
        except zmq.Again:  # The queue is full. Only a first frame can fail, so nothing was sent.
            pass
        except (zmq.ZMQError, codec.MalformedMessageError, MemoryError) as error:
            log.error("cannot send to the server at %s: %r", endpoint, error)

    def check(self, monitor: "zmq.Socket[bytes]") -> None:
        """A connection has ended or failed. ZeroMQ does not say why, so a plain socket asks."""
        while monitor.poll(0):
            monitor.recv_multipart()
        endpoint = next(key for key, each in self._connections.items() if each.monitor is monitor)
        if endpoint not in self._checking:
            self._checking.add(endpoint)
            threading.Thread(target=self._try, args=[endpoint], daemon=True).start()

    def take_refusals(self) -> list[str]:
        """The endpoints at which nothing listens, as has been found since the last call."""
        return [self._refusals.popleft() for _ in range(len(self._refusals))]

    def sweep(self) -> None:
        for endpoint, connection in list(self._connections.items()):
            if time.monotonic() - connection.used_at > _UNUSED_S:
                self._disconnect(endpoint, 0)

    def close(self) -> None:
        for endpoint in list(self._connections):
            self._disconnect(endpoint, _LINGER_MS)

    @functools.cached_property
    def _options(self) -> dict[int, int | bytes]:
        return self._secret.worker_options() | HEARTBEATS

    def _connect(self, endpoint: str) -> _Connection:
        dealer = self._context.socket(zmq.DEALER)
        for option, value in self._options.items():
            dealer.set(option, value)
        monitor = watch(self._context, dealer, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._poller.register(monitor, zmq.POLLIN)
        self._connections[endpoint] = _Connection(dealer, monitor)
        dealer.connect(f"tcp://{endpoint}")
        return self._connections[endpoint]

    def _disconnect(self, endpoint: str, linger_ms: int) -> None:
        connection = self._connections.pop(endpoint)
        self._poller.unregister(connection.monitor)
        connection.dealer.monitor(None, 0)
        connection.monitor.close(linger=0)
        connection.dealer.close(linger=linger_ms)

    def _try(self, endpoint: str) -> None:
        with contextlib.suppress(OSError):
            try:
                socket.create_connection(Endpoint.parse(endpoint, "the map"), _CONNECT_S).close()
            except ConnectionRefusedError:
                self._refusals.append(endpoint)
        self._checking.discard(endpoint)
