"""The server's request logic, on a clock that the test sets."""

import itertools

import numpy as np
import pytest
from shards import Worker, job

from fleetps import FleetError
from fleetps.server.lifetime import UntilWorkersStop
from fleetps.server.shard import Shard
from fleetps.wire.protocol import PEER_TIMEOUT_S

DECLARE = {
    "key": "optimizer 0",
    "entries": [],
    "policy": "async",
    "dense": {"w": [1]},
    "sparse": {},
}
PUSH = {
    "settings": [("add", {})],
    "dense_pushes": [("w", 0, b"\1", np.ones(1, np.float32))],
    "dense_pulls": ["w"],
}


def test_one_worker_sets_the_initial_values_while_the_others_wait():
    shard, a, b = job("ab")
    assert b.send("declare", **DECLARE)["b"]["initialize"]
    assert a.send("declare", **DECLARE) == {}
    assert "initial values from worker 1" in dict(shard.tick(0.5))[b"a"]["waiting"]
    assert b.send("ready", key="optimizer 0")["a"]["initialize"] is False


def test_another_worker_takes_over_if_the_chosen_one_dies():
    shard, a, b = job("ab")
    a.send("declare", **DECLARE)
    b.send("declare", **DECLARE)
    shard.roster.lose(b"a")
    assert dict(shard.tick(0.5))[b"b"]["initialize"]


def test_a_barrier_waits_for_running_and_expected_workers_but_not_for_stopped_ones():
    shard, a, b = job("ab", of=3)
    assert a.barrier() == {}
    reason = dict(shard.tick(12.0))[b"a"]["waiting"]
    assert "worker 1 (last heard 12 s ago), worker 2 (has not joined)" in reason
    assert b.leave().keys() == {"b"}
    assert Worker(shard, "c", 2, 3).barrier().keys() == {"a", "c"}


def test_a_wait_for_a_live_worker_ends_and_says_for_whom():
    shard, a, _ = job("ab")
    a.barrier()
    assert "waiting" in dict(shard.tick(PEER_TIMEOUT_S - 1))[b"a"]
    replies = [reply for _, reply in shard.tick(PEER_TIMEOUT_S) if "error" in reply]
    assert "waits for worker 1 (last heard 1800 s ago)" in replies[0]["message"]


def test_a_repeated_request_is_not_applied_and_a_missing_one_is_noticed():
    _, a = job("a")
    a.send("declare", **DECLARE)
    a.send("exchange", **PUSH)
    a.seq -= 1
    assert "came twice" in a.send("exchange", **PUSH)["a"]["message"]
    assert a.send("exchange", **PUSH)["a"]["dense"]["w"][1].tolist() == [2]
    a.seq += 1
    assert "never arrived" in a.send("exchange", **PUSH)["a"]["message"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_after_a_torchrun_restart_every_rank_counts_as_running_again(order):
    shard = Shard()  # Rank 0 died before it joined, 1 had stopped, 2 is lost, 3 seems to run.
    _, stopped, lost, _ = (r and Worker(shard, f"old{r}", r, 4, (0, "first")) for r in range(4))
    stopped.leave()
    shard.roster.lose(lost.name)
    for rank in order:
        released = Worker(shard, str(rank), rank, 4, (0, "second")).barrier()
        shard.roster.lose(b"old3")
        assert released.keys() == (set("0123") if rank == order[-1] else set())


def test_a_second_node_of_one_restart_does_not_undo_a_stop():
    shard = Shard()
    for node in (0, 1):
        Worker(shard, f"old{node}", node, 2, (node, "count 0"))
    Worker(shard, "a", 0, 2, (0, "count 1")).leave()
    assert Worker(shard, "b", 1, 2, (1, "count 0")).barrier().keys() == {"b"}


@pytest.mark.parametrize("first", [0, 1])
def test_a_run_after_a_failed_one_waits_for_all_its_workers(first):
    shard, a, b = job("ab")
    a.leave()
    b.leave(failed=True)
    assert Worker(shard, "A", first, 2).barrier() == {}
    assert Worker(shard, "B", 1 - first, 2).barrier().keys() == {"A", "B"}


def test_a_worker_that_rejoins_a_running_job_does_not_wait_for_those_that_finished():
    shard, a, _, c = job("abc")
    a.leave()
    shard.roster.lose(b"b")
    Worker(shard, "B", 1, 3).barrier()
    assert c.barrier().keys() == {"B", "c"}


def test_two_processes_with_one_index_or_two_worker_counts_are_refused():
    shard, a, _ = job("ab")
    assert "counts 3 workers" in Worker(shard, "c", 2, 3).joined["c"]["message"]
    Worker(shard, "twin", 0, 2)
    assert "another process has joined as worker 0" in a.barrier()["a"]["message"]


def test_probes_of_a_silent_worker_stay_few():
    shard, _ = job("a")
    probes = sum(len(shard.tick(float(now))) for now in range(0, 30 * 86_400, 60))
    assert 0 < probes < 300


def test_run_server_gives_up_on_a_killed_worker_and_names_it():
    shard, a, _ = job("ab")
    done = UntilWorkersStop(rejoin_timeout_s=10)
    a.leave()
    assert not done(shard.roster, 100)
    shard.roster.lose(b"b")
    assert not done(shard.roster, 109)
    with pytest.raises(FleetError, match="waited 10 s for worker 1"):
        done(shard.roster, 111)
