"""A real etcd, and standalone servers that find each other there."""

import json
import shutil
import signal
import urllib.request
from unittest import mock

import numpy as np
import pytest
from support import JOBS, free_port, wait_until

from fleetps.transport.etcd import ClusterUrl, EtcdRegister
from fleetps.transport.register import RegisterError
from fleetps.transport.secret import Secret

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")


class Etcd:
    def __init__(self, processes, members=1, *flags, scheme="http"):
        self._processes, self._flags, self._scheme = processes, flags, scheme
        self._ports = [(free_port(), free_port()) for _ in range(members)]
        self.addresses = [f"127.0.0.1:{client}" for client, _ in self._ports]
        self.url = f"etcd://{','.join(self.addresses)}/test"
        self.members = [self.start(member) for member in range(members)]

    def start(self, member):
        peers = [f"http://127.0.0.1:{peer}" for _, peer in self._ports]
        clients = f"{self._scheme}://{self.addresses[member]}"
        return self._processes.run(
            shutil.which("etcd"),
            f"--name=m{member}",
            f"--data-dir=etcd{member}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers[member]}",
            f"--initial-advertise-peer-urls={peers[member]}",
            f"--initial-cluster={','.join(f'm{n}={peer}' for n, peer in enumerate(peers))}",
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *self._flags,
        )

    def call(self, path, **fields):
        request = urllib.request.Request(
            f"http://{self.addresses[0]}/v3/{path}", json.dumps(fields).encode()
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)


class Cluster:
    """Keyword arguments are variables for every server and worker."""

    def __init__(self, processes, count, *flags, etcd=None, **variables):
        self.processes, self.etcd = processes, etcd or Etcd(processes)
        self._flags = flags
        self.variables = {"FLEETPS_CLUSTER": self.etcd.url, "FLEETPS_FAILOVER_S": "2"} | variables
        secret = Secret(variables.get("FLEETPS_SECRET", ""))
        with mock.patch.dict("os.environ", self.variables):
            self.register = EtcdRegister(ClusterUrl.parse(self.etcd.url, "the test"), secret)
        self.servers = {}  # By endpoint.
        for server in [self.start() for _ in range(count)]:
            self.servers[server.endpoint] = server

    def start(self, *flags, endpoint=None, **variables):
        bind = "--bind", endpoint or f"127.0.0.1:{free_port()}"
        command = "-m", "fleetps", "serve", *bind, *self._flags, *flags
        return self.processes.python(*command, **self.variables | variables)

    def add(self, *flags, endpoint=None):
        server = self.start(*flags, endpoint=endpoint)
        self.servers[server.endpoint] = server
        return server.endpoint

    def kill(self, endpoint):
        self.servers[endpoint].send_signal(signal.SIGKILL)
        self.servers.pop(endpoint).wait()

    def command(self, *arguments):
        return self.processes.python("-m", "fleetps", *arguments, **self.variables)

    def connect(self, monkeypatch):
        """Makes this process a worker of the cluster."""
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)

    def workers(self, count, script, *arguments):
        common = self.variables | {"WORLD_SIZE": count}
        return [self.processes.python(script, *arguments, RANK=r, **common) for r in range(count)]

    def owners(self):
        """Each shard's endpoints, the primary's first."""
        known = self.register.read()
        return [[known.servers[name].endpoint for name in each.holders] for each in known.shards]

    def is_settled(self):
        """Whether every shard has all its copies, on the running servers, and none is moving."""
        try:
            known = self.register.read()
        except RegisterError:
            return False
        copies = min(known.replicas, len(self.servers)) if known else 0
        if not (known and known.shards and sorted(known.endpoints) == sorted(self.servers)):
            return False
        held = [
            sum(name in each.since for each in known.shards)
            for name, entry in known.servers.items()
            if not entry.is_gone
        ]
        are_whole = all(
            len(each.holders) == len(each.since) == copies
            and not any(known.servers[name].is_gone for name in each.holders)
            for each in known.shards
        )
        return are_whole and max(held) - min(held) <= 1

    def settle(self):
        wait_until(self.is_settled, "every shard has its copies")


class Summing:
    """Runs jobs/summing.py, whose sums show every push."""

    SCRIPT = JOBS / "summing.py"

    def __init__(self, processes, workers, count=None):
        self._processes, self._workers, self._count = processes, workers, count or len(workers)
        self.train()

    def rounds(self):
        for worker in self._workers:
            assert worker.poll() is None, worker.output
        log = self._processes.folder / "rounds"
        return log.stat().st_size if log.exists() else 0

    def train(self):
        """Waits for a whole round of steps, a collective and perhaps a save."""
        goal = self.rounds() + 2
        wait_until(lambda: self.rounds() >= goal, "the workers go on")

    def finish(self):
        """Checks the sums, and returns the workers' results."""
        (self._processes.folder / "stop").touch()
        self.output = "".join(worker.finish() for worker in self._workers)
        results = self._processes.results(self._count)
        for result in results:
            for found, expected in zip(result["found"], result["expected"], strict=True):
                np.testing.assert_array_equal(found, expected)
        return results
