"""Sends a worker's requests to shards, and waits for their replies within a deadline."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from fleetps.client.channel import Channel, Transport
from fleetps.client.routes import Routes
from fleetps.errors import FleetError, ServerUnavailableError
from fleetps.protocol import messages as m
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.protocol.limits import MAX_OPEN_REQUESTS
from fleetps.protocol.placement import COORDINATOR, Placement
from fleetps.protocol.specs import Floats
from fleetps.transport.codec import MalformedMessageError
from fleetps.util import signals

log = logging.getLogger(__name__)

R = TypeVar("R", bound=m.Reply)

KEEP_ALIVE_INTERVAL_S = 1.0
_FIRST_PROBE_S = 0.1
_SLEEP_S = 0.1  # Ctrl-C can go unnoticed for this long.
_STALLED_S = 3 * KEEP_ALIVE_INTERVAL_S
_FAREWELL_S = 0.2
_PROBES_OF_SILENCE = 4
# A long wait is logged after the first of these times, and then at intervals of the second.
_LOG_S, _TRANSFER_LOG_S = (15.0, 60.0), (5.0, 5.0)


def helper_process_error() -> FleetError:
    return FleetError(
        "a forked process or a DataLoader's worker cannot use its parent's servers. Yield ids from "
        "the dataset, and look them up in the training process."
    )


def stopped_error() -> FleetError:
    return FleetError(
        "fleet.stop_worker() has ended this worker's part in the job. Train, evaluate and export "
        "before it, or call fleet.init() and build the model and optimizer again."
    )


@dataclass(slots=True)
class Ticket(Generic[m.R_co]):
    """A request on its way to some shards."""

    seq: int
    kind: type[m.Request[Any]]
    shards: list[int]
    responses: dict[int, m.Response] = field(default_factory=dict)  # By shard, as they arrive.
    replies: list[m.R_co] | None = None  # `wait` sets it, in the order of `shards`.

    @property
    def is_answered(self) -> bool:
        return len(self.responses) == len(self.shards)

    def by_shard(self) -> dict[int, m.R_co]:
        """The replies, once it has been waited for."""
        assert self.replies is not None
        return dict(zip(self.shards, self.replies, strict=True))


@dataclass(slots=True)
class _Wait:
    timeout_s: float
    started_at: float
    probe_at: float
    log_at: float


class Client:
    """Any thread may call, but a forked child may not.

    The lock covers the sockets and the channels, and nobody holds it while waiting. One waiting
    thread sleeps on the sockets, and the others sleep until it has received something.
    """

    def __init__(
        self,
        transport: Transport,
        placement: Placement | ClusterMap,
        worker: int,
        span: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._routes = None
        if isinstance(placement, ClusterMap):
            self._routes = Routes(transport, placement, worker)
            placement = self._routes.as_placement()
        self.placement, self.now = placement, transport.now
        self.failure: FleetError | None = None  # Once it is set, every call raises it at once.
        self.is_closed = False
        # The thread that runs the exit hooks. Any other is a daemon then, and ends quietly.
        self.exiting_thread: int | None = None
        self.seq = 0  # That of the last request.
        self.moves = 0  # How often a shard has changed its server.
        self.pull_wait_s = self.push_wait_s = 0.0  # All threads' waits for reads, and for pushes.
        self.advise: Callable[[], str] = str  # It adds to the log of a wait for other workers.
        self._messages = 0
        self._transport, self._worker, self._span = transport, worker, span
        process, shards = (worker, os.urandom(8)), range(placement.shard_count)
        self._channels = [Channel(transport, placement, shard, process) for shard in shards]
        if self._routes:
            self._routes.point(self._channels)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._news = threading.Condition(self._lock)
        self._is_polling, self._followers = False, 0
        self._open: dict[int, Ticket[Any]] = {}
        self._kept_alive_at = -1  # The seq at the last call of `keep_alive`.

    @property
    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    @property
    def heard_at(self) -> float:
        """When a shard last showed that it works on this worker's requests."""
        return max(channel.heard_at for channel in self._channels)

    @property
    def endpoints(self) -> list[str]:
        return self._routes.known.endpoints if self._routes else self._transport.endpoints

    @property
    def has_silent_shard(self) -> bool:
        return any(channel.unanswered_probes > _PROBES_OF_SILENCE for channel in self._channels)

    def name_server_of(self, shard: int) -> str:
        return self._channels[shard].name

    def explain_loss_of(self, shard: int) -> str:
        return self._channels[shard].what_was_lost

    def follow(self, newer: ClusterMap) -> None:
        """Takes up a map that comes from the register, in case no known server is left to tell."""
        with self._lock:
            if not self.failure:
                self._follow(newer, None)
                self._wake_others()

    def traffic(self) -> tuple[int, int, int]:
        """Returns how many requests it has sent to shards, and the bytes sent and received."""
        return self._messages, *self._transport.count_bytes()

    def check(self) -> None:
        """Raises if the client cannot be used."""
        if not self.in_own_process:
            raise helper_process_error()
        if self.exiting_thread and self.exiting_thread != threading.get_ident():
            raise SystemExit
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def submit(self, parts: Mapping[int, m.Request[R]], is_rounded: bool = False) -> Ticket[R]:
        """Sends each shard its part, without waiting. The arrays are free again on return."""
        self.check()
        with self._span("fleetps::send"), signals.critical, self._lock:
            self.check()  # Another thread may have closed the client meanwhile.
            return self._submit(parts, is_rounded)

    def send_ahead(self, shard: int, values: Floats) -> int:
        """Sends an array of the next push early, if that can help. Returns the bytes that went."""
        if not self.in_own_process:
            return 0
        with self._span("fleetps::send"), signals.critical, self._lock:
            server = self._channels[shard].server
            nbytes = 0 if self.failure else self._transport.send_ahead(server, values)
            self._wake_others()
        return nbytes

    def forget_ahead(self) -> None:
        with signals.critical, self._lock:
            self._transport.forget_ahead()

    def count_used_ahead(self) -> int:
        with signals.critical, self._lock:
            return self._transport.count_used_ahead()

    def wait(self, ticket: Ticket[R], timeout_s: float) -> list[R]:
        """Returns the replies, or raises if a shard is silent for `timeout_s`.

        A shard that holds a request back says so, and ends that wait itself.
        """
        self.check()
        if ticket.replies is None:
            if not ticket.is_answered:
                with self._span("fleetps::wait"), signals.critical:
                    began = self.now()
                    try:
                        self._wait(ticket, timeout_s)
                    finally:
                        self._hand_over()
                if ticket.kind.effect is m.Effect.READ:
                    self.pull_wait_s += self.now() - began
                elif issubclass(ticket.kind, m.Update):
                    self.push_wait_s += self.now() - began
            replies = [ticket.responses[shard].reply for shard in ticket.shards]
            for shard, reply in zip(ticket.shards, replies, strict=True):
                if isinstance(reply, m.Failure):
                    raise reply.error(self._channels[shard].name)
            ticket.replies = cast(list[R], replies)
        return ticket.replies

    def has_answered(self, ticket: Ticket[Any]) -> bool:
        """Whether `wait` would return at once. It never waits."""
        self.check()
        with signals.critical, self._lock:
            self.check()
            self._receive_ready(ticket)
        return ticket.is_answered

    def make_room(self, timeout_s: float) -> None:
        """Waits if too many requests are unanswered, as when prefetched rows are never read."""
        if len(self._open) >= MAX_OPEN_REQUESTS // 2:
            tickets = self._open.copy().values()
            if oldest := next((t for t in tickets if issubclass(t.kind, m.Exchange)), None):
                self.wait(oldest, timeout_s)

    def keep_alive(self) -> None:
        """Probes the shards that have been sent nothing lately. An error awaits the next call."""
        with self._lock, contextlib.suppress(FleetError):
            idle = [each for each in self._channels if each.last_seq <= self._kept_alive_at]
            self._kept_alive_at = self.seq
            if idle and not (self.failure or self._is_polling):
                self._receive_ready(None)
                self._ask(idle)

    def close(self) -> None:
        """After a failure it still tells the servers that are left, without waiting for them."""
        with signals.critical, self._lock:
            has_failed, self.is_closed = self.failure is not None, True
            if has_failed:
                self._submit(dict.fromkeys(range(len(self._channels)), m.Leave(True)), False)
            self.failure = stopped_error()
            self._wake_others()
        self._transport.close(_FAREWELL_S if has_failed else 0)

    def _submit(self, parts: Mapping[int, m.Request[R]], is_rounded: bool) -> Ticket[R]:
        seq, channels = self.seq + 1, self._channels
        skipped, first = {}, parts.get(COORDINATOR)
        if len(parts) < len(channels) and first and first.effect is not m.Effect.READ:
            skipped = {n: each.last_seq for n, each in enumerate(channels) if n not in parts}
        packed = [
            channels[shard].pack(seq, part, is_rounded, skipped if shard == COORDINATOR else {})
            for shard, part in parts.items()
        ]
        ticket: Ticket[R] = Ticket(seq, m.Request, list(parts))
        try:
            self.seq, self._messages = seq, self._messages + len(parts)
            for (shard, part), frames in zip(parts.items(), packed, strict=True):
                ticket.kind, self._open[seq] = type(part), ticket
                channels[shard].send(seq, part, frames)
        except BaseException as error:  # Nothing may follow half a message.
            self.failure = FleetError(
                f"a request was cut off by {error!r} while it was sent. Start the worker again."
            )
            raise
        self._wake_others()
        return ticket

    def _wait(self, ticket: Ticket[Any], timeout_s: float) -> None:
        wait = None
        while True:
            with self._lock:
                self.check()
                # It receives before it judges, so a reply counts that came while it was held up.
                self._receive_ready(ticket)
                if ticket.is_answered:
                    return
                now = self.now()
                if wait is None:
                    probe_at = now + min(_FIRST_PROBE_S, timeout_s / 4)
                    wait = _Wait(timeout_s, now, probe_at, now + _log_times(ticket)[0])
                quietest, silent_s = self._quietest(ticket, wait, now)
                if now >= wait.probe_at:
                    if not self._probe_in_wait(ticket, wait, now):
                        break
                    continue  # A send can swallow the signal of a message that has come.
                sleep_s, is_poller = min(wait.probe_at - now, _SLEEP_S), not self._is_polling
                if is_poller:
                    self._is_polling = True
                else:
                    self._followers += 1
                    self._news.wait(sleep_s)
                    self._followers -= 1
            if is_poller:
                try:
                    self._transport.sleep(sleep_s)
                finally:
                    self._is_polling = False
            signals.deliver(is_stalled=silent_s >= _STALLED_S)
        if quietest.is_stalled and quietest.unanswered_probes < 2:
            why = f"It says that {quietest.waiting}."
        else:
            why = self._transport.why_silent(quietest.server)
        error = ServerUnavailableError(
            f"{quietest.name} did not answer worker {self._worker}'s {ticket.kind.op!r} request "
            f"within {timeout_s:g} s. {why}"
        )
        self.failure = self.failure or error
        raise error

    def _quietest(self, ticket: Ticket[Any], wait: _Wait, now: float) -> tuple[Channel, float]:
        """Finds the shard that owes a reply and has been silent longest, and for how long."""
        owing = (self._channels[shard] for shard in ticket.shards if shard not in ticket.responses)
        channel = min(owing, key=lambda channel: channel.heard_at)
        return channel, now - max(channel.heard_at, wait.started_at)

    def _probe_in_wait(self, ticket: Ticket[Any], wait: _Wait, now: float) -> bool:
        """Probes the shards and logs a long wait. Returns False if it is time to give up."""
        quietest, silent_s = self._quietest(ticket, wait, now)
        # If this process was itself stopped, the shard has not been asked for a while.
        was_stopped = now > wait.probe_at + max(wait.timeout_s / 2, 2 * KEEP_ALIVE_INTERVAL_S)
        if silent_s >= wait.timeout_s and not was_stopped:
            return False
        self._ask(self._channels)
        waited_s, longest_s = now - wait.started_at, min(KEEP_ALIVE_INTERVAL_S, wait.timeout_s / 4)
        wait.probe_at = now + min(max(waited_s, _FIRST_PROBE_S), longest_s)
        if now >= wait.log_at:
            is_silent = silent_s >= _STALLED_S and not quietest.is_stalled
            if is_silent or not (reason := quietest.waiting):
                reason = f"{quietest.name} has not answered"
            elif issubclass(ticket.kind, m.Update | m.Meet):
                reason += self.advise()
            log.warning("worker %d, after %.0f s: %s", self._worker, waited_s, reason)
            wait.log_at = now + _log_times(ticket)[1]
        return True

    def _follow(self, newer: ClusterMap, sender: int | None) -> None:
        """A server also sends its map when it begins to serve a shard, and is then probed."""
        if self._routes:
            moved = self._routes.follow(newer, self._channels)
            self.moves += len(moved)
            of_sender = (each for each in self._channels if each.server == sender)
            self._probe([*moved, *(each for each in of_sender if each not in moved)])

    def _ask(self, channels: list[Channel]) -> None:
        self._probe(channels)
        if self._routes:
            self._routes.ask()

    def _probe(self, channels: list[Channel]) -> None:
        """Also shows each shard how another has ended a wait that it still holds."""
        verdicts = [
            (ticket.seq, verdict)
            for ticket in self._open.values()
            for response in ticket.responses.values()
            if (verdict := _verdict_of(response)) is not None
        ]
        for channel in channels:
            channel.probe(self.seq, next((v for v in verdicts if channel.owes(v[0])), None))

    def _hand_over(self) -> None:
        """If the thread that leaves its wait was the one that polled, another must take over."""
        with self._lock:
            if self._followers and not self._is_polling:
                self._news.notify_all()

    def _wake_others(self) -> None:
        """Any use of the sockets may have taken what another thread is sleeping for."""
        if self._is_polling:
            self._transport.wake()
        if self._followers:
            self._news.notify_all()

    def _receive_ready(self, ticket: Ticket[Any] | None) -> None:
        """Takes the messages that have come, until `ticket` is answered."""
        has_received = False
        try:
            while not (ticket and ticket.is_answered) and (servers := self._transport.ready()):
                for server in servers:
                    if self._receive(server):
                        break  # With another map, some of those servers may be gone.
                has_received = True
        except FleetError as error:
            self.failure = error
            raise
        except BaseException as error:
            self.failure = FleetError(
                f"a reply was cut off by {error!r} while it was read. Start the worker again."
            )
            raise
        if has_received:
            self._wake_others()

    def _receive(self, server: int) -> bool:
        """Returns whether it was a map. Raises only if the worker can no longer use the job."""
        try:
            message = self._transport.receive(server)
        except MalformedMessageError as error:
            raise FleetError(f"from {self._name(server)}, {error}") from None
        if isinstance(message, m.NewMap):
            self._follow(message.map, server)
            return True
        if not isinstance(message, m.Report | m.Response):
            return False
        if isinstance(message, m.Response) and isinstance(message.reply, m.Failure):
            failure = message.reply.error(self._name(server))
            if not message.seq:
                raise failure
        else:
            failure = None
        if (channel := self._channels[message.shard]).server != server:
            return False  # The shard has a new primary, which may lack what the old one has read.
        if isinstance(message, m.Report):
            if channel.on_report(message, self.seq):
                channel.heard_at = self.now()
        elif message.seq and channel.on_response(message):
            channel.heard_at, ticket = self.now(), self._open[message.seq]
            ticket.responses[message.shard] = message
            if ticket.is_answered:
                del self._open[ticket.seq]
            if failure and not isinstance(failure, ticket.kind.refusals):
                raise failure
        return False

    def _name(self, server: int) -> str:
        names = (channel.name for channel in self._channels if channel.server == server)
        return next(names, f"the server at {self._transport.endpoints[server]}")


def _verdict_of(response: m.Response) -> m.Verdict | int | None:
    reply = response.reply
    return reply.barriers_passed if isinstance(reply, m.Met) and reply.is_late else response.verdict


def _log_times(ticket: Ticket[Any]) -> tuple[float, float]:
    return _TRANSFER_LOG_S if issubclass(ticket.kind, m.Transfer) else _LOG_S
