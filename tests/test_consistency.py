"""The consistency modes on a shard, on a clock that the test sets."""

import random
import re
from collections import deque

import numpy as np
import pytest
from msgspec.structs import replace
from nodes import KEY, Worker, create, declare, job, lose, new_node, started, step, tick, weights

from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.storage.changes import ChangeTracker


def test_a_round_applies_the_mean_once_with_the_furthest_workers_settings():
    _, a, b = started("sync", "ab")
    assert b.send(step((2, None), clock=5, lr=3, ids=[7, 8])) == {}
    pull = m.Pull([KEY], [m.RowPull(["t"], [3], np.array([7, 8, 9]), True)])
    responses = a.send(replace(step((4, 1), clock=2, lr=100, ids=[8]), pull=pull))
    assert weights(responses["a"]) == weights(responses["b"]) == [9, 1.5]
    assert responses["a"].reply.rows[0].tolist() == [1.5, 3, 0]


@pytest.mark.parametrize(
    ("consistency", "words"),
    [
        ("sync", "step 1 of optimizer 0 waits for worker 1 (last heard 1800 s ago)."),
        ("bounded", "optimizer 0 waits for step 1 of worker 1 (last heard 1800 s ago)."),
    ],
)
def test_a_step_that_passes_its_deadline_says_whom_it_waited_for(consistency, words):
    node, a, _, c = started(consistency, "abc")
    assert a.send(step(needs_floor=1)) == c.barrier() == {}
    assert "worker 1" in a.reason(1.0)
    assert words in tick(node, PEER_TIMEOUT_S)["a"].reply.message


@pytest.mark.parametrize("consistency", ["sync", "bounded"])
@pytest.mark.parametrize("absence", ["stops", "meets", "dies"])
def test_a_worker_that_cannot_step_is_not_waited_for(consistency, absence):
    node, a, b = started(consistency, "ab")
    assert a.send(step(needs_floor=1)) == {}
    if absence == "dies":
        lose(node, "b")
        response = tick(node, 0.1)["a"]
    else:
        response = (b.leave() if absence == "stops" else b.barrier())["a"]
    assert weights(response) == [1, 1]
    assert response.lost == ([1] if absence == "dies" else [])


def test_two_optimizers_rounds_take_turns_until_the_workers_line_up():
    _, a, b = started("sync", "ab")
    a.send(create("sync", "optimizer 1"))
    first, second = step(), step(key="optimizer 1")
    a.send(first)
    assert b.send(first).keys() == {"a", "b"}
    a.send(second)
    assert b.send(first).keys() == {"a"}  # It left the second optimizer out.
    assert a.send(first).keys() == {"a", "b"}


def test_a_held_reply_has_the_slow_workers_update_and_the_staleness_of_its_own():
    _, a, b = started("bounded", "ab")
    assert a.ask(step(clock=1)).staleness == 0
    assert a.send(step(clock=2, needs_floor=1, seen=1)) == {}
    responses = b.send(step((10, 10)))
    assert weights(responses["a"]) == [12, 12]
    assert (responses["a"].reply.staleness, responses["b"].reply.staleness) == (0, 2)


def test_a_worker_that_rejoins_under_a_bound_starts_level_with_the_slowest():
    node, a, _ = started("bounded", "ab")
    lose(node, "b")
    a.send(step(clock=40, needs_floor=40))
    assert Worker(node, "B", 1, 2).ask(create("bounded")).progress == {KEY: m.Progress(1, 40)}


def step_with_infinite_rows():
    request = step(ids=[0])
    request.push.rows[0].values[:] = np.inf
    return request


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (step((1, 1, 1)), "do not match"),
        (step((1, np.nan), ids=[3]), "optimizer 0 are not finite"),
        (step_with_infinite_rows(), "t are not finite"),
        (step(lr=np.inf), "settings .* are not finite"),
    ],
)
def test_a_bad_push_is_refused_whole_and_spoils_no_round(bad, cause):
    _, a, b = started("sync", "ab")
    a.send(step())
    assert re.search(cause, b.ask(bad).message)
    assert weights(b.send(step())["a"]) == [1, 1]
    assert a.ask(m.Describe("t")).rows == 0


def test_running_workers_must_agree_on_the_mode_but_a_later_job_may_differ():
    node, a, b = job("ab")
    a.send(declare("sync"))
    refusal = b.ask(declare("bounded")).message
    assert "async mode with max_staleness, but worker 0 has it in sync mode" in refusal
    a.leave()
    assert Worker(node, "A", 0, 2).ask(declare("geo")).term is not None


def test_the_record_of_changed_rows_is_whole_and_stays_small():
    tracker = ChangeTracker()
    tracker.track(0)
    tracker.track(1)
    for start in range(1000):
        tracker.note(np.arange(start, start + 20) % 50)
        assert sum(map(len, tracker._unseen[0])) <= 100
    assert tracker.take(0, 5, 0).tolist() == list(range(50))
    tracker.note(np.array([77]), known_to=1)
    assert tracker.take(1, 9, 0).tolist() == list(range(50))
    assert tracker.take(0, 6, 5).tolist() == [77]
    assert tracker.take(0, 7, 5).tolist() == [77]  # Ctrl-C kept it from reading reply 6.
    assert tracker.take(0, 8, 7).tolist() == []


@pytest.mark.parametrize("has_failed", [False, True])
def test_changed_rows_are_no_longer_recorded_for_a_geo_worker_that_left(has_failed):
    node, a, b = started("geo", "ab")
    changes = m.Lookup(m.Pull(changes=[("t", 0)]))
    for worker in (a, b):
        worker.send(m.TrackChanges("t"))
    a.send(step(ids=[3]))
    assert b.ask(changes).changes["t"][0].tolist() == [3]
    b.leave(has_failed)
    a.send(step(ids=[4]))
    assert a.ask(changes).changes["t"][0].tolist() == [3, 4]
    records = vars(node.shards[0].shard.trackers["t"]).values()
    assert {worker for by_worker in records for worker in by_worker} == {0}


def test_a_lost_geo_worker_costs_pushes_nothing_and_gets_every_row_if_it_returns():
    node, a, b = started("geo", "ab")
    for worker in (a, b):
        worker.send(m.TrackChanges("t"))
    a.send(step(ids=[3]))
    lose(node, "b")
    tick(node, 0.5)
    a.send(step(ids=[4]))
    records = vars(node.shards[0].shard.trackers["t"]).values()
    assert {worker for by_worker in records for worker in by_worker} == {0}
    ids, rows = b.ask(m.Lookup(m.Pull(changes=[("t", 0)]))).changes["t"]
    assert (ids.tolist(), rows.tolist()) == ([3, 4], a.ask(m.Scan("t", 0, 9)).rows.tolist())
    a.send(step(ids=[5]))
    assert b.ask(m.Lookup(m.Pull(changes=[("t", b.seq)]))).changes["t"][0].tolist() == [5]


def test_a_worker_that_leaves_with_its_step_parked_is_sent_no_failure():
    """It would take one for a lost server, as it exits from a signal handler."""
    node, a, b = started("sync", "ab")
    assert a.send(step((5, 5))) == {}
    outgoing = node.handle(b"a", a.envelope(m.Leave(False)), 0.0)
    assert [response.reply for _, response in outgoing] == [m.Reply()]
    assert a.send(step((5, 5)), seq=a.seq - 1) == {}
    assert weights(b.send(step())["b"]) == [1, 1]


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_steps_ends_with_the_shards_agreeing(seed):
    """Workers step three optimizers at random between barriers, over shards of any speed."""
    rng, nodes, count = random.Random(seed), [new_node(), new_node()], 3
    modes = {f"optimizer {n}": rng.choice(["sync", "bounded", "async"]) for n in range(3)}
    # Each node has the whole model, so that their weights can be compared.
    links = {(w, s): Worker(nodes[s], str(w), w, count) for w in range(count) for s in (0, 1)}
    for link in links.values():
        for key, consistency in modes.items():
            link.send(create(consistency, key))

    def script():
        clocks = dict.fromkeys(modes, 0)
        for _ in range(3):
            for key in rng.choices(list(modes), k=rng.randrange(6)):
                clocks[key] += 1
                yield step(clock=clocks[key], key=key, needs_floor=clocks[key] - rng.randrange(2))
            progress = (yield m.Meet("the barrier", m.Pull(list(modes)))).reply.progress
            clocks = {key: max(clock, progress[key].floor) for key, clock in clocks.items()}
        yield m.Leave(False)

    scripts, queues = [script() for _ in range(count)], {link: deque() for link in links}
    responses, ends = [[None] * 2 for _ in range(count)], {}
    while True:
        for worker, got in enumerate(responses):
            if len(got) == 2 and scripts[worker]:
                request = scripts[worker].send(got[0])
                scripts[worker] = not isinstance(request, m.Leave) and scripts[worker]
                ends[worker], responses[worker] = got, []
                for shard in (0, 1):
                    queues[worker, shard].append(request)
        if not (ready := [link for link, queue in queues.items() if queue]):
            break
        request = queues[link := rng.choice(ready)].popleft()
        for name, response in links[link].send(request).items():
            assert not isinstance(response.reply, m.Failure)
            responses[int(name)].append(response)
    assert not any(scripts), "a worker hangs"
    for key in modes:
        assert len({tuple(weights(end, key)) for got in ends.values() for end in got}) == 1
