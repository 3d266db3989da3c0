"""A server's part in its cluster: it follows the map, watches the others, and proposes changes."""

import logging
import math
from collections import Counter
from concurrent.futures import Executor, Future, wait
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from fleetps.coordinator import planning
from fleetps.coordinator.membership import State
from fleetps.errors import ConfigurationError
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.protocol.cluster_map import ClusterMap, ServerEntry
from fleetps.protocol.limits import MAX_SHARDS
from fleetps.protocol.placement import COORDINATOR, ShardId
from fleetps.server.checkpoints import folders
from fleetps.server.dispatcher import Outgoing
from fleetps.server.options import Options
from fleetps.server.replication.backup import Backup
from fleetps.server.replication.copies import Copies
from fleetps.server.replication.liveness import HEARTBEAT_S, Liveness
from fleetps.server.replication.primary import Primary
from fleetps.storage.memory import TableMemory

log = logging.getLogger(__name__)

_READ_INTERVAL_S = 1.0  # Servers tell each other of new maps, so this only finds what was missed.
_RETRY_S = 0.2
_POLL_S = 0.001
_LONGEST_CALL_S = 10.0
SETTLE_S = 1.0  # The shards are given out once no server has come for this long.
_LEAST_SHARDS = 4
_LONGEST_AVOIDED_S = 60.0


class Register(Protocol):
    def submit(self, known: ClusterMap, proposed: ClusterMap | None) -> Future[ClusterMap]:
        """Replaces `known` by `proposed` if it still stands, and gives whatever stands then."""


class Seat(NamedTuple):
    """What a server needs in order to be in a cluster."""

    name: str
    entry: ServerEntry
    register: Register
    known: ClusterMap  # The map as it was read at the start.


class Cluster:
    def __init__(self, seat: Seat, memory: TableMemory, options: Options, files: Executor) -> None:
        self.me, self.entry, self._register, self.known = seat
        self.copies = Copies(self.me, memory, options, files)
        self.register_error: str | None = None
        self.is_finishing = False  # The server makes its last saves, and takes nothing on.
        self.failure: ConfigurationError | None = None  # The server must end with this.
        self._memory, self._options = memory, options
        self._liveness = Liveness(self.me, options.failover_s)
        self._liveness.follow_map(self.known)
        servers = self.known.servers.items()
        self._predecessors = [name for name, e in servers if e.endpoint == self.entry.endpoint]
        self._call: Future[ClusterMap] | None = None
        self._proposal: tuple[ClusterMap, list[planning.Reason]] | None = None
        self._must_plan = True
        self._read_at = self._retry_at = self._beat_at = self._servers_changed_at = -math.inf
        self._wanted_since: float | None = None  # When the first worker came.
        self._avoided_until: dict[tuple[int, str], float] = {}
        self._losses: Counter[tuple[int, str]] = Counter()
        self._orphaned_at: dict[int, float] = {}

    @property
    def idle_s(self) -> float | None:
        """How long the next call of `work` can wait, if there is any work."""
        if (idle_s := self.copies.idle_s) is not None:
            return idle_s
        if self._call:
            return _POLL_S if self._proposal else None
        return 0 if self._must_plan else None

    def await_register(self) -> None:
        """Python must not end while another thread is in a native call to the register."""
        wait([self._call] if self._call else [], _LONGEST_CALL_S)

    def set_leaving(self, is_leaving: bool) -> None:
        self.entry, self._must_plan = replace(self.entry, is_leaving=is_leaving), True

    def workers_having(self, *states: State) -> set[int]:
        """Gives what its backups know, as long as their primaries may still be there."""
        return {
            worker
            for shard, copy in self.copies.all.items()
            if type(copy) is Backup and self._liveness.was_heard_lately(self._primary_of(shard))
            for worker in copy.workers_having(*states)
        }

    def note_worker(self) -> None:
        self._liveness.without_workers_s = 0

    def note_refusal(self, endpoint: str) -> None:
        """Nothing listens there, so the server that did has ended."""
        for name, entry in self.known.servers.items():
            if entry.endpoint == endpoint:
                self._liveness.note_refusal(name)
                self._must_plan = True

    def receive(self, peer: bytes, message: r.ToPeer | m.AskMap, now: float) -> Outgoing:
        if isinstance(message, m.NewMap):
            return self._follow(message.map, now)
        if message.cluster is None:
            return [(peer, m.NewMap(self.known))]
        if message.cluster != self.known.id:
            return []
        if isinstance(message, r.AboutShard):
            outgoing = self.copies.receive(message, now)
            if type(message) is not r.Append and message.shard in self.copies.all:
                self._must_plan |= self._is_changing(message.shard)
            return outgoing
        if type(message) is m.AskMap:
            self.note_worker()
            if not self.known.shards and self._wanted_since is None:
                self._wanted_since, self._must_plan = now, True
            return [(peer, m.NewMap(self.known))] if message.version < self.known.version else []
        assert type(message) is r.Heartbeat
        self._must_plan |= self._liveness.note_heartbeat(message)
        entry = self.known.servers.get(message.sender)
        is_behind = entry and message.version < self.known.version
        return [(entry.endpoint, m.NewMap(self.known))] if entry and is_behind else []

    def work(self, now: float) -> Outgoing:
        outgoing = self.copies.work(now)
        if self._call and self._call.done():
            outgoing += self._take_answer(self._call, now)
        if self._must_plan and not self._call:
            self._must_plan = False
            if now >= self._retry_at and not self.is_finishing:
                self._proposal = planning.plan(self.known, self.view(now))
                if self._proposal or now >= self._read_at:
                    proposed = self._proposal[0] if self._proposal else None
                    self._call = self._register.submit(self.known, proposed)
        return outgoing

    def tick(self, now: float) -> Outgoing:
        self._liveness.tick(now)
        self._must_plan, outgoing = True, self.copies.tick(now)
        if now >= self._beat_at:
            self._beat_at = now + HEARTBEAT_S
            outgoing += self._heartbeats(list(self.known.servers))
        return outgoing + self.work(now)

    def view(self, now: float) -> planning.View:
        self._avoided_until = {key: end for key, end in self._avoided_until.items() if end > now}
        return planning.View(
            self.me,
            self.entry,
            {shard: copy.describe_copy() for shard, copy in self.copies.all.items()},
            self._liveness.down(),
            self._liveness.gone,
            self._liveness.free_bytes | {self.me: self._memory.free_bytes},
            self._avoided_until,
            self._restorable(now),
            self._wanted_shards(now),
        )

    def _primary_of(self, shard: int) -> str:
        return self.known.shards[shard].primary

    def _is_changing(self, shard: int) -> bool:
        """Whether an answer from a follower may allow the next step of a move."""
        owners = self.known.shards[shard]
        return owners.incoming is not None or len(owners.since) > self.known.replicas

    def _heartbeats(self, names: list[str]) -> Outgoing:
        known, liveness = self.known, self._liveness
        fields = known.id, self.me, known.version, self._memory.free_bytes
        return [
            (known.servers[name].endpoint, r.Heartbeat(*fields, liveness.hears(name)))
            for name in names
            if name != self.me
        ]

    def _take_answer(self, call: Future[ClusterMap], now: float) -> Outgoing:
        proposal, self._call, self._proposal = self._proposal, None, None
        self._read_at, was_down = now + _READ_INTERVAL_S, self.register_error
        error = call.exception()
        self.register_error = str(error) if error else None
        for copy in self.copies.all.values():
            if isinstance(copy, Primary):
                copy.why_stalled = f", and no other can take its place: {error}" if error else ""
        if error:
            self._retry_at = now + _RETRY_S
            if not was_down:
                log.log(self._level(True), "training goes on, and failover waits: %s", error)
            return []
        if was_down:
            log.log(self._level(True), "the cluster's register answers again")
        if not (proposal and proposal[0] == call.result()):
            return self._follow(call.result(), now)
        for reason in proposal[1]:
            log.log(self._level(reason.is_fault), "%s", reason.text)
        entries = (self.known.servers | proposal[0].servers).values()
        others = {entry.endpoint for entry in entries} - {self.entry.endpoint}
        news: Outgoing = [(endpoint, m.NewMap(proposal[0])) for endpoint in sorted(others)]
        return news + self._follow(proposal[0], now)

    def _level(self, is_fault: bool) -> int:
        """When a job ends, its servers and its store end in any order, and that is no fault."""
        memberships = (shard.membership for shard in self.copies.serving.values())
        runs = any(each.having(State.RUNNING) for each in memberships)
        matters = is_fault and (runs or self.workers_having(State.RUNNING))
        return logging.WARNING if matters else logging.INFO

    def _follow(self, newer: ClusterMap, now: float) -> Outgoing:
        if newer.id != self.known.id or newer.version <= self.known.version or self.is_finishing:
            return []
        before, self.known, self._must_plan = self.known, newer, True
        if entry := newer.servers.get(self.me):
            self._memory.server = entry.index
            if any(not newer.servers[n].is_gone for n in self._predecessors if n in newer.servers):
                self.is_finishing = True
                self.failure = ConfigurationError(
                    f"a server on another machine has the endpoint {entry.endpoint} too. Give "
                    "each a --bind with the address by which the others reach it."
                )
        self._avoid_dropouts(before, now)
        outgoing = self._heartbeats(self._liveness.follow_map(newer))
        outgoing += self.copies.follow_map(newer, now)
        if newer.endpoints != before.endpoints:
            self._servers_changed_at = now
            if COORDINATOR in self.copies.serving:  # Workers connect before they have to.
                outgoing += self.copies.tell_workers(COORDINATOR)
        return outgoing

    def _avoid_dropouts(self, before: ClusterMap, now: float) -> None:
        """A server that keeps losing a copy is sent it ever more rarely."""
        known = self.known
        for shard, (then, owners) in enumerate(zip(before.shards, known.shards, strict=False)):
            was_needed = then.incoming or len(then.holders) <= known.replicas
            if then.primary == self.me and was_needed:
                for name in set(then.followers) - owners.since.keys():
                    self._losses[key := (shard, name)] += 1
                    wait_s = min(2 ** min(self._losses[key], 10) / 4, _LONGEST_AVOIDED_S)
                    self._avoided_until[key] = now + wait_s
        self._losses = Counter({k: n for k, n in self._losses.items() if k[1] in known.servers})

    def _wanted_shards(self, now: float) -> int:
        """Servers that start together with the first worker get a moment to come."""
        known, options = self.known, self._options
        if known.shards or self._wanted_since is None:
            return 0
        heard = self._liveness.free_bytes.keys() - self._liveness.down().keys()
        servers = 1 + len(heard)
        has_all = servers >= max(len(known.endpoints), known.replicas)
        if not (has_all or now >= self._wanted_since + options.failover_s):
            return 0
        may_grow = options.shards is None or servers < options.shards
        if may_grow and now < self._servers_changed_at + SETTLE_S:
            return 0
        roots = (root for root in (options.folder, options.restore) if root)
        saved = next((n for root in roots if (n := folders.count_saved_shards(root))), None)
        even = servers * max(2, math.ceil(_LEAST_SHARDS / servers))
        return options.shards or saved or min(even, MAX_SHARDS)

    def _restorable(self, now: float) -> list[int]:
        """A shard with no copy left first waits for its server to be started again.

        After that, a server that has a save of it takes it. If servers keep no saves, any does, so
        that the workers learn of the loss at once.
        """
        known, options, total = self.known, self._options, len(self.known.shards)
        self._orphaned_at = {
            shard: self._orphaned_at.get(shard, now)
            for shard, owners in enumerate(known.shards)
            if all(known.servers[name].is_gone for name in owners.holders)
        }
        if any(shard.checkpoints.fence.holds_reads for shard in self.copies.serving.values()):
            return []
        for shard, since in self._orphaned_at.items():
            if now < since + options.failover_s:
                continue
            folder = options.folder if options.save_every_s else None
            is_successor = self._primary_of(shard) in self._predecessors
            if (
                is_successor
                or not folder
                or folders.own_saves(folders.own_folder(folder, ShardId(shard, total)))
            ):
                return [shard]
            self._orphaned_at[shard] = now
            log.warning(
                "shard %d has no copy left, and %s has no save of it. Start %s again, or start "
                "the servers under another cluster name.",
                shard, folder, known.servers[self._primary_of(shard)],
            )  # fmt: skip
        return []
