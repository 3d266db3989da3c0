"""A worker's connections: the one file on this side that knows ZeroMQ's sockets."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from fleetps.errors import FleetError, ServerUnavailableError
from fleetps.wire import codec
from fleetps.wire.codec import Message
from fleetps.wire.endpoint import Endpoint
from fleetps.wire.protocol import error_from
from fleetps.worker import interrupts

log = logging.getLogger(__name__)

_MAX_OPEN_REQUESTS = 128  # Well below the 1,000 messages that a ZeroMQ socket queues.
_FAREWELL_MS = 200
_POLL_S = 0.1  # How long Ctrl-C can go unnoticed.
_FIRST_LOG_S = 15.0
_LOG_INTERVAL_S = 60.0
_NOW, _NOW_WITH_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def helper_process_error() -> FleetError:
    return FleetError(
        "a forked process or a DataLoader's worker cannot use its parent's servers. Yield ids from "
        "the dataset, and look them up in the training process."
    )


@dataclass
class Ticket:
    """A request on its way to every server."""

    seq: int
    op: str
    replies: dict[int, Message]  # By server, as they arrive.


class Client:
    """Any thread may call; a lock takes them in turn. A forked child may not."""

    def __init__(self, context: "zmq.Context[Any]", endpoints: Sequence[str], worker: int) -> None:
        self.endpoints = list(endpoints)
        self.failure: FleetError | None = None  # Once set, every call raises it at once.
        self.seq = 0  # Of the last request.
        self._sender = {"worker": worker, "incarnation": os.urandom(8)}
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._open: dict[int, Ticket] = {}
        self._poller = zmq.Poller()
        self._sockets: list[zmq.Socket[bytes]] = []
        for endpoint in endpoints:
            dealer = context.socket(zmq.DEALER)
            dealer.set(zmq.LINGER, 0)
            dealer.set(zmq.ROUTING_ID, os.urandom(8).hex().encode())  # Outlives a reconnection.
            dealer.set(zmq.MAXMSGSIZE, codec.MAX_FRAME_BYTES)
            dealer.connect(endpoint if "://" in endpoint else f"tcp://{endpoint}")
            self._poller.register(dealer, zmq.POLLIN)
            self._sockets.append(dealer)

    @property
    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def send(self, op: str, bodies: Sequence[Message]) -> Ticket:
        """Sends each server its body, without waiting. The arrays are free again on return."""
        self._check()
        with interrupts.held, self._lock:
            return self._send(op, bodies)

    def _send(self, op: str, bodies: Sequence[Message]) -> Ticket:
        ticket = Ticket(self.seq + 1, op, {})
        head = {"op": op, "seq": ticket.seq, **self._sender}
        messages = [codec.encode(head | body) for body in bodies]
        try:
            self.seq, self._open[ticket.seq] = ticket.seq, ticket
            for dealer, (*frames, last) in zip(self._sockets, messages, strict=True):
                for frame in frames:
                    dealer.send(frame, _NOW_WITH_MORE)
                dealer.send(last, _NOW)
        except BaseException as error:  # Nothing may follow half a message.
            self.failure = FleetError(
                f"a request was cut off by {error!r} while it was sent. Start the worker again."
            )
            raise
        return ticket

    def wait(self, ticket: Ticket, timeout_s: float) -> list[Message]:
        """The replies, in server order. Raises if a server is silent for `timeout_s`.

        A server that holds a request back for another worker says so, and ends that wait itself.
        """
        self._check()
        if len(ticket.replies) < len(self._sockets):
            with interrupts.held, self._lock:
                self._check()  # Another thread may have failed while this one stood in line.
                for server in range(len(self._sockets)):  # Mostly the replies are here already.
                    while server not in ticket.replies and self._receive(server) is not None:
                        pass
                if len(ticket.replies) < len(self._sockets):
                    self._receive_for(ticket, timeout_s)
        replies = [ticket.replies[server] for server in range(len(self._sockets))]
        for server, reply in enumerate(replies):
            if "error" in reply:
                raise error_from(reply, self._name(server))
        return replies

    def make_room(self, timeout_s: float) -> None:
        """Waits if too many requests are unanswered, as when prefetched rows are never read."""
        if len(self._open) >= _MAX_OPEN_REQUESTS:
            exchanges = (t for t in self._open.copy().values() if t.op == "exchange")
            if oldest := next(exchanges, None):
                self.wait(oldest, timeout_s)

    def close(self) -> None:
        """After a failure it still tells the servers that are left, without waiting for them."""
        if self.failure:
            with contextlib.suppress(zmq.ZMQError):
                self._send("leave", [{"failed": True}] * len(self._sockets))
        for dealer in self._sockets:
            dealer.close(linger=_FAREWELL_MS if self.failure else 0)

    def _check(self) -> None:
        if not self.in_own_process:
            raise helper_process_error()
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def _receive_for(self, ticket: Ticket, timeout_s: float) -> None:
        now = start = time.monotonic()
        heard_at = dict.fromkeys(set(range(len(self._sockets))) - ticket.replies.keys(), now)
        log_at, reason = start + _FIRST_LOG_S, None
        while heard_at:
            quietest = min(heard_at, key=heard_at.__getitem__)
            deadline = heard_at[quietest] + timeout_s
            # Polls before it judges, so a reply that came while this process was held up counts.
            events = self._poller.poll(int(max(0, min(deadline - now, _POLL_S)) * 1000) + 1)
            interrupts.held.deliver()
            now = time.monotonic()
            for dealer, _ in events:
                server = self._sockets.index(dealer)
                reason = (self._receive(server) or {}).get("waiting", reason)
                if server in ticket.replies:
                    heard_at.pop(server, None)
                else:
                    heard_at[server] = now
            if quietest in heard_at and now >= heard_at[quietest] + timeout_s:
                self.failure = self._silence(quietest, ticket, timeout_s)
                raise self.failure
            if heard_at and now >= log_at:
                reason = reason or f"{self._name(quietest)} has not answered"
                log.warning(
                    "worker %d, after %.0f s: %s", self._sender["worker"], now - start, reason
                )
                log_at, reason = now + _LOG_INTERVAL_S, None

    def _receive(self, server: int) -> Message | None:
        """Takes the server's next message, if it has come."""
        dealer = self._sockets[server]
        try:
            frames = [dealer.recv(_NOW, copy=False)]
            while frames[-1].more:
                frames.append(dealer.recv(copy=False))
            message = codec.decode([frame.buffer for frame in frames])
        except zmq.Again:
            return None
        except codec.MalformedMessageError as error:
            self.failure = FleetError(f"from {self._name(server)}, {error}")
            raise self.failure from None
        except BaseException as error:
            self.failure = FleetError(
                f"a reply was cut off by {error!r} while it was read. Start the worker again."
            )
            raise
        ticket = self._open.get(message.get("seq") or 0)
        if ticket:
            ticket.replies[server] = message
            if len(ticket.replies) == len(self._sockets):
                del self._open[ticket.seq]
        # Only a refused declaration or meeting is sure to have left the shards in agreement.
        if "error" in message and not (ticket and ticket.op in ("open", "declare", "meet")):
            self.failure = error_from(message, self._name(server))
            raise self.failure
        return message

    def _name(self, server: int) -> str:
        return f"server {server} at {self.endpoints[server]}"

    def _silence(self, server: int, ticket: Ticket, timeout_s: float) -> ServerUnavailableError:
        cause = "Its own error, if it had one, is above."
        if "://" not in self.endpoints[server]:
            try:
                socket.create_connection(Endpoint.parse(self.endpoints[server], ""), 0.5).close()
                cause = (
                    "Its port is open, so it is frozen, overloaded or not a fleetps server, or the "
                    "connection broke. See its log, or raise timeout_s (FLEETPS_TIMEOUT_S)."
                )
            except OSError as error:
                cause = (
                    f"Connecting to it gives: {error}. If it ran before, it has died with its "
                    "tables: see its log, and the system's for a lack of memory. If not, check the "
                    "endpoint, and that `fleetps serve` runs there."
                )
        return ServerUnavailableError(
            f"{self._name(server)} did not answer worker {self._sender['worker']}'s "
            f"{ticket.op!r} request within {timeout_s:g} s. {cause}"
        )
