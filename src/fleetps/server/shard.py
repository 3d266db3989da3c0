"""The request logic: it takes a request and the time, and returns replies. No sockets, no clock."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fleetps.errors import ConfigurationError, FleetError
from fleetps.server.declarations import Declaration
from fleetps.server.roster import Roster, State
from fleetps.server.tables import Tables
from fleetps.wire.codec import Message
from fleetps.wire.protocol import MAX_SERVERS, PEER_TIMEOUT_S, error_reply

log = logging.getLogger(__name__)

Outgoing = list[tuple[bytes, Message]]

_TABLE_OPS: dict[str, Callable[[Tables, Message], Message]] = {
    "create": Tables.create,
    "open": Tables.open,
    "exchange": Tables.exchange,
    "read_dense": Tables.read_dense,
    "write_dense": Tables.write_dense,
    "write_rows": Tables.write_rows,
    "scan": Tables.scan,
    "describe": Tables.describe,
    "set_steps": Tables.set_steps,
}


@dataclass
class _Parked:
    """A request whose reply depends on other workers."""

    peer: bytes
    request: Message
    since: float


class Shard:
    """One server's share of a job. One thread owns it."""

    def __init__(self) -> None:
        self.roster = Roster()
        self._tables = Tables()
        self._declarations: dict[str, Declaration] = {}
        self._parked: dict[int, _Parked] = {}

    def handle(self, peer: bytes, request: Message, now: float) -> Outgoing:
        """A bad request gets an error reply; it never raises."""
        try:
            reply = self._answer(peer, request, now)
        except FleetError as error:
            reply = error_reply(error)
        except MemoryError:
            advice = "Start the job again with more servers or more memory."
            reply = error_reply(FleetError(f"the server ran out of memory. {advice}"))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            log.warning("refused a %r request: %.300r", request.get("op"), error)
            reply = error_reply(FleetError(f"the server refused a request: {error!r:.300}."))
        replies = [] if reply is None else [(peer, reply | {"seq": request.get("seq")})]
        return replies + self._settle() if self._parked else replies

    def tick(self, now: float) -> Outgoing:
        """Ends overdue waits, tells the other waiters why they wait, and probes quiet workers."""
        outgoing = self._settle()
        arrived = self._at_barrier()
        absent = self.roster.name_awaited(self._absent(arrived), now) if arrived else ""
        for worker, parked in list(self._parked.items()):
            if worker in arrived:
                reason = f"the barrier waits for {absent}"
            else:
                reason = self._declaration_wait(parked.request, now)
            if now - parked.since < PEER_TIMEOUT_S:
                outgoing.append((parked.peer, {"waiting": reason}))
                continue
            error = FleetError(
                f"worker {worker} gave up after {PEER_TIMEOUT_S:.0f} s: {reason}. Every worker "
                "must make the same calls, or call fleet.stop_worker()."
            )
            outgoing += self._release(worker, error_reply(error))
        told = {peer for peer, _ in outgoing}
        return outgoing + [(peer, {}) for peer in self.roster.due_probes(now) if peer not in told]

    def _answer(self, peer: bytes, request: Message, now: float) -> Message | None:
        """The reply, or None if the request is parked."""
        op = request["op"]
        if op == "join":
            return self._join(peer, request, now)
        self.roster.admit(peer, request, now)
        if op in _TABLE_OPS:
            return _TABLE_OPS[op](self._tables, request)
        worker = request["worker"]
        if op in ("declare", "ready") and self._tables.place[0] != 0:
            return {}  # Server 0 is the one judge, or two models could each win a server.
        if op == "ready":
            self._declarations[request["key"]].ready = True
            return {}
        if op == "leave":
            self.roster.members[worker].state = State.FAILED if request["failed"] else State.STOPPED
            return {}
        if op == "declare":
            self._declare(request)
        elif op == "barrier":
            self._tables.check_dense(request["dense_pulls"])
        else:
            raise ValueError(f"there is no op {op!r}")
        self._parked[worker] = _Parked(peer, request, now)
        return None

    def _join(self, peer: bytes, request: Message, now: float) -> Message:
        place, held = (request["server_index"], request["server_num"]), self._tables.place
        if not 0 <= place[0] < place[1] <= MAX_SERVERS:
            raise ValueError(f"there is no server {place[0]} of {place[1]}")
        if place != held and (self._tables or self.roster.having(State.RUNNING)):
            raise ConfigurationError(
                f"worker {request['worker']} takes this for server {place[0]} of {place[1]}, but "
                f"it is server {held[0]} of {held[1]}. Give every worker the same endpoints, in "
                "the same order, each once. To change the servers of a job, restart them all."
            )
        self.roster.join(peer, request, now)
        self._tables.place = place
        # What an earlier process was waiting for, or had begun, ended with it.
        members, joiner = self.roster.members, request["worker"]
        self._parked = {
            worker: parked
            for worker, parked in self._parked.items()
            if worker < len(members)
            and members[worker].incarnation == parked.request["incarnation"]
        }
        for declaration in self._declarations.values():
            if declaration.initializer == joiner:
                declaration.initializer = None
        return {}

    def _declare(self, request: Message) -> None:
        if held := self._declarations.get(request["key"]):
            held.check(request)
        else:
            self._tables.create(request)
            self._declarations[request["key"]] = Declaration(request["entries"], request["worker"])

    def _settle(self) -> Outgoing:
        """Answers every parked request that need wait no longer."""
        outgoing: Outgoing = []
        members = self.roster.members
        for worker, parked in list(self._parked.items()):
            if members[worker].state is not State.RUNNING:
                error = FleetError(
                    f"worker {worker} left, or lost its connection, while it waited."
                )
                outgoing += self._release(worker, error_reply(error))
            elif parked.request["op"] == "declare":
                declaration = self._declarations[parked.request["key"]]
                chosen = declaration.initializer
                if declaration.ready:
                    outgoing += self._release(worker, {"initialize": False})
                elif chosen == worker or chosen not in self.roster.having(State.RUNNING):
                    declaration.initializer = worker
                    outgoing += self._release(worker, {"initialize": True})
        if (arrived := self._at_barrier()) and not self._absent(arrived):
            # Read now, so that all leave with the same values, whoever pushes first afterwards.
            wanted = {worker: self._parked[worker].request["dense_pulls"] for worker in arrived}
            dense = self._tables.pull_dense(set().union(*wanted.values()))
            lost = self.roster.having(State.LOST, State.FAILED)
            for worker, keys in wanted.items():
                reply = {"dense": {key: dense[key] for key in keys}, "lost": lost}
                outgoing += self._release(worker, reply)
        return outgoing

    def _at_barrier(self) -> set[int]:
        return {w for w, parked in self._parked.items() if parked.request["op"] == "barrier"}

    def _absent(self, arrived: set[int]) -> set[int]:
        return set(self.roster.having(State.EXPECTED, State.RUNNING)) - arrived

    def _declaration_wait(self, request: Message, now: float) -> str:
        chosen = self._declarations[request["key"]].initializer
        assert chosen is not None  # Or `_settle` would have chosen this worker.
        return (
            f"{request['key']} waits for its initial values from "
            f"{self.roster.name_awaited([chosen], now)}"
        )

    def _release(self, worker: int, reply: Message) -> Outgoing:
        parked = self._parked.pop(worker)
        return [(parked.peer, reply | {"seq": parked.request["seq"]})]
