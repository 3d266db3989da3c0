"""Finds or starts a worker's servers, connects to them, and keeps in touch in the background."""

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fleetps.client.client import KEEP_ALIVE_INTERVAL_S, Client
from fleetps.client.routes import await_shards
from fleetps.coordinator.membership import State
from fleetps.errors import FleetError
from fleetps.launch import linger
from fleetps.launch.launchers import Launcher, find_launcher, has_process_group, is_torchrun
from fleetps.launch.ranks import Rank
from fleetps.launch.start import Launch
from fleetps.protocol.placement import Placement
from fleetps.server.node import Node
from fleetps.server.options import Options, default_replicas, refuse_replicas
from fleetps.server.process import Server
from fleetps.transport.context import make_context
from fleetps.transport.etcd import EtcdRegister
from fleetps.transport.register import Register
from fleetps.transport.secret import Secret
from fleetps.transport.zmq_client import WorkerSockets
from fleetps.util.torch_compat import span

log = logging.getLogger(__name__)

_WITNESSES = 3


class Connection:
    def __init__(self, rank: Rank, timeout_s: float) -> None:
        self._context, self._closing = make_context(), threading.Event()
        self._embedded: list[threading.Thread] = []
        # With standalone servers the rank may be the script's own, and only torchrun matters.
        is_given = (rank.cluster or isinstance(rank.servers, tuple)) and not is_torchrun()
        launcher = (
            Launcher("the script", rank.index, rank.worker_num) if is_given else find_launcher()
        )
        self.launch, self._worker = Launch(launcher, timeout_s), rank.index
        self._finishing: linger.Finishing | None = None
        endpoints, self._secret, register = self._find_servers(rank, launcher)
        sockets = WorkerSockets(self._context, [] if register else endpoints, self._secret)
        self._is_cluster = register is not None
        try:
            placement = (
                await_shards(sockets, register.read, register.where, timeout_s, len(endpoints) or 1)
                if register
                else Placement.one_shard_each(len(endpoints))
            )
        except BaseException:
            sockets.close(0)
            raise
        self.client = Client(sockets, placement, rank.index, span)
        self.client.advise = _advise
        log.info("worker %d has the servers %s", rank.index, " ".join(self.client.endpoints))
        _start("fleetps-client", self._keep_alive)
        if rank.cluster:  # A job's own servers keep their ports, so one of them can always tell.
            _start("fleetps-register", self._watch_register, register)

    def close(self, timeout_s: float) -> None:
        self._closing.set()
        self.client.close()
        for thread in self._embedded:
            thread.join(timeout_s)
        self._context.destroy()

    def note_finishing(self) -> None:
        """The script may have more to do, and torchrun would end it if another node left."""
        if self.launch.has_other_agents and not self.client.failure:
            self._finishing = linger.Finishing(self._witnesses(), self._secret, self._worker)

    def linger_at_exit(self, timeout_s: float) -> None:
        if self._finishing:
            self._finishing.end()
        if self.launch.is_needed:
            may_restart = self.launch.attempt is not None
            linger.at_exit(self._witnesses(), self._secret, timeout_s, may_restart)

    def _witnesses(self) -> list[str]:
        """The servers that are asked whether workers still run. In a cluster any one may die."""
        return self.client.endpoints[: _WITNESSES if self._is_cluster else 1]

    def _find_servers(
        self, rank: Rank, launcher: Launcher
    ) -> tuple[list[str], Secret, Register | None]:
        if rank.cluster:
            self.launch.join_standalone()
            return [], (secret := Secret.from_environment()), EtcdRegister(rank.cluster, secret)
        if isinstance(rank.servers, tuple):
            refuse_replicas(default_replicas())
            self.launch.join_standalone()
            return list(map(str, rank.servers)), Secret.from_environment(), None
        if launcher.is_alone:  # Such servers end with the script, so a copy would protect nothing.
            self.launch.is_embedded = True
            return self._embed(rank.servers or 1), Secret(), None
        return *self.launch.find_servers(rank.servers), self.launch.register

    def _embed(self, count: int) -> list[str]:
        """Starts the servers of a script that runs alone, as threads that open no port."""

        def is_done(node: Node, now: float) -> bool:
            has_left = node.having(State.STOPPED, State.FAILED) and not node.having(State.RUNNING)
            return bool(has_left) or self._closing.is_set()

        # Requests keep their order, so that such a script repeats to the bit.
        each = [replace(Options.of_a_job(i), lets_lookups_bypass=False) for i in range(count)]
        servers = [Server(f"inproc://fleetps-{i}", each[i], self._context) for i in range(count)]
        self._embedded = [_start("fleetps-server", server.run, is_done) for server in servers]
        return [server.endpoint for server in servers]

    def _keep_alive(self) -> None:
        while not self._closing.wait(KEEP_ALIVE_INTERVAL_S):
            self.client.keep_alive()

    def _watch_register(self, register: Register) -> None:
        while not self._closing.wait(KEEP_ALIVE_INTERVAL_S):
            with contextlib.suppress(FleetError):  # The wait for that shard has its own deadline.
                if self.client.has_silent_shard and (known := register.read()):
                    self.client.follow(known)


def _advise() -> str:
    """fleetps cannot see that a worker waits in torch's barrier, so it would wait for its step."""
    advice = (
        ". A worker that waits in a torch.distributed call never comes, so call "
        "fleet.barrier_worker() on every worker before such a call."
    )
    return advice if has_process_group() else ""


def _start(name: str, run: Callable[..., None], *arguments: Any) -> threading.Thread:
    (thread := threading.Thread(target=run, args=arguments, name=name, daemon=True)).start()
    return thread
