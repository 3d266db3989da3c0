"""This process's role and index in its job, from a role maker or from the environment."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from fleetps.errors import ConfigurationError
from fleetps.launch.launchers import find_launcher
from fleetps.protocol.limits import MAX_SERVERS, MAX_WORKERS
from fleetps.transport.endpoint import Endpoint, parse_endpoints
from fleetps.transport.etcd import ClusterUrl
from fleetps.util import env

_PADDLE_DEFAULT_PORT = 6174


class Role(enum.IntEnum):
    __module__ = "fleetps.cluster.roles"  # Users' pickles name it by this path.

    WORKER = 1
    SERVER = 2


@dataclass(frozen=True)
class Rank:
    role: Role
    index: int  # Among the processes of its role.
    worker_num: int
    # Where they are, or how many the job starts for itself. None starts one on each node.
    servers: tuple[Endpoint, ...] | int | None
    cluster: ClusterUrl | None = None  # If it is given, the servers are found there instead.

    @property
    def is_worker(self) -> bool:
        return self.role is Role.WORKER

    @property
    def worker_index(self) -> int:
        """It is 0 on a server, so that the lines before the script branches still run."""
        return self.index if self.is_worker else 0

    @property
    def server_num(self) -> int:
        if self.servers is None:
            return min(find_launcher().nodes, MAX_SERVERS)
        return self.servers if isinstance(self.servers, int) else len(self.servers)


class UserDefinedRoleMaker:
    """A place in the job, spelled out.

    fleet.init(fleet.UserDefinedRoleMaker(
        current_id=0, role=fleet.Role.WORKER, worker_num=2, server_endpoints=["10.0.0.5:6174"]
    ))

    Workers open no port, so `worker_endpoints` only counts them where `worker_num` is left out.
    Collectives go through the servers, so Gloo's `init_gloo` and `path` change nothing.
    """

    __module__ = "fleetps.cluster.roles"  # Users' pickles name it by this path.

    def __init__(
        self,
        is_collective: bool = False,
        init_gloo: bool = False,
        *,
        current_id: int = 0,
        role: Role = Role.WORKER,
        worker_num: int | None = None,
        server_endpoints: str | Iterable[str],
        worker_endpoints: str | Iterable[str] = (),
        path: str | None = None,
    ) -> None:
        refuse_collective(is_collective)
        if role not in (Role.WORKER, Role.SERVER):
            raise ConfigurationError(f"role is {role!r}. Use fleet.Role.WORKER or SERVER.")
        servers = parse_endpoints(server_endpoints, "server_endpoints")
        if worker_num is None:
            if not worker_endpoints:
                raise ConfigurationError(
                    "the role maker cannot tell how many workers there are. Pass worker_num or "
                    "worker_endpoints."
                )
            listed = worker_endpoints
            worker_num = len(listed.split(",") if isinstance(listed, str) else list(listed))
        env.in_range(worker_num, "worker_num", 1, MAX_WORKERS)
        peers = worker_num if role == Role.WORKER else len(servers)
        env.in_range(current_id, "current_id", 0, peers - 1)
        self._place = Rank(Role(role), current_id, worker_num, servers)  # Pickles hold this name.


class PaddleCloudRoleMaker:
    """The place that the environment gives, as `fleet.init()` finds it with no role maker.

    fleet.init(fleet.PaddleCloudRoleMaker())

    Collectives go through the servers, so Gloo's `init_gloo` and `path` change nothing.
    """

    __module__ = "fleetps.cluster.roles"  # Users' pickles name it by this path.

    def __init__(
        self, is_collective: bool = False, *, init_gloo: bool = False, path: str | None = None
    ) -> None:
        refuse_collective(is_collective)


RoleMaker = UserDefinedRoleMaker | PaddleCloudRoleMaker

chosen: Rank | None = None  # What `fleet.init()` has settled on in this process.


def current_rank() -> Rank:
    """Contacts nothing, so a dataset may ask in any process."""
    return chosen or find_rank(None, None)


def refuse_collective(is_collective: bool) -> None:
    if is_collective:
        raise ConfigurationError(
            "is_collective=True asks for all-reduce training, and fleetps is a parameter server. "
            "Use torch.nn.parallel.DistributedDataParallel (DDP) for that."
        )


def find_rank(role_maker: RoleMaker | None, servers: int | str | Iterable[str] | None) -> Rank:
    """Arguments come first, then Paddle's variables, then fleetps's and the launcher's."""
    if role_maker is not None and not isinstance(role_maker, RoleMaker):
        raise ConfigurationError(
            f"role_maker is a {type(role_maker).__name__}. Pass a fleet.PaddleCloudRoleMaker, a "
            "fleet.UserDefinedRoleMaker or None."
        )
    if isinstance(role_maker, UserDefinedRoleMaker):
        rank, source = role_maker._place, "the role maker"
    elif any(map(env.text, ("TRAINING_ROLE", "PADDLE_PSERVERS_IP_PORT_LIST"))):
        rank, source = _from_paddle_variables(), "Paddle's variables"
    else:
        return _from_launcher(servers)
    if servers is not None:
        raise ConfigurationError(f"the servers are given by {source}. Leave out servers=.")
    return rank


def _from_launcher(servers: int | str | Iterable[str] | None) -> Rank:
    launcher = find_launcher()
    found: tuple[Endpoint, ...] | int | None
    if servers is None and (url := env.text("FLEETPS_CLUSTER")):
        if env.text("FLEETPS_ENDPOINTS"):
            raise ConfigurationError(
                "FLEETPS_CLUSTER and FLEETPS_ENDPOINTS are both set. Unset one."
            )
        cluster = ClusterUrl.parse(url, "FLEETPS_CLUSTER")
        return Rank(Role.WORKER, launcher.rank, launcher.size, None, cluster)
    if isinstance(servers, Iterable):
        found = parse_endpoints(servers, "servers")
    elif servers is not None:
        found = env.in_range(servers, "servers", 1, MAX_SERVERS)
    elif listed := env.text("FLEETPS_ENDPOINTS"):
        found = parse_endpoints(listed, "FLEETPS_ENDPOINTS")
    else:
        found = env.number("FLEETPS_SERVERS", 1, MAX_SERVERS, default=0) or None
    return Rank(Role.WORKER, launcher.rank, launcher.size, found)


def _from_paddle_variables() -> Rank:
    role = env.required("TRAINING_ROLE")
    if role.upper() not in ("TRAINER", "PSERVER"):
        raise ConfigurationError(f"TRAINING_ROLE is {role!r}. Set it to TRAINER or PSERVER.")
    source = "PADDLE_PSERVERS_IP_PORT_LIST"
    if not env.text(source) and (hosts := env.text("PADDLE_PSERVERS")):
        source, port = "PADDLE_PSERVERS", _paddle_port()
        servers = parse_endpoints((f"{h.strip()}:{port}" for h in hosts.split(",")), source)
    else:
        servers = parse_endpoints(env.required(source), source)
    worker_num = env.number("PADDLE_TRAINERS_NUM", 1, MAX_WORKERS)
    if role.upper() == "TRAINER":
        index = env.number("PADDLE_TRAINER_ID", 0, worker_num - 1)
        return Rank(Role.WORKER, index, worker_num, servers)
    own = Endpoint(env.required("POD_IP"), _paddle_port())
    if own not in servers:
        raise ConfigurationError(
            f"POD_IP:PADDLE_PORT is {own}, which {source} does not list "
            f"({', '.join(map(str, servers))}). Write it the same way in both."
        )
    return Rank(Role.SERVER, servers.index(own), worker_num, servers)


def _paddle_port() -> int:
    return env.number("PADDLE_PORT", 1, 65535, _PADDLE_DEFAULT_PORT)
