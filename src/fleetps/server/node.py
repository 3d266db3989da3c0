"""One server without its sockets: it learns which shards it owns, and hands each its messages."""

from concurrent.futures import Executor

from fleetps.coordinator.membership import Membership, State
from fleetps.errors import ConfigurationError, FleetError
from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.server.checkpoints.autosave import check_at_start
from fleetps.server.dispatcher import Dispatcher, Outgoing
from fleetps.server.options import Options
from fleetps.server.replication.cluster import Cluster, Seat
from fleetps.server.replication.departure import Departure
from fleetps.storage.dense import Allocate, fresh_floats
from fleetps.storage.memory import TableMemory
from fleetps.storage.shard import Shard


class Node:
    """One thread owns it. `files` runs the calls that read and write checkpoints."""

    def __init__(self, options: Options, files: Executor) -> None:
        self.options, self._files = options, files
        self.memory = TableMemory(
            options.device,
            options.max_memory_bytes,
            options.threads,
            options.spill_folder,
            options.max_spill_bytes,
        )
        self.placement: Placement | None = None
        self.shards: dict[int, Dispatcher] = {}
        self.cluster: Cluster | None = None  # Without one, the placement is fixed.
        self.departure: Departure | None = None
        if options.restore:
            check_at_start(options.restore)

    @property
    def memberships(self) -> list[Membership]:
        """Each shard's view of the workers. Before the first join there is one empty view."""
        return [shard.membership for shard in self.shards.values()] or [Membership()]

    def having(self, *states: State) -> list[int]:
        """The workers that any of its shards sees in one of those states."""
        found = {worker for each in self.memberships for worker in each.having(*states)}
        return sorted(found | self.cluster.workers_having(*states) if self.cluster else found)

    def join(self, seat: Seat) -> None:
        """From now on the cluster's map says which shards it serves."""
        self.cluster = Cluster(seat, self.memory, self.options, self._files)
        self.departure = Departure(self.cluster, self.options)
        self.shards = self.cluster.copies.serving

    def adopt(self, placement: Placement, server: int) -> None:
        """Becomes that server. A standalone one learns which it is from the first worker."""
        if (placement, server) == (self.placement, self.memory.server):
            return
        if server >= placement.server_count:
            raise ValueError(f"there is no server {server} of {placement.server_count}")
        has_tables = any(s.shard.table_count or s.checkpoints.is_busy for s in self.shards.values())
        if self.placement and (has_tables or self.having(State.RUNNING)):
            raise ConfigurationError(
                f"a worker takes this for server {server} of {placement.server_count}, but it is "
                f"server {self.memory.server} of {self.placement.server_count}. Give every worker "
                "the same endpoints, in the same order, each once. To change the servers of a job, "
                "restart them all."
            )
        self.shards = {
            id.number: Dispatcher(Shard(id, self.memory), self.options, self._files)
            for id in placement.shards_of(server)
        }
        self.placement, self.memory.server = placement, server

    def handle(
        self, peer: bytes, message: m.FromWorker, now: float, allocate: Allocate = fresh_floats
    ) -> Outgoing:
        """It never raises: a bad message gets a failure as its reply."""
        try:
            if self.cluster:
                return self._handle_in_cluster(self.cluster, peer, message, now, allocate)
            if join := self._unknown_join(message):
                self.adopt(join.placement, join.server)
            epoch = self.placement.epoch if self.placement else None
            if message.epoch != epoch or message.shard not in self.shards:
                return self._refuse_misrouted(peer, message)
            return self.shards[message.shard].handle(peer, message, allocate, now)
        except Exception as error:
            seq = message.seq if isinstance(message, m.Envelope) else None
            return [(peer, m.Response(message.shard, seq, m.Failure.of(error)))]

    def finish(self) -> bool:
        """Has each shard make its last own save. Returns whether nothing is left to do."""
        if self.cluster:
            self.cluster.is_finishing = True
        return sum(shard.checkpoints.finish() for shard in self.shards.values()) == len(self.shards)

    def _handle_in_cluster(
        self, cluster: Cluster, peer: bytes, message: m.FromWorker, now: float, allocate: Allocate
    ) -> Outgoing:
        """A request for a shard that it does not serve is dropped. The worker asks for the map."""
        if message.epoch != cluster.known.id:
            raise ConfigurationError(
                "this server is in a cluster, and the worker is not in that one. Set "
                "FLEETPS_CLUSTER to the servers' --cluster, in place of FLEETPS_ENDPOINTS."
            )
        cluster.note_worker()
        shard = self.shards.get(message.shard)
        return shard.handle(peer, message, allocate, now) if shard else []

    def _unknown_join(self, message: m.FromWorker) -> m.Join | None:
        """The join in a message, if it is from a process that has not been admitted."""
        if isinstance(message, m.Envelope):
            join = message.request if isinstance(message.request, m.Join) else None
        else:
            join = message.resume.join if isinstance(message, m.Probe) and message.resume else None
        return join if join and not self._knows(message.process) else None

    def _knows(self, process: m.Process) -> bool:
        return any(each.find(process) for each in self.memberships)

    def _refuse_misrouted(self, peer: bytes, message: m.FromWorker) -> Outgoing:
        """An unknown process is left to resume, which shows how its placement differs."""
        if self._knows(message.process):
            raise FleetError(
                f"server {self.memory.server} does not own shard {message.shard} in epoch "
                f"{message.epoch}. Start the worker again."
            )
        if not isinstance(message, m.Probe):
            return []
        return [(peer, m.Report(message.shard, message.number, is_unknown=True))]
