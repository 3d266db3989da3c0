"""What a launcher tells each process: its rank, the number of ranks, and where they can meet."""

import contextlib
import re
import zlib
from dataclasses import dataclass

import torch.distributed as dist

from fleetps.protocol.limits import MAX_WORKERS
from fleetps.transport.endpoint import Endpoint
from fleetps.util import env

LOOPBACK = "127.0.0.1"
TORCHRUN, PROCESS_GROUP = "torchrun", "the process group"
TORCHRUN_MARK, ALONE = "TORCHELASTIC_RUN_ID", "FLEETPS_ALONE"

# These lie below torchrun's default ports, and those that Linux gives to outgoing connections.
_PORTS = range(15_000, 29_000)


@dataclass(frozen=True)
class Launcher:
    name: str  # Errors say that the ranks come from this.
    rank: int
    size: int
    nodes: int = 1  # Only torchrun's is exact. Other ranks count their nodes when they meet.
    node: str = ""  # Ranks with the same name are on one node. Without one, the machine decides.
    job: str = ""  # It differs between any two jobs that might take the same port.
    first_host: str = ""  # That of rank 0, if the launcher tells it.

    @property
    def is_alone(self) -> bool:
        return self.size == 1 and self.name != TORCHRUN

    def master(self) -> Endpoint | None:
        """Where the store is, unless the launcher and the variables leave that open."""
        port = _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)] if self.job else 0
        host, port = env.text("MASTER_ADDR") or self.first_host, _port(port)
        return Endpoint(host, port) if host and port else None


def find_launcher() -> Launcher:
    if env.is_on(ALONE):
        return Launcher(ALONE, 0, 1)
    if is_torchrun():
        nodes = env.number("GROUP_WORLD_SIZE", 1, MAX_WORKERS, default=1)
        node = env.number("GROUP_RANK", 0, nodes - 1, default=0)
        return Launcher(TORCHRUN, *_place("RANK", "WORLD_SIZE"), nodes, str(node))
    # Some platforms count nodes in WORLD_SIZE, and a script then spawns the real ranks.
    if (group := _process_group()) and not env.text("FLEETPS_ENDPOINTS"):
        return group
    other = group or _open_mpi() or _other_mpi() or _slurm()
    if other and all(  # Otherwise the user has chosen other ranks.
        env.text(name) in ("", str(value))
        for name, value in (("RANK", other.rank), ("WORLD_SIZE", other.size))
    ):
        return other
    rank, size = _place("RANK", "WORLD_SIZE")
    return Launcher("WORLD_SIZE", rank, size, _nodes(size, "LOCAL_WORLD_SIZE"))


def is_torchrun() -> bool:
    return bool(env.text(TORCHRUN_MARK)) and not env.is_on(ALONE)


def has_process_group() -> bool:
    """Whether this process is one of several in torch's default group."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _process_group() -> Launcher | None:
    if not has_process_group():
        return None
    size, node = dist.get_world_size(), env.text("NODE_RANK") or env.text("SLURM_NODEID")
    return Launcher(PROCESS_GROUP, dist.get_rank(), size, _nodes(size, "LOCAL_WORLD_SIZE"), node)


def _open_mpi() -> Launcher | None:
    if not env.text("OMPI_COMM_WORLD_SIZE"):
        return None
    rank, size = _place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    is_local = env.number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, size, default=1) == size
    nodes, job = _nodes(size, "OMPI_COMM_WORLD_LOCAL_SIZE"), env.text("PMIX_NAMESPACE")
    return Launcher("mpirun", rank, size, nodes, job=job, first_host=LOOPBACK * is_local)


def _other_mpi() -> Launcher | None:
    """MPICH and Intel MPI set these variables, and so may `srun`, which tells more."""
    if env.text("PMI_SIZE") in ("", env.text("SLURM_STEP_NUM_TASKS")):
        return None
    return Launcher("mpiexec", *_place("PMI_RANK", "PMI_SIZE"))


def _slurm() -> Launcher | None:
    """A batch script or a shell in an allocation has `SLURM_NTASKS` too, but is no step's task."""
    if not env.text("SLURM_STEP_NUM_TASKS"):
        return None
    rank, size = _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # The shell of `srun --pty` is lone. A step that it starts has its variables, but no terminal.
    if rank == 0 and env.text("SLURM_PTY_PORT") and _has_terminal():
        return None
    nodes = env.number("SLURM_STEP_NUM_NODES", 1, MAX_WORKERS, default=0)
    job = ".".join(map(env.text, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")))
    host = LOOPBACK if nodes == 1 else _first_host(env.text("SLURM_STEP_NODELIST"))
    return Launcher("srun", rank, size, nodes or 1, env.text("SLURM_NODEID"), job, host)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb"):
        return True
    return False


def _first_host(listed: str) -> str:
    """Gives `r1-n03` for Slurm's list `r[1-2]-n[03-08,11],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", listed).partition(",")[0]


def _place(rank: str, size: str) -> tuple[int, int]:
    count = env.number(size, 1, MAX_WORKERS, default=1)
    return env.number(rank, 0, count - 1, default=0 if count == 1 else None), count


def _nodes(size: int, local_size: str) -> int:
    return -(-size // env.number(local_size, 1, MAX_WORKERS, default=size))


def _port(default: int) -> int:
    return env.number("MASTER_PORT", 1, 65535, default)
