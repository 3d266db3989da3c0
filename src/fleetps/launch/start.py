"""One start of a worker: which job it belongs to, and where that job's own servers are."""

import contextlib
import hashlib
import logging
import os
import secrets

import msgspec

from fleetps.errors import ConfigurationError, ServerUnavailableError
from fleetps.launch import own_cluster, own_servers
from fleetps.launch.agent import Agent, JobRecord, NodeRecord
from fleetps.launch.launchers import ALONE, LOOPBACK, TORCHRUN, Launcher, has_process_group
from fleetps.launch.rendezvous import IF_ALONE, Rendezvous, is_loopback
from fleetps.launch.store_register import StoreRegister
from fleetps.protocol.limits import MAX_SERVERS
from fleetps.server.options import default_failover_s, default_replicas
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret
from fleetps.util import env

log = logging.getLogger("fleetps")

_MEETING_S = 10.0


class Launch:
    """The store has the job's record under "job", and the rest under that record's id."""

    def __init__(self, launcher: Launcher, timeout_s: float) -> None:
        self._launcher, self._timeout_s = launcher, timeout_s
        self._rendezvous = Rendezvous(launcher, timeout_s)
        self._agent = agent = Agent() if launcher.name == TORCHRUN else None
        self.attempt = (int(launcher.node), agent.attempt) if agent else None
        self.restarts = agent.restarts if agent else 0  # As this node counts them.
        self.restarts_alone = bool(agent and agent.restarts_alone)
        self.has_tables = False  # Whether a worker had any, before this one.
        self.is_embedded = False
        self.has_other_agents = bool(agent) and launcher.nodes > 1
        # The other nodes need this process's node, which a launcher ends once its workers have.
        self.is_needed = self.has_other_agents and env.text("LOCAL_RANK") == "0"
        self._earlier = agent.read() if agent else None
        self._job: JobRecord | None = None
        self._endpoints: list[str] = []
        self.register: StoreRegister | None = None  # It is set if shards have copies.

    @property
    def id(self) -> str | None:
        return self._job.id if self._job else None

    @property
    def loss(self) -> str:
        """What became of the job's earlier tables, if it had to start new servers."""
        return self._job.loss if self._job else ""

    def note_tables(self) -> None:
        self._record(has_tables=True)

    def check_tables(self, has_loaded: bool) -> None:
        """Raises if the servers hold initial values in place of the job's."""
        if self.loss and not has_loaded:
            raise ServerUnavailableError(
                f"{self.loss}, and the model has its initial values again. Have the script call "
                "fleet.load_model() on its last checkpoint first. Standalone servers, given by "
                "FLEETPS_ENDPOINTS, stay when a node leaves."
            )

    def check_training(self, has_loaded: bool) -> None:
        """Raises if a step or a save would silently be of another model than the job's."""
        self.check_tables(has_loaded)
        if self.is_embedded and has_process_group() and not env.is_on(ALONE):
            raise ConfigurationError(
                "this process began a job of its own before it joined torch's process group, so "
                "each rank would train its own model. Call init_process_group() before fleetps. "
                f"{IF_ALONE}"
            )

    def join_standalone(self) -> None:
        """Only torchrun's workers need to meet, and only to tell a restart from a new job."""
        if self._agent is None:
            return
        earlier, nodes = self._earlier, self._launcher.nodes
        self._job = earlier.job if earlier else JobRecord(self._agent.name)
        self.has_tables = bool(earlier and earlier.has_tables)
        if nodes > 1:
            if not self._agent.may_grow:  # Other nodes may start late, or have no worker.
                self._rendezvous.timeout_s = min(self._timeout_s, _MEETING_S)
            with contextlib.suppress(ServerUnavailableError):
                self._agree_on_job(self._job, int(self._launcher.node), nodes)
                self._rendezvous.leave()
        self._record(self.has_tables)

    def find_servers(self, count: int | None) -> tuple[list[str], Secret]:
        """Server `i` starts on node `i % nodes`. With no `count`, each node has one."""
        rendezvous, replicas = self._rendezvous, default_replicas() or 1
        if count and count < replicas:
            raise ConfigurationError(
                f"FLEETPS_REPLICAS is {replicas}, and the job has {count} servers. Each copy needs "
                "a server of its own: raise FLEETPS_SERVERS."
            )
        node, nodes = rendezvous.find_node()
        if nodes > 1:
            rendezvous.announce_address(node)
        servers = count or max(min(nodes, MAX_SERVERS), replicas)
        fresh = JobRecord(secrets.token_hex(8), secrets.token_hex(32), servers, replicas=replicas)
        job = self._agree_on_job(fresh, node, nodes)
        while self._has_lost_tables(job, gone := self._find_gone(job)):
            which = next((f"server {i} at {at}" for i, at in gone.items()), "every copy of a shard")
            loss = f"{which} has ended, perhaps with its node, so the job's tables are lost"
            # Every node derives the same id, even one that brings the older record to a new store.
            new_id = hashlib.sha256(job.id.encode()).hexdigest()[:16]
            successor = JobRecord(
                new_id, job.secret, servers, loss if self.has_tables else job.loss, replicas
            )
            job = self._adopt(rendezvous.agree("job", _encode(successor), replacing=_encode(job)))
        if self._agent and self._earlier and self._earlier.job.id != job.id:
            own_servers.kill(self._earlier.job.id, self._agent.pid)
        if count not in (None, job.server_count):
            raise ConfigurationError(
                f"worker {self._launcher.rank} asks for {count} servers, and the job has "
                f"{job.server_count}. Give every worker the same FLEETPS_SERVERS."
            )
        if replicas != job.replicas:
            raise ConfigurationError(
                f"worker {self._launcher.rank} asks for {replicas} copies of each shard, and the "
                f"job has {job.replicas}. Give every worker the same FLEETPS_REPLICAS."
            )
        if job.loss and not self.has_tables and self._launcher.rank == 0:
            log.warning("%s. New servers start empty.", job.loss)
        secret = Secret.from_environment(job.secret)
        if replicas > 1:
            self.register = StoreRegister(self._store_address(), job.id, secret)
            self.is_needed |= self._launcher.rank == 0 and not self._agent  # It has the store.
        self._start_own(job, node, nodes, secret, gone)
        for index in range(job.server_count):
            cause = f"no worker on node {index % nodes} started server {index}"
            self._endpoints += rendezvous.read([f"{job.id}/server/{index}"], cause)
        self._record(self.has_tables)
        rendezvous.leave()
        return self._endpoints, secret

    def _agree_on_job(self, fresh: JobRecord, node: int, nodes: int) -> JobRecord:
        """A node that has been in the job tells the others. If none has, the job is new."""
        with self._rendezvous.store() as store:
            if earlier := self._earlier:
                for index, endpoint in enumerate(earlier.endpoints):
                    store.compare_set(f"{earlier.job.id}/server/{index}", "", endpoint)
                if earlier.has_tables:
                    store.set(f"{earlier.job.id}/has tables", "")
            elif self._agent:
                store.set(f"new/{node}", "")
                all_new = [f"new/{other}" for other in range(nodes)]
                try:
                    self._rendezvous.wait_until(
                        lambda: store.check(["job"]) or store.check(all_new),
                        "some nodes' workers did not call fleet.init()",
                    )
                except ServerUnavailableError:
                    if fresh.server_count:  # Standalone servers need no other node.
                        raise
        return self._adopt(
            self._rendezvous.agree("job", _encode(earlier.job if earlier else fresh))
        )

    def _adopt(self, encoded: str) -> JobRecord:
        self._job = job = msgspec.json.decode(encoded, type=JobRecord)
        with self._rendezvous.store() as store:
            self.has_tables = store.check([f"{job.id}/has tables"])
        return job

    def _find_gone(self, job: JobRecord) -> dict[int, Endpoint]:
        """The servers that the job had before this start, and that are no longer there."""
        timeout_s = self._timeout_s if job.replicas == 1 else default_failover_s()
        gone = {}
        for index, endpoint in self._earlier_servers(job).items():
            if own_servers.is_gone(endpoint, timeout_s):
                gone[index] = endpoint
                if job.replicas == 1:  # One is enough to lose the tables.
                    break
        return gone

    def _earlier_servers(self, job: JobRecord) -> dict[int, Endpoint]:
        keys = {i: f"{job.id}/server/{i}" for i in range(job.server_count if self._agent else 0)}
        with self._rendezvous.store() as store:
            texts = {i: store.get(key).decode() for i, key in keys.items() if store.check([key])}
        return {index: Endpoint.parse(text, "the store") for index, text in texts.items()}

    def _has_lost_tables(self, job: JobRecord, gone: dict[int, Endpoint]) -> bool:
        if job.replicas == 1:
            return bool(gone)
        running = [at for index, at in self._earlier_servers(job).items() if index not in gone]
        secret = Secret.from_environment(job.secret)
        known = own_cluster.recover_map(self._store_address(), job.id, secret, running)
        return own_cluster.has_lost_a_shard(known, list(gone.values()))

    def _store_address(self) -> str:
        return own_cluster.store_address(self._rendezvous.master, self._launcher)

    def _start_own(
        self, job: JobRecord, node: int, nodes: int, secret: Secret, gone: dict[int, Endpoint]
    ) -> None:
        """The first worker of a node to get here starts that node's servers, or replaces them."""
        with self._rendezvous.store() as store:
            keys = {i: f"{job.id}/server/{i}" for i in range(node, job.server_count, nodes)}
            if not (
                missing := [i for i, key in keys.items() if i in gone or not store.check([key])]
            ):
                return
            bound, host = self._choose_host(node, nodes)
            claims = {i: f"{keys[i]}/start/{self.restarts}/{gone.get(i, '')}" for i in missing}
            mine = [index for index, claim in claims.items() if store.add(claim, 1) == 1]
            owner = self._agent.pid if self._agent else os.getpid()
            cluster = [host, self._store_address(), str(job.server_count)] if self.register else []
            started = own_servers.start(
                job.id, mine, bound, owner, secret, self._timeout_s, cluster
            )
            for index, endpoint in zip(mine, started, strict=True):
                store.set(keys[index], str(Endpoint(host, endpoint.port)))
        self.is_needed |= bool(mine) and self._agent is None

    def _choose_host(self, node: int, nodes: int) -> tuple[str, str]:
        """Returns the address that a server binds, and the host by which workers reach it."""
        if nodes > 1:
            return (host := self._rendezvous.facing_address(node, nodes)), host
        master = self._rendezvous.master
        if self._agent and self._agent.may_grow and master and not is_loopback(master.host):
            return "0.0.0.0", master.host  # Nothing shows yet from where other nodes will come.
        return LOOPBACK, LOOPBACK

    def _record(self, has_tables: bool) -> None:
        if self._agent and self._job:
            self._agent.write(NodeRecord(self._job, self._endpoints, has_tables))


def _encode(job: JobRecord) -> str:
    return msgspec.json.encode(job).decode()
