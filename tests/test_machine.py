"""A server's default memory, threads and descriptors."""

import os
import resource

import psutil
import pytest

from fleetps.server.options import Options
from fleetps.util import machine

GROUP = "sys/fs/cgroup"
PHYSICAL = psutil.virtual_memory().total


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(groups, files):
        for name, text in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {f"{GROUP}/memory.max": 1 << 30}, 1 << 30),
        ("0::/", {f"{GROUP}/memory.max": "max"}, PHYSICAL),
        (
            "0::/job/step",
            {f"{GROUP}/job/step/memory.max": "max", f"{GROUP}/job/memory.max": 1 << 29},
            1 << 29,
        ),
        ("4:memory:/docker/a", {f"{GROUP}/memory/memory.limit_in_bytes": 1 << 28}, 1 << 28),
        ("4:memory:/", {f"{GROUP}/memory/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL),
    ],
)
def test_the_memory_limit_follows_the_control_group(lay_out, groups, files, limit):
    lay_out(groups, files)
    assert Options().max_memory_bytes == int(0.8 * limit)


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/", {f"{GROUP}/cpu.max": "450000 100000"}, 4),
        ("0::/", {f"{GROUP}/cpu.max": "50000 100000"}, 1),
        ("0::/", {f"{GROUP}/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/pod",
            {
                f"{GROUP}/cpu,cpuacct/pod/cpu.cfs_quota_us": 300_000,
                f"{GROUP}/cpu,cpuacct/pod/cpu.cfs_period_us": 100_000,
                f"{GROUP}/cpu,cpuacct/cpu.cfs_quota_us": -1,
                f"{GROUP}/cpu,cpuacct/cpu.cfs_period_us": 100_000,
            },
            3,
        ),
    ],
)
def test_a_standalone_servers_threads_follow_the_quota(lay_out, groups, files, threads):
    lay_out(groups, files)
    assert (Options().threads, Options.of_a_job(0).threads) == (threads, 1)


def test_a_server_raises_its_soft_limit_of_descriptors(processes):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    processes.prefix = "prlimit", f"--nofile=64:{hard}"
    processes.serve()
    assert psutil.Process(processes.started[0].pid).rlimit(psutil.RLIMIT_NOFILE) == (hard, hard)
