"""Who a job's workers are and whom they wait for, on a clock that the test sets."""

import itertools

import numpy as np
import pytest
from nodes import KEY, Worker, declare, job, lose, new_node, tick

from fleetps import FleetError
from fleetps.coordinator.membership import GRACE_S, RELAUNCH_S
from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.placement import Placement
from fleetps.server.lifetime import UntilWorkersStop


def test_one_worker_sets_the_initial_values_while_the_others_wait():
    _, a, b = job("ab")
    assert b.ask(declare()).term == 1
    assert a.send(declare()) == {}
    assert "initial values from worker 1" in a.reason(0.5)
    assert b.send(m.Ready(KEY))["a"].reply.term is None


def test_another_worker_takes_over_if_the_chosen_one_dies():
    node, a, b = job("ab")
    a.send(declare())
    b.send(declare())
    lose(node, "a")
    assert tick(node, 0.5)["b"].reply.term == 2


def test_a_barrier_waits_for_running_and_expected_workers_but_not_for_stopped_ones():
    node, a, b = job("ab", of=3)
    assert a.barrier() == {}
    reason = a.reason(12.0)
    assert "worker 1 (last heard 12 s ago), worker 2 (has not joined)" in reason
    assert b.leave().keys() == {"b"}
    assert Worker(node, "c", 2, 3).barrier().keys() == {"a", "c"}


def test_a_wait_for_a_live_worker_ends_and_says_for_whom():
    node, a, _ = job("ab")
    a.barrier()
    assert a.reason(PEER_TIMEOUT_S - 1)
    failure = tick(node, PEER_TIMEOUT_S)["a"].reply
    assert "waits for worker 1 (last heard 1800 s ago)" in failure.message


def test_a_worker_is_given_up_only_if_it_stays_out_of_reach():
    node, a, b = job("ab")
    (membership,) = node.memberships
    a.barrier()
    membership.unreachable[b"b"] = 10.0
    assert a.reason(10.0 + GRACE_S - 0.1)
    b.probe(11.95)
    assert a.reason(100.0)
    membership.unreachable[b"b"] = 100.0
    assert tick(node, 100.0 + GRACE_S)["a"].lost == [1]


def test_a_worker_that_missed_barriers_does_not_count_for_the_next():
    node, a, b = job("ab")
    total = m.Meet("sum", m.Pull(), "sum", ([], np.ones(1)))
    lose(node, "b")
    a.barrier()
    a.send(total)
    b.probe()
    assert a.send(total) == {}
    assert b.barrier().keys() == {"b"}
    missed = b.ask(total)
    assert (missed.is_late, missed.values) == (True, [])
    ((shape, numbers),) = b.send(total)["a"].reply.values
    assert (shape, numbers.tolist()) == ([], [2])


def test_a_shard_follows_anothers_verdict_once_it_has_heard_as_much():
    first, second, placement = new_node(), new_node(), Placement.one_shard_each(2)
    (a, b, _), (a2, b2, c2) = (
        [Worker(node, name, index, 3, None, placement, shard) for index, name in enumerate("abc")]
        for shard, node in enumerate([first, second])
    )
    lose(first, "c")
    a.barrier()
    ended = a.seq, b.barrier()["a"].verdict
    a2.barrier()
    assert a2.probe(ended=ended)["a"].held == [a.seq]  # Worker 1's request is on its way.
    b2.barrier()
    assert a2.probe(ended=ended)["b"].lost == [2]
    assert c2.barrier()["c"].reply.is_late


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_after_a_torchrun_restart_every_rank_counts_as_running_again(order):
    node = new_node()  # Rank 0 died before it joined, 1 had stopped, 2 is lost, 3 seems to run.
    _, stopped, lost, _ = (r and Worker(node, f"old{r}", r, 4, (0, "first")) for r in range(4))
    stopped.leave()
    lose(node, lost.name)
    for rank in order:
        released = Worker(node, str(rank), rank, 4, (0, "second")).barrier()
        lose(node, "old3")
        assert released.keys() == (set("0123") if rank == order[-1] else set())


def test_a_second_machine_of_one_restart_does_not_undo_a_stop():
    node = new_node()
    for machine in (0, 1):
        Worker(node, f"old{machine}", machine, 2, (machine, "count 0"))
    Worker(node, "a", 0, 2, (0, "count 1")).leave()
    assert Worker(node, "b", 1, 2, (1, "count 0")).barrier().keys() == {"b"}


@pytest.mark.parametrize("first", [0, 1])
def test_a_run_after_a_failed_one_waits_for_all_its_workers(first):
    node, a, b = job("ab")
    a.leave()
    b.leave(has_failed=True)
    assert Worker(node, "A", first, 2).barrier() == {}
    assert Worker(node, "B", 1 - first, 2).barrier().keys() == {"A", "B"}


def test_a_worker_that_rejoins_a_running_job_does_not_wait_for_those_that_finished():
    node, a, _, c = job("abc")
    a.leave()
    lose(node, "b")
    Worker(node, "B", 1, 3).barrier()
    assert c.barrier().keys() == {"B", "c"}


def test_a_killed_worker_that_returns_after_the_rest_has_ended_goes_on_alone():
    node, a, _ = job("ab")
    run = a.joined["a"].reply.run
    a.leave()
    lose(node, "b")
    assert Worker(node, "B", 1, 2).barrier() == {}
    assert isinstance(tick(node, RELAUNCH_S)["B"].reply, m.Met)
    assert node.memberships[0].run == run


def test_two_processes_with_one_index_or_two_worker_counts_are_refused():
    node, a, _ = job("ab")
    assert "counts 3 workers" in Worker(node, "c", 2, 3).joined["c"].reply.message
    Worker(node, "twin", 0, 2)
    assert "another process has joined as worker 0" in a.barrier()["a"].reply.message


def test_run_server_gives_up_on_a_killed_worker_and_names_it():
    node, a, _ = job("ab")
    done = UntilWorkersStop(rejoin_timeout_s=10)
    a.leave()
    assert not done(node, 100)
    lose(node, "b")
    assert not done(node, 109)
    with pytest.raises(FleetError, match="waited 10 s for worker 1"):
        done(node, 111)
