"""What copies cost, and how long a step takes while servers die, freeze, join and drain."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from arena import Team, contest, player
from contests import STEPS, TCP
from targets import Result, print_turns, times

import fleetps
from fleetps import fleet
from fleetps.transport.etcd import ClusterUrl, EtcdRegister
from fleetps.transport.secret import Secret

ROWS, DIM, IDS_A_STEP = 10_000_000, 16, 8192
_DEADLINE_S = 300


def start_etcd(team: Team) -> str:
    """Returns the URL of a cluster in it."""
    if not shutil.which("etcd"):
        raise SystemExit(
            "this benchmark needs etcd. Install Debian's etcd-server, or conda-forge's."
        )
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        client, peer = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    flags = f"--listen-client-urls=http://{client}", f"--advertise-client-urls=http://{client}"
    team.start(["etcd", *flags, f"--listen-peer-urls=http://{peer}"], {})
    return f"etcd://{client}/benchmark"


def _team(name: str, replicas: int, shards: int, **variables: str) -> Team:
    team = Team(name, 0.58)
    url = start_etcd(team)
    for _ in range(2):
        team.serve(f"--cluster={url}", f"--replicas={replicas}", f"--shards={shards}")
    for rank in range(2):
        team.seat(player("plain"), rank, 2, FLEETPS_CLUSTER=url, **variables)
    return team


def copies(rounds: int) -> Iterator[Result]:
    kinds = {"": (2, {}), ", TCP alone": (2, TCP), ", 4 shards": (4, {})}
    everyone = [
        _team(f"{name}{kind}", replicas, shards, **variables)
        for kind, (shards, variables) in kinds.items()
        for replicas, name in enumerate(("one copy", "two copies"), 1)
    ]
    print_turns("2 servers and 2 workers", turns := contest(everyone, rounds, STEPS // 2))
    for kind in kinds:
        one, two = f"one copy{kind}", f"two copies{kind}"
        yield Result(
            f"{two}: server CPU over one", times(turns, two, one, "server_ms"), at_most=2.1
        )
        yield Result(f"{two}: speed over one", times(turns, one, two), 0.75)


class _Cluster:
    def __init__(self, team: Team) -> None:
        self._team, self.url = team, start_etcd(team)
        self._register = EtcdRegister(ClusterUrl.parse(self.url, "the benchmark"), Secret())
        self._servers: dict[str, subprocess.Popen[str]] = {}

    def add(self) -> None:
        endpoint = self._team.serve(f"--cluster={self.url}", "--replicas=2")
        self._servers[endpoint] = self._team.server

    def drain(self) -> None:
        command = [sys.executable, "-m", "fleetps", "drain", self._first()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=_DEADLINE_S)
        self._servers.pop(command[-1]).wait(_DEADLINE_S)

    def signal(self, number: int) -> None:
        self._servers.pop(self._first()).send_signal(number)

    def settle(self) -> None:
        """Waits until every shard has its copies on the running servers, evenly spread."""
        deadline = time.monotonic() + _DEADLINE_S
        while time.monotonic() < deadline:
            known = self._register.read()
            names = {n for n, entry in known.servers.items() if entry.endpoint in self._servers}
            held = [sum(name in owners.holders for owners in known.shards) for name in names]
            is_whole = sum(held) == min(2, len(self._servers)) * len(known.shards)
            is_still = all(
                owners.since.keys() == names & {*owners.holders} for owners in known.shards
            )
            if (
                len(names) == len(self._servers)
                and is_whole
                and is_still
                and max(held) - min(held) < 2
            ):
                return
            time.sleep(0.2)
        self._team.fail()

    def _first(self) -> str:
        known = self._register.read()
        return known.servers[known.shards[0].primary].endpoint


def pauses() -> Iterator[Result]:
    """Each figure covers the fault, and all the copying until every shard has its backup again."""
    with contextlib.closing(Team("the cluster", 0)) as team, ThreadPoolExecutor(1) as thread:
        cluster = _Cluster(team)
        for _ in range(2):
            cluster.add()
        with mock.patch.dict(os.environ, FLEETPS_CLUSTER=cluster.url):
            fleet.init()
        table = fleetps.SparseEmbedding("rows", DIM)
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(table.parameters()))
        for ids in torch.arange(ROWS).split(100_000):
            optimizer.minimize(table(ids).sum())

        def longest_step_s(what: str, fault: Callable[[], object]) -> list[float]:
            ending, ends = thread.submit(lambda: (fault(), cluster.settle())), [time.monotonic()]
            while not ending.done():
                optimizer.minimize(table(torch.randint(ROWS, (IDS_A_STEP,))).square().sum())
                ends.append(time.monotonic())
            ending.result()
            steps_s = torch.tensor(ends, dtype=torch.float64).diff()
            print(f"  {what:<24}{steps_s.sum():6.1f} s, {1000 * steps_s.mean():.1f} ms a step")
            return [steps_s.max().item()]

        print(f"\nTwo copies of {ROWS:,} rows under Adam")
        for what, fault, limit_s in [
            ("nothing happens", lambda: time.sleep(3), None),
            ("a third server joins", cluster.add, 0.5),
            ("a server drains", cluster.drain, 0.5),
            ("another joins", cluster.add, 0.5),
            ("a server is killed", lambda: cluster.signal(signal.SIGKILL), 1),
            ("a server freezes", lambda: cluster.signal(signal.SIGSTOP), 10),
        ]:
            yield Result(
                f"the longest step, s, as {what}", longest_step_s(what, fault), at_most=limit_s
            )
        if table.num_rows() != ROWS:
            raise SystemExit(f"the table has {table.num_rows():,} rows")
        fleet.stop_worker()
