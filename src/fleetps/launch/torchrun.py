"""A torchrun job's own servers: starting them, and finding them through torchrun's store."""

import contextlib
import os
import secrets
import select
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from fleetps.errors import ConfigurationError, ServerUnavailableError
from fleetps.protocol.limits import MAX_WORKERS
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret
from fleetps.util import env

_MARK = "TORCHELASTIC_RUN_ID"
_LOOPBACK = "127.0.0.1"

# Servers and a hosted store must outlive these calls, so they are never let go.
_kept: list[object] = []


def is_launcher() -> bool:
    return _MARK in os.environ


def node_num() -> int:
    return env.number("GROUP_WORLD_SIZE", 1, MAX_WORKERS, default=1)


def _node() -> int:
    return env.number("GROUP_RANK", 0, node_num() - 1, default=0)


class Launch:
    """What torchrun knows of this job. Its store's keys outlive a restart of the workers."""

    def __init__(self, rank: int, worker_num: int, timeout_s: float) -> None:
        self._rank, self._worker_num, self._timeout_s = rank, worker_num, timeout_s
        self.attempt: tuple[int, str] | None = None  # This node, and a name for this start.
        self.id: str | None = None  # The same through every restart.
        self.has_tables = False  # Whether a worker had any, before this one.
        self._has_noted = False
        self._store: dist.Store | None = None
        self.restarts = 0  # As this node counts them.
        self._cause = ""  # What to blame if the store's present call runs out of time.
        self._agent_hosts = env.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not is_launcher():
            return
        names = _MARK, "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"
        self.attempt = _node(), ":".join(map(env.text, names))
        self.restarts = env.number("TORCHELASTIC_RESTART_COUNT", 0, sys.maxsize, default=0)
        if self._agent_hosts:
            with self._in_store() as store:
                self.id = _agree(store, "id", secrets.token_hex(8))
                self.has_tables = store.check(["has tables"])

    def note_tables(self) -> None:
        if self.id and not (self.has_tables or self._has_noted):
            with self._in_store() as store:
                store.set("has tables", "")
            self._has_noted = True

    def find_servers(self, count: int) -> tuple[list[Endpoint], Secret]:
        """Server `i` is on node `i % nodes`, whose first worker to ask starts it."""
        node, nodes, restarts = _node(), node_num(), self.restarts
        if restarts > 0 and not self._agent_hosts:
            raise ConfigurationError(
                "torchrun restarted the workers, but their store ended with rank 0, so the servers "
                "that hold the trained tables cannot be found. Unset "
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE, or run `fleetps serve` and set "
                "FLEETPS_ENDPOINTS."
            )
        with self._in_store() as store:
            # A secret that the user gives never goes into the store.
            secret = Secret.from_environment(_agree(store, "secret", secrets.token_hex(32)))
            if nodes > 1:
                store.set(f"address/{node}", _address_towards(_master()))
            mine = [
                index
                for index in range(node, count, nodes)
                if not store.check([f"server/{index}"])
                and store.add(f"start/{index}/{restarts}", 1) == 1
            ]
            if mine:
                self._cause = "some nodes' workers did not call fleet.init()"
                host = _listening_host(store, node, nodes)
                starting = {index: _start(index, host, secret) for index in mine}  # All at once.
                for index, process in starting.items():
                    store.set(f"server/{index}", _await_endpoint(process, index, self._timeout_s))
            found = []
            for index in range(count):
                self._cause = f"no worker on node {index % nodes} started server {index}"
                found.append(Endpoint.parse(store.get(f"server/{index}").decode(), "the store"))
            store.set(f"found/{self._rank}", "")
            if self._hosts:
                self._cause = "some workers did not call fleet.init()"
                store.wait([f"found/{other}" for other in range(self._worker_num)])
        return found, secret

    @property
    def _hosts(self) -> bool:
        return self._rank == 0 and not self._agent_hosts

    @contextlib.contextmanager
    def _in_store(self) -> Iterator[dist.Store]:
        self._cause = f"torchrun's store at {_master()} did not answer"
        try:
            if self._store is None:
                timeout = timedelta(seconds=self._timeout_s)
                # multi_tenant lets a later init_process_group share a store that is hosted here.
                tcp = dist.TCPStore(*_master(), None, self._hosts, timeout, multi_tenant=True)
                _kept.append(tcp)
                self._store = dist.PrefixStore("fleetps", tcp)
            yield self._store
        except dist.DistError as error:
            raise ServerUnavailableError(
                f"{self._cause} within {self._timeout_s:g} s. Check that every node runs the "
                "script with the same FLEETPS_SERVERS, or raise FLEETPS_TIMEOUT_S."
            ) from error


def _master() -> Endpoint:
    return Endpoint(env.required("MASTER_ADDR"), env.number("MASTER_PORT", 1, 65535))


def _agree(store: dist.Store, key: str, proposal: str) -> str:
    """Returns the proposal of the first worker that made one."""
    return store.compare_set(key, "", proposal).decode()


def _address_towards(peer: Endpoint) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer.resolve(), peer.port))  # Picks a route; sends nothing.
        return str(probe.getsockname()[0])


def _listening_host(store: dist.Store, node: int, nodes: int) -> str:
    """Loopback if the whole job is on this machine; otherwise the address that faces the rest."""
    if nodes == 1:
        return _LOOPBACK
    # The master's own name may resolve to loopback there, so then ask where the others are.
    for other in [node, *range(nodes)]:
        address = store.get(f"address/{other}").decode()
        if not address.startswith("127."):
            return _address_towards(Endpoint(address, 9))  # Any port will do.
    return _LOOPBACK


def _agent_pid() -> int:
    """The nearest ancestor that torchrun did not start: a script may lie between it and us."""
    pid, mark = os.getppid(), f"{_MARK}={os.environ[_MARK]}".encode()
    while mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid


def _start(index: int, host: str, secret: Secret) -> "subprocess.Popen[str]":
    process = subprocess.Popen(
        [sys.executable, "-m", "fleetps.server", str(index), host, str(_agent_pid())],
        env=os.environ | {"FLEETPS_SECRET": secret.text},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # torchrun kills a worker's whole process group to restart it.
    )
    _kept.append(process)
    return process


def _await_endpoint(process: "subprocess.Popen[str]", index: int, timeout_s: float) -> str:
    assert process.stdout is not None
    with process.stdout as output:
        (poller := select.poll()).register(output)  # `select` takes no descriptor above 1,023.
        if poller.poll(timeout_s * 1000) and (line := output.readline()):
            return line.strip()
    process.kill()
    raise ServerUnavailableError(
        f"server {index} ended, or did not start within {timeout_s:g} s (exit status "
        f"{process.wait()}). Its own error, if it had one, is above."
    )
