"""The memory, processors and descriptors that this process may use."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def memory_bytes() -> int:
    """The machine's memory, or the lowest limit of this process's control groups."""
    limits = [*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def cpu_quota() -> int | None:
    """How many whole processors its control groups allow it, if they set a quota."""
    old = zip(
        _settings("cpu", "cpu.cfs_quota_us"), _settings("cpu", "cpu.cfs_period_us"), strict=False
    )
    pairs = [*(setting.split() for setting in _settings("cpu", "cpu.max")), *old]
    quotas = [int(quota) / int(period) for quota, period in pairs if quota.isdecimal()]
    return max(1, math.floor(min(*quotas, len(os.sched_getaffinity(0))))) if quotas else None


def raise_descriptor_limit() -> None:
    """Each worker takes a descriptor, and more if it shares memory. The usual limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _settings(controller: str, name: str) -> Iterator[str]:
    """Yields that file's text for the process's group and each one above, in either version.

    A container sees its own group at the top, whatever path the kernel gives for it.
    """
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, group = _ROOT / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                for each in (group, *group.parents):
                    with contextlib.suppress(OSError):
                        yield (top / each / name).read_text().strip()
