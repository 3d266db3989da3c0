"""The store in which a job's ranks meet, and what they learn there of each other's nodes."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from fleetps.errors import ConfigurationError, ServerUnavailableError
from fleetps.launch.launchers import ALONE, LOOPBACK, PROCESS_GROUP, TORCHRUN, Launcher
from fleetps.transport.endpoint import Endpoint
from fleetps.util import env, torch_compat

IF_ALONE = f"If each process is a job of its own, set {ALONE}=1."

_POLL_S = 0.02

_hosted: list[dist.Store] = []  # Other ranks may still need such a store, so it is never let go.


class Rendezvous:
    def __init__(self, launcher: Launcher, timeout_s: float) -> None:
        self.launcher, self.timeout_s = launcher, timeout_s
        self.cause = ""  # What to blame if the store's present call runs out of time.
        # torchrun's own store outlives a restart of the workers, with its keys.
        self.is_lasting = env.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._store: dist.Store | None = None
        self.master: Endpoint | None = None

    @contextlib.contextmanager
    def store(self) -> Iterator[dist.Store]:
        try:
            if self._store is None:
                self._store = dist.PrefixStore(f"fleetps{self.launcher.job}", self._open())
            self.cause = f"the store of {self.launcher.name} did not answer"
            yield self._store
        except dist.DistError as error:
            raise self._late() from error

    def agree(self, key: str, proposal: str, replacing: str = "") -> str:
        """Returns the proposal of the first rank that made one."""
        with self.store() as store:
            return store.compare_set(key, replacing, proposal).decode()

    def wait_until(self, condition: Callable[[], bool], cause: str) -> None:
        """A store's own wait has its own time limit, and cannot be interrupted."""
        self.cause, deadline = cause, time.monotonic() + self.timeout_s
        while not condition():
            if time.monotonic() > deadline:
                raise self._late()
            time.sleep(_POLL_S)

    def read(self, keys: list[str], cause: str) -> list[str]:
        """Waits for the keys, and returns their values."""
        with self.store() as store:
            self.wait_until(lambda: store.check(keys), cause)
            return [value.decode() for value in store.multi_get(keys)]

    def find_node(self) -> tuple[int, int]:
        """Returns the index of this rank's node, and the number of nodes."""
        launcher = self.launcher
        if launcher.name == TORCHRUN:
            return int(launcher.node), launcher.nodes
        with self.store() as store:
            store.set(f"node/{launcher.rank}", name := f"{name_machine()} {launcher.node}")
        names = self.read([f"node/{rank}" for rank in range(launcher.size)], self._absent_ranks)
        return (nodes := list(dict.fromkeys(names))).index(name), len(nodes)

    def announce_address(self, node: int) -> None:
        with self.store() as store:
            master = self.master or Endpoint(socket.gethostname(), 9)
            store.set(f"address/{node}", _address_towards(master))

    def facing_address(self, node: int, nodes: int) -> str:
        """Loopback if the job is on one machine, and else the address that faces the others."""
        # The master's own name may resolve to loopback there, so then it asks where the others are.
        for other in [node, *range(nodes)]:
            (address,) = self.read([f"address/{other}"], self._absent_ranks)
            if not is_loopback(address):
                return _address_towards(Endpoint(address, 9))  # Any port will do.
        return LOOPBACK

    def leave(self) -> None:
        """A rank that hosts the store waits until all are done with it."""
        with self.store() as store:
            store.set(f"done/{self.launcher.rank}", "")
        if self._hosts:
            self.read([f"done/{rank}" for rank in range(self.launcher.size)], self._absent_ranks)

    @property
    def _hosts(self) -> bool:
        return self.launcher.rank == 0 and not self.is_lasting

    @property
    def _absent_ranks(self) -> str:
        ranks = f"{self.launcher.size} ranks of {self.launcher.name}"
        return f"some of the {ranks} did not call fleet.init()"

    def _open(self) -> dist.Store:
        launcher = self.launcher
        if launcher.name == PROCESS_GROUP:
            store = inner = torch_compat.default_store()
            while isinstance(inner, dist.PrefixStore):
                inner = inner.underlying_store
            if isinstance(inner, dist.TCPStore):
                self.master = Endpoint(inner.host, inner.port)
            return store
        if (master := launcher.master()) is None:
            raise ConfigurationError(
                f"{launcher.name} makes this process rank {launcher.rank} of {launcher.size}, but "
                "the ranks have nowhere to meet. Set MASTER_ADDR to the host of rank 0 and "
                "MASTER_PORT to a free port there, or run `fleetps serve` and set "
                f"FLEETPS_ENDPOINTS. {IF_ALONE}"
            )
        self.master = master
        self.cause = f"the store of {launcher.name} at {master} did not answer"
        timeout = timedelta(seconds=self.timeout_s)
        if not self._hosts:
            return dist.TCPStore(*master, None, False, timeout)
        try:
            # torch would listen on every address. Its own use of the store needs MASTER_ADDR.
            is_private = master.host == LOOPBACK and not env.text("MASTER_ADDR")
            listener = socket.create_server(master).detach() if is_private else None
            # multi_tenant lets a later init_process_group share the store.
            _hosted.append(
                dist.TCPStore(
                    *master, None, True, timeout, multi_tenant=True, master_listen_fd=listener
                )
            )
        except (OSError, dist.DistError) as error:
            raise ConfigurationError(
                f"rank 0 cannot open the job's store at {master} ({str(error).splitlines()[0]}). "
                "Set MASTER_PORT to a free port, and MASTER_ADDR to the host of rank 0."
            ) from None
        return _hosted[-1]

    def _late(self) -> ServerUnavailableError:
        alone = "" if self.launcher.name == TORCHRUN else f" {IF_ALONE}"
        return ServerUnavailableError(
            f"{self.cause} within {self.timeout_s:g} s. Check that every rank runs the script, and "
            f"calls fleet.init() before it loads data, or raise FLEETPS_TIMEOUT_S.{alone}"
        )


def name_machine() -> str:
    """Processes get the same name if they share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/net')}"


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _address_towards(peer: Endpoint) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer.resolve(), peer.port))  # Picks a route; sends nothing.
        return str(probe.getsockname()[0])
