"""The request logic: it takes a request and the time, and returns replies. No sockets, no clock."""

from collections.abc import Callable

from fleetps.errors import ConfigurationError
from fleetps.server.declarations import Declaration
from fleetps.server.meetings import Meeting
from fleetps.server.policies import POLICIES, Policy
from fleetps.server.roster import Roster, State
from fleetps.server.tables import Tables
from fleetps.server.waits import Judge, Outgoing, Waits
from fleetps.wire.codec import Message
from fleetps.wire.protocol import MAX_SERVERS, error_reply

_TABLE_OPS: dict[str, Callable[[Tables, Message], Message]] = {
    "open": Tables.open,
    "exchange": Tables.exchange,
    "follow": Tables.follow,
    "read_dense": Tables.read_dense,
    "write_dense": Tables.write_dense,
    "write_rows": Tables.write_rows,
    "scan": Tables.scan,
    "describe": Tables.describe,
    "set_steps": Tables.set_steps,
}


class Shard:
    """One server's share of a job. One thread owns it."""

    def __init__(self) -> None:
        self.roster = Roster()
        self._tables = Tables()
        self._waits = Waits(self.roster)
        self._meeting = Meeting(self.roster, self._tables, self._met)
        self._declarations: dict[str, Declaration] = {}
        self._policies: dict[str, Policy] = {}  # By optimizer.

    def handle(self, peer: bytes, request: Message, now: float) -> Outgoing:
        """A bad request gets an error reply; it never raises."""
        try:
            answer = self._answer(peer, request, now)
        except Exception as error:
            answer = error_reply(error)
        if isinstance(answer, Judge):
            outgoing = self._waits.park(answer, peer, request, now)
        else:
            outgoing = [(peer, answer | {"seq": request.get("seq")})]
        return outgoing + self._with_losses(self._waits.settle()) if self._waits else outgoing

    def tick(self, now: float) -> Outgoing:
        """Ends overdue waits, tells the other waiters why they wait, and probes quiet workers."""
        outgoing = self._with_losses(self._waits.tick(now)) if self._waits else []
        told = {peer for peer, _ in outgoing}
        return outgoing + [(peer, {}) for peer in self.roster.due_probes(now) if peer not in told]

    def _answer(self, peer: bytes, request: Message, now: float) -> Message | Judge:
        """The reply, or what the request waits for."""
        op = request["op"]
        if op == "join":
            return self._join(peer, request, now)
        self.roster.admit(peer, request, now)
        if op == "exchange" and "step" in request:
            policy = self._policies[request["step"]["optimizer"]]
            return policy.push(request) or policy
        if op == "exchange" and "progress_of" in request:
            progress = self._policies[request["progress_of"]].progress()
            return self._tables.exchange(request) | {"progress": progress}
        if op in _TABLE_OPS:
            return _TABLE_OPS[op](self._tables, request)
        if op == "meet":
            self._tables.check_dense(request.get("dense_pulls", ()))
            return self._meeting
        if op == "create":
            return self._create(request)
        if op == "leave":
            self.roster.set_state(
                request["worker"], State.FAILED if request["failed"] else State.STOPPED
            )
            return {}
        if op not in ("declare", "ready"):
            raise ValueError(f"there is no op {op!r}")
        if self._tables.place[0] != 0:
            return {}  # Server 0 is the one judge, or two models could each win a server.
        if op == "ready":
            self._declarations[request["key"]].ready = True
            return {}
        if (key := request["key"]) not in self._declarations:
            self._tables.create(request)
            self._declarations[key] = Declaration(request, self.roster)
        self._declarations[key].check(request)
        return self._declarations[key]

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
        return {}

    def _create(self, request: Message) -> Message:
        """A later job may go on in another mode; server 0 has seen that its workers agree."""
        self._tables.create(request)
        key, kind = request["optimizer"], POLICIES[request["policy"]]
        if type(held := self._policies.get(key)) is not kind:
            self._policies[key] = kind(key, self._tables, self._training)
            self._policies[key].global_step = held.global_step if held else 0
        return {"progress": self._policies[key].progress(), "training": len(self._training())}

    def _training(self) -> set[int]:
        return self.roster.awaited - self._waits.of(self._meeting).keys()

    def _met(self) -> Message:
        progress: Message = {}
        for policy in self._policies.values():
            policy.level()
            progress |= policy.progress()
        return {"progress": progress, "training": len(self.roster.awaited)}

    def _with_losses(self, outgoing: Outgoing) -> Outgoing:
        """Tells those who waited of the workers that were not waited for, because they died."""
        if outgoing and (lost := self.roster.having(State.LOST, State.FAILED)):
            return [(peer, reply | {"lost": lost}) for peer, reply in outgoing]
        return outgoing
