"""What a worker does for its job's own servers when shards have copies, beyond starting them."""

from collections.abc import Sequence

from msgspec.structs import replace

from fleetps.client.status import ask_for_map
from fleetps.errors import ConfigurationError
from fleetps.launch.launchers import Launcher
from fleetps.launch.store_register import StoreRegister
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret

# A map in a new store gets a version so much higher, to outdo any that the old store may yet give.
_STORE_VERSIONS = 1 << 32
_ANSWER_S = 5.0


def store_address(master: Endpoint | None, launcher: Launcher) -> str:
    if master is None:
        raise ConfigurationError(
            f"FLEETPS_REPLICAS needs a store that servers can reach, and {launcher.name} has no "
            "TCPStore. Use a tcp:// or env:// init_method, or standalone servers with --cluster."
        )
    return str(master)


def recover_map(
    address: str, job: str, secret: Secret, running: Sequence[Endpoint]
) -> ClusterMap | None:
    """Returns the job's map. If torchrun has a new store, the running servers' map goes there."""
    register = StoreRegister(address, job, secret)
    if (known := register.read()) or not (known := ask_for_map(running, _ANSWER_S, secret)):
        return known
    known = register.create(replace(known, version=known.version + _STORE_VERSIONS, store=address))
    ask_for_map(running, _ANSWER_S, secret, telling=known)
    return known


def has_lost_a_shard(known: ClusterMap | None, gone: Sequence[Endpoint]) -> bool:
    """Whether some shard has lost every copy with those servers."""
    if known is None:
        return bool(gone)
    ended = {name for name, e in known.servers.items() if e.is_gone or e.endpoint in map(str, gone)}
    return known.has_lost_a_shard or any(
        ended.issuperset(owners.holders) for owners in known.shards
    )
