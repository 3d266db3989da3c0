"""How a server that has just started finds its cluster, or founds it."""

import logging
import secrets
import time
from concurrent.futures import Future
from pathlib import Path

from fleetps import _native
from fleetps.errors import ConfigurationError, ServerUnavailableError
from fleetps.protocol.cluster_map import ClusterMap, ServerEntry
from fleetps.protocol.limits import MAX_SERVERS
from fleetps.server.checkpoints.tasks import FileThreads
from fleetps.server.options import Options
from fleetps.server.replication.cluster import Seat
from fleetps.transport.register import Register, RegisterError

log = logging.getLogger(__name__)

_REGISTER_TIMEOUT_S, _RETRY_S = 60.0, 0.5


class _InBackground:
    """The server's own thread never waits for the register."""

    def __init__(self, register: Register) -> None:
        self._register, self._threads = register, FileThreads()

    def submit(self, known: ClusterMap, proposed: ClusterMap | None) -> Future[ClusterMap]:
        return self._threads.submit(self._register.replace, known, proposed)


def take_seat(register: Register, endpoint: str, index: int, options: Options) -> Seat:
    kernels = _native.cpu_path() if options.device == "cpu" else "cuda"
    mechanism = register.secret.mechanism
    first = ClusterMap(secrets.randbits(62), 0, options.replicas or 1, kernels, mechanism)
    known = _create(register, first)
    _check(known, first, options, register.where)
    # Containers share their host's boot id, and so count as one machine.
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    entry = ServerEntry(index, endpoint, machine)
    return Seat(secrets.token_hex(6), entry, _InBackground(register), known)


def _create(register: Register, first: ClusterMap) -> ClusterMap:
    deadline, has_told = time.monotonic() + _REGISTER_TIMEOUT_S, False
    while True:
        try:
            return register.create(first)
        except RegisterError as error:
            if time.monotonic() > deadline:
                raise ServerUnavailableError(f"{error}. Check that it runs there.") from None
            if not has_told:
                log.warning("waits up to %.0f s, since %s", _REGISTER_TIMEOUT_S, error)
            has_told = True
            time.sleep(_RETRY_S)


def _check(known: ClusterMap, mine: ClusterMap, options: Options, where: str) -> None:
    has, advice = f"the cluster at {where}", "Give the same, or use another cluster name."
    if options.replicas not in (None, known.replicas):
        raise ConfigurationError(f"{has} has --replicas {known.replicas}. {advice}")
    if known.shards and options.shards not in (None, len(known.shards)):
        raise ConfigurationError(f"{has} has --shards {len(known.shards)}. {advice}")
    if known.mechanism != mine.mechanism:
        raise ConfigurationError(f"{has} has another FLEETPS_ENCRYPT than this server. {advice}")
    if known.replicas > 1 and known.kernels != mine.kernels:
        raise ConfigurationError(
            f"{has} has {known.kernels} kernels, and this server has {mine.kernels}. They round "
            "differently, so copies would not be equal. Use one kind of machine and --device."
        )
    if len(known.endpoints) >= MAX_SERVERS:
        raise ConfigurationError(f"{has} has {MAX_SERVERS} servers, the limit. Drain one first.")
