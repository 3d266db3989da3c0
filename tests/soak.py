"""`make soak`: a server is killed, frozen, added or drained every few seconds, for half an hour."""

import os
import random
import signal
import time
from collections import Counter

import pytest
import support
from clusters import Cluster, Etcd, Summing

MINUTES = float(os.environ.get("SOAK_MINUTES", 30))
_LONGEST_TURN_S = 20  # Time in which the whole machine stood still does not count.


@pytest.mark.timeout(0)
def test_the_sums_are_exact(processes, monkeypatch):
    monkeypatch.setattr(support, "DEADLINE_S", 600)
    rng, done, etcd = random.Random(0), Counter(), Etcd(processes, 3)
    flags = "--replicas=2", "--shards=6", "--checkpoint-dir=."
    cluster = Cluster(processes, 3, *flags, etcd=etcd, FLEETPS_SECRET="s", PAUSE_S="0.04")
    job = Summing(processes, cluster.workers(3, Summing.SCRIPT, "async", 5))

    def kill(endpoint):
        cluster.kill(endpoint)
        if rng.random() < 0.3:
            cluster.add(endpoint=endpoint)

    def freeze(endpoint):
        cluster.servers[endpoint].send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(1, 4))
        cluster.servers[endpoint].send_signal(signal.SIGCONT)

    def add(_):
        cluster.add()

    def drain(endpoint):
        if rng.random() < 0.5:
            cluster.command("drain", endpoint).finish()
        else:
            cluster.servers[endpoint].send_signal(signal.SIGTERM)
        assert "has handed all its shards on" in cluster.servers.pop(endpoint).finish()

    def kill_in_a_move(endpoint):
        cluster.add()
        time.sleep(rng.uniform(0, 0.3))
        cluster.kill(endpoint)

    def kill_with_a_member_of_etcd(endpoint):
        etcd.members[member := rng.randrange(3)].send_signal(signal.SIGKILL)
        cluster.kill(endpoint)
        etcd.members[member].wait()
        job.train()
        etcd.members[member] = etcd.start(member)

    elapsed_s = 0
    while elapsed_s < 60 * MINUTES:
        began, servers = time.monotonic(), len(cluster.servers)
        cluster.settle()
        faults = [freeze, kill_in_a_move] + [add] * 3 * (servers < 5)
        faults += [kill, kill, drain, drain, kill_with_a_member_of_etcd] * (servers > 2)
        (fault := rng.choice(faults))(rng.choice(sorted(cluster.servers)))
        job.train()
        done[fault.__name__] += 1
        elapsed_s += min(time.monotonic() - began, _LONGEST_TURN_S)
    steps = sum(result["steps"] for result in job.finish())
    print(f"\n{steps:,} steps summed exactly, through {done.total():,} faults: {dict(done)}")
