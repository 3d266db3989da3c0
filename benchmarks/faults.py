"""The MMoE example on standalone servers: calm, and with a worker and a server killed midway.

With --replicas the servers keep two copies, only a server is killed, and nobody restarts it.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arena import Team
from failover import start_etcd

from fleetps.cli import status
from fleetps.transport.endpoint import Endpoint

TRAIN = Path(__file__).parent.parent / "examples" / "mmoe" / "train.py"
SERVERS, WORKERS, DEADLINE_S = 2, 4, 1200
Process = subprocess.Popen[str]


class Job(contextlib.ExitStack):
    def __init__(self, arguments: list[str], has_replicas: bool = False) -> None:
        super().__init__()
        self._arguments, self._folder = arguments, self.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(self._folder, "workers.log")
        self._cluster: dict[str, str] = {}
        if has_replicas:
            url = start_etcd(self.enter_context(contextlib.closing(Team("etcd", 0))))
            self._cluster = {"FLEETPS_CLUSTER": url, "FLEETPS_REPLICAS": "2"}
        self.endpoints = ["127.0.0.1:0"] * SERVERS
        self.servers = [self.serve(index) for index in range(SERVERS)]
        self.workers = [self.work(rank) for rank in range(WORKERS)]

    def serve(self, index: int) -> Process:
        flags = (
            "--bind",
            self.endpoints[index],
            "--checkpoint-dir",
            self._folder,
            "--save-every",
            "2",
        )
        server = self._start("-m", "fleetps", "serve", *flags, **self._cluster)
        self.endpoints[index] = server.stdout.readline().split()[-1]
        return server

    def work(self, rank: int) -> Process:
        place = {"RANK": str(rank), "WORLD_SIZE": str(WORKERS), "OMP_NUM_THREADS": "1"}
        servers = self._cluster or {"FLEETPS_ENDPOINTS": ",".join(self.endpoints)}
        return self._start(str(TRAIN), *self._arguments, **servers, **place)

    def updates(self) -> int:
        return status.ask([Endpoint.parse(self.endpoints[0], "the server")], 30)[0]["updates"]

    def train_until(self, updates: float) -> None:
        while self.updates() < updates and self.workers[0].poll() is None:
            time.sleep(0.05)

    def count_updates_by_shard(self) -> list[int]:
        (server,) = status.ask([Endpoint.parse(self.endpoints[0], "the server")], 30)
        return [shard["updates"] for shard in server["shards"] if shard["role"] == "primary"]

    def finish(self) -> tuple[float, list[int]]:
        """The test AUC, and the lost updates that workers logged."""
        outputs = [worker.communicate(timeout=DEADLINE_S)[0] for worker in self.workers]
        if any(worker.returncode for worker in self.workers):
            raise SystemExit(self._log.read_text()[-4000:])
        lost = re.findall(r"has lost (\d+) updates", self._log.read_text())
        return float(re.search(r"test auc (\S+)", outputs[0])[1]), list(map(int, lost))

    def _start(self, *arguments: str, **variables: str) -> Process:
        with self._log.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def compare(arguments: list[str]) -> str:
    with Job(arguments) as job:
        calm, updates = job.finish()[0], job.updates()
    with Job(arguments) as job:
        job.train_until(updates / 2)
        for victim in (job.workers[2], job.servers[1]):
            victim.kill()
            victim.wait()
        job.servers[1], job.workers[2] = job.serve(1), job.work(2)
        shaken, lost = job.finish()
    if not lost:
        raise SystemExit("no worker saw the server come back, so the figure means nothing")
    return f"calm {calm:.4f}, with faults {shaken:.4f}; {max(lost)} of {updates} updates were lost"


def compare_with_replicas(arguments: list[str]) -> str:
    with Job(arguments, has_replicas=True) as job:
        calm, updates = job.finish()[0], job.updates()
    with Job(arguments, has_replicas=True) as job:
        job.train_until(updates / 2)
        job.servers[1].kill()
        shaken, found = job.finish()[0], job.count_updates_by_shard()
    return (
        f"calm {calm:.4f}, with a kill {shaken:.4f}; of {updates} updates the shards have {found}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of KuaiRand's files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--replicas", action="store_true")
    args = parser.parse_args()
    for seed in range(args.seeds):
        run = compare_with_replicas if args.replicas else compare
        print(f"seed {seed}: {run(['--data', args.data, '--seed', str(seed)])}", flush=True)
