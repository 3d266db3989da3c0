"""A server's settings, from `fleetps serve`'s flags or from the environment."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from fleetps.errors import ConfigurationError
from fleetps.transport.endpoint import Endpoint
from fleetps.util import env, machine
from fleetps.util.locations import Location, locate

_DEFAULT_MEMORY_SHARE = 0.8
MAX_THREADS = 256
MAX_REPLICAS = 8


def parse_bytes(text: str, source: str) -> int:
    """Reads a size such as 8G, 1.5GiB or 500MB. The units are powers of 1,024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper(), re.ASCII)
    size = match and int(float(match[1]) * 1024 ** (" KMGT".index(match[2] or " ")))
    if not size or size >= 2**62:
        raise ConfigurationError(f"{source} is {text!r}. Give a positive size, such as 8G or 500M.")
    return size


def _default_memory() -> int:
    if text := env.text("FLEETPS_MAX_MEMORY"):
        return parse_bytes(text, "FLEETPS_MAX_MEMORY")
    return int(_DEFAULT_MEMORY_SHARE * machine.memory_bytes())


def spill_folder(text: str) -> Path | None:
    if text and not isinstance(folder := locate(text), Path):
        raise ConfigurationError(
            f"--spill-dir (FLEETPS_SPILL_DIR) is the URL {folder}. Name a folder on a local SSD."
        )
    return Path(text).expanduser() if text else None


def _default_spill() -> int | None:
    text = env.text("FLEETPS_MAX_SPILL")
    return parse_bytes(text, "FLEETPS_MAX_SPILL") if text else None


def _threads(default: int) -> int:
    return env.number("FLEETPS_THREADS", 1, MAX_THREADS, min(default, MAX_THREADS))


def _default_folder() -> Location | None:
    return locate(text) if (text := env.text("FLEETPS_CHECKPOINT_DIR")) else None


def _default_metrics() -> Endpoint | None:
    text = env.text("FLEETPS_METRICS")
    return Endpoint.parse(text, "FLEETPS_METRICS", any_port=True) if text else None


def default_replicas() -> int | None:
    return env.number("FLEETPS_REPLICAS", 1, MAX_REPLICAS, default=0) or None


def refuse_replicas(replicas: int | None) -> None:
    if replicas not in (None, 1):
        raise ConfigurationError(
            f"--replicas (FLEETPS_REPLICAS) is {replicas}, but a fixed list of servers keeps one "
            "copy of each shard. Start the servers with --cluster, and set FLEETPS_CLUSTER for the "
            "workers."
        )


def default_failover_s() -> float:
    return env.number("FLEETPS_FAILOVER_S", 2, 3600, default=5)


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = field(default_factory=lambda: env.text("FLEETPS_DEVICE") or "cpu")
    max_memory_bytes: int = field(default_factory=_default_memory)
    spill_folder: Path | None = field(
        default_factory=lambda: spill_folder(env.text("FLEETPS_SPILL_DIR"))
    )
    max_spill_bytes: int | None = field(default_factory=_default_spill)
    threads: int = field(default_factory=lambda: _threads(machine.cpu_quota() or 1))
    insecure: bool = field(default_factory=lambda: env.is_on("FLEETPS_INSECURE"))
    folder: Location | None = field(default_factory=_default_folder)  # Checkpoints stay under it.
    any_path: bool = False  # Without a folder, this lets workers name any path instead of none.
    restore: Location | None = None
    save_every_s: float | None = None
    keep: int = 3
    lets_lookups_bypass: bool = True
    # These three count only in a cluster. With None, the cluster's own number holds.
    replicas: int | None = field(default_factory=default_replicas)
    shards: int | None = None
    failover_s: float = field(default_factory=default_failover_s)  # A server may be silent so long.
    metrics: Endpoint | None = field(default_factory=_default_metrics)

    @classmethod
    def of_a_job(cls, index: int, restore: Location | None = None) -> "Options":
        """The options of a server that a job starts for itself, under the job's own user."""
        metrics = _default_metrics()
        if metrics and metrics.port:  # The job's servers share its environment.
            metrics = Endpoint.parse(f"{metrics.host}:{metrics.port + index}", "FLEETPS_METRICS")
        # Any CPU quota is shared with the workers beside it.
        return cls(any_path=True, restore=restore, metrics=metrics, threads=_threads(1))
