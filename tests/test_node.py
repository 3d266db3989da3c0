"""How a server routes, orders and fences requests, with no sockets and on the test's clock."""

import contextlib
import itertools

import numpy as np
import pytest
import safetensors.numpy
from msgspec.structs import replace
from nodes import (
    KEY,
    Disk,
    Worker,
    create,
    declare,
    job,
    lose,
    new_node,
    received,
    started,
    step,
    tick,
    weights,
    work,
)

from fleetps.persistence import cut
from fleetps.protocol import messages as m
from fleetps.protocol.limits import MAX_OPEN_REQUESTS, PEER_TIMEOUT_S
from fleetps.protocol.placement import Placement
from fleetps.server import status
from fleetps.server.checkpoints.fence import Phase

PERMUTED = Placement((1, 0, 1, 1), epoch=3)
FOLDER, SAVE_ID = m.Folder("saved", "/"), "0" * 16
READ = m.ReadDense(KEY, 0)


def add(value=1):
    """Adds to the first weight. It is no step, so it never waits for another worker."""
    return m.Update(m.Pull([KEY]), m.Push(dense=[m.DensePush(KEY, None, b"\1\0", floats(value))]))


def floats(*values):
    return np.array(values, np.float32)


def first_weight(responses):
    return weights(responses["a"])[0] if responses else None


def links(nodes, name, index, of, placement):
    """One process's links to every shard."""
    owners = enumerate(placement.owners)
    return [Worker(nodes[owner], name, index, of, None, placement, n) for n, owner in owners]


def family(base):
    return [base, *(each for child in base.__subclasses__() for each in family(child))]


BASES = {m.Request, m.Setup, m.Exchange, m.Transfer, m.Edit}
REQUESTS = [kind for kind in family(m.Request) if kind not in BASES]


def test_the_op_names_include_the_released_ones():
    """They are labels in `fleetps status` and Prometheus."""
    of_tables = {"look", "open", "follow", "exchange", "scan", "describe", "read_dense"}
    edits = {"write_dense", "write_rows", "set_steps", "shrink"}
    of_the_job = {"join", "declare", "create", "ready", "meet", "leave"}
    transfers = {"claim", "check", "hold", "save", "commit", "load", "release", "extras"}
    assert {kind.op for kind in REQUESTS} >= of_tables | edits | of_the_job | transfers


@pytest.mark.parametrize("kind", REQUESTS, ids=lambda kind: kind.__name__)
def test_a_request_declares_its_op_and_effect_and_has_one_handler(kind):
    assert isinstance(kind.op, str)
    assert isinstance(kind.effect, m.Effect)
    assert kind in m.AnyRequest.__args__
    shard = job("a")[0].shards[0]
    handlers, stages = shard.handlers._handlers, shard.checkpoints._transfers._stages
    is_transfer = issubclass(kind, m.Transfer)
    assert (kind in stages, kind in handlers) == (is_transfer, not is_transfer)


def test_a_repeated_request_is_answered_but_not_applied_and_an_early_one_waits_its_turn():
    _, a = started("async", "a")
    seen = [first_weight(a.send(add(), seq=seq)) for seq in (3, 3, 5, 4, 3, 5)]
    assert seen == [1, 1, None, 2, 2, 3]


def test_the_record_of_replies_is_bounded_and_holds_no_values():
    node, a = started("async", "a")
    session = node.shards[0].sessions[0]
    for _ in range(3 * MAX_OPEN_REQUESTS):
        a.send(add())
    assert len(session.responses) == MAX_OPEN_REQUESTS
    assert not any(response.reply.dense for response, _ in session.responses.values())
    assert first_weight(a.send(add(), seq=3)) == 3 * MAX_OPEN_REQUESTS
    a.send(add(), acked=a.seq)
    assert len(session.responses) == 1


def test_a_shard_that_was_skipped_runs_the_next_request_at_once():
    _, a = started("async", "a")
    assert first_weight(a.send(add(), seq=7, previous=2)) == 1
    assert first_weight(a.send(add(), seq=20, previous=7)) == 2


def test_a_lost_request_is_not_taken_for_one_that_went_to_other_shards():
    _, a = started("async", "a")
    assert a.send(add(10), seq=9, previous=5) == {}
    assert a.probe(unanswered=[5, 9], last=12)["a"].held == []
    assert a.send(add(10), seq=9, previous=5) == {}
    assert first_weight(a.send(add(1), seq=5, previous=2)) == 1
    assert first_weight(a.send(add(10), seq=9, previous=5)) == 11
    assert first_weight(a.send(add(1), seq=5, previous=2)) == 11


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_shard_does_not_wait_for_a_request_that_the_latest_probe_calls_answered(is_overtaken):
    """Request 7 was answered by this server before it was restarted, and will not come again."""
    _, a = started("async", "a")
    a.probe(unanswered=[5, 9], last=12)
    if is_overtaken:
        a.probe(unanswered=[5], last=6)
    assert a.send(add(10), seq=9, previous=7) == {}
    assert first_weight(a.send(add(1), seq=5, previous=2)) == 1
    assert first_weight(a.send(add(10), seq=9, previous=7)) == 11


@pytest.mark.parametrize(("unanswered", "reached"), [([], 9), ([6], 5)])
def test_a_probe_brings_a_skipped_shard_up_to_a_cut_but_not_past_what_it_lacks(
    tmp_path, unanswered, reached
):
    _, a, b = started("async", "ab", folder=tmp_path)
    b.ask(m.ClaimSave(FOLDER, SAVE_ID))
    assert b.ask(m.Hold(False, [])).marks[0] == m.Mark((0, b"a"), 2, 2, True)
    a.probe(unanswered=unanswered, last=9)
    assert b.ask(m.Hold(False, [])).marks[0] == m.Mark((0, b"a"), 2, reached, True)


def test_a_server_keeps_each_of_its_shards_apart_and_reports_their_sum():
    nodes = [new_node(), new_node()]
    shards = links(nodes, "a", 0, 1, PERMUTED)
    assert [sorted(node.shards) for node in nodes] == [[1], [0, 2, 3]]
    wide = declare(size=8).declaration
    for number, link in enumerate(shards):
        link.ask(m.Create(KEY, wide))
        link.ask(m.WriteDense(KEY, 0, b"\1" * 8, floats(2 * number, 2 * number + 1)))
        ids = np.arange(number + 1)
        link.ask(m.WriteRows("t", 0, ids, np.full(len(ids), number, np.float32)))
    assert np.concatenate([link.ask(READ).values for link in shards]).tolist() == [*range(8)]
    for number, link in enumerate(shards):
        (response,) = link.send(m.Scan("t", 0, 9)).values()
        assert (response.shard, response.reply.rows.tolist()) == (number, [number] * (number + 1))
    for index, (node, held) in enumerate(zip(nodes, [(2, 2), (6, 8)], strict=True)):
        fields = status.describe(node, 0.0)
        dense, sparse = fields["tables"]
        assert (fields["index"], fields["servers"]) == (index, 2)
        assert (dense["weights"], sparse["rows"]) == held
        assert fields["tables_bytes"] == dense["bytes"] + sparse["bytes"]


def test_a_round_on_one_shard_of_a_server_waits_for_the_pushes_to_that_shard():
    nodes, placement = [new_node()], Placement((0, 0))
    a, b = (links(nodes, name, index, 2, placement) for index, name in enumerate("ab"))
    for link in a + b:
        link.ask(create("sync"))
    assert a[0].send(step((2, None))) == b[1].send(step((None, 8))) == {}
    assert weights(b[0].send(step((4, None)))["a"]) == [3]
    assert weights(a[1].send(step((None, 2)))["b"]) == [5]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"epoch": 2}, "server 1 does not own shard 0 in epoch 2"),
        ({"epoch": 4}, "server 1 does not own shard 0 in epoch 4"),
        ({"shard": 1}, "server 1 does not own shard 1 in epoch 3"),
        ({"shard": 4}, "server 1 does not own shard 4 in epoch 3"),
    ],
)
def test_a_misrouted_request_is_refused_and_changes_nothing(wrong, words):
    a = Worker(new_node(), "a", 0, 1, None, PERMUTED, 0)
    a.ask(create())
    write = m.WriteRows("t", 0, np.arange(1), floats(1))
    response = a.send(write, **wrong)["a"]
    assert response.seq == a.seq
    assert words in response.reply.message
    assert words in a.probe(**wrong)["a"].reply.message
    assert a.ask(m.Describe("t"), seq=a.seq).rows == 0


def test_a_process_that_a_server_does_not_know_is_told_so_whatever_its_route():
    _, a = started("async", "a")
    for route in ({}, {"epoch": 1}, {"shard": 1}):
        assert a.send(add(), incarnation=b"other", **route) == {}
        assert a.probe(incarnation=b"other", **route)["a"].is_unknown


@pytest.mark.parametrize("other", [Placement((1, 1, 0, 1), 3), Placement(PERMUTED.owners, 4)])
def test_a_server_in_use_refuses_a_worker_with_another_placement(other):
    a = Worker(node := new_node(), "a", 0, 2, None, PERMUTED, 0)
    refusal = Worker(node, "b", 1, 2, None, other, 0).joined["b"].reply
    assert refusal.kind == "ConfigurationError"
    assert a.ask(m.CountTables()).value == 0


def test_a_sync_step_outlives_a_save_that_takes_longer_than_its_deadline(tmp_path):
    node, a, b = started("sync", "ab", disk=(disk := Disk()), folder=tmp_path)
    tick(node, 1.0)
    assert b.send(step(), 1.0) == {}
    a.ask(m.ClaimSave(FOLDER, SAVE_ID), 1.0)
    a.ask(m.Hold(False, []), 1.0)
    disk.is_stalled, now = True, 1.0
    a.send(m.Save(FOLDER, SAVE_ID), now)
    while not (responses := work(node, now)):  # Each call to the disk takes most of a deadline.
        now += 0.9 * PEER_TIMEOUT_S
        assert tick(node, now) == {}
        disk.catch_up()
    assert now > 2 * PEER_TIMEOUT_S
    disk.is_stalled = False
    assert a.ask(m.Commit([responses["a"].reply.part], {}, {}), now) == m.Reply()
    a.ask(m.Release(), now)
    assert tick(node, now + PEER_TIMEOUT_S - 1) == {}
    assert weights(a.send(step(), now + PEER_TIMEOUT_S - 1)["b"]) == [1, 1]


@pytest.mark.parametrize("save_s", [0, 1000])
def test_a_sync_step_times_out_once_its_deadline_has_passed_outside_saves(tmp_path, save_s):
    node, a, b = started("sync", "ab", folder=tmp_path)
    tick(node, 1.0)
    b.send(step(), 1.0)
    if save_s:
        a.ask(m.ClaimSave(FOLDER, SAVE_ID), 1.0)
        tick(node, 1.0 + save_s)
        a.ask(m.Release(), 1.0 + save_s)
    assert tick(node, save_s + PEER_TIMEOUT_S) == {}
    assert "gave up after 1800 s" in tick(node, 1 + save_s + PEER_TIMEOUT_S)["b"].reply.message


def declaration_with_a_stock_table():
    declaration = declare().declaration
    stock = replace(declaration.parameters[0], place="2", table="t", kind="stock")
    return replace(declaration, parameters=[*declaration.parameters, stock])


def initial_values(value):
    return [
        m.WriteDense(KEY, 0, b"\1\1", floats(value), is_initial=True),
        m.WriteRows("t", 0, np.arange(1), floats(value)),
        m.SetSteps("t", [value]),
        m.Ready(KEY),
    ]


@pytest.mark.parametrize("is_create_late", [False, True])
def test_an_initializer_that_was_replaced_is_refused_on_every_shard(is_create_late):
    nodes, placement = [new_node(), new_node()], Placement((1, 0))
    a, b = (links(nodes, name, index, 2, placement) for index, name in enumerate("ab"))
    declaration = declaration_with_a_stock_table()
    first = m.Create(KEY, declaration, a[0].ask(m.Declare(KEY, declaration)).term)
    for link in [] if is_create_late else a:
        link.ask(first)
    b[0].send(m.Declare(KEY, declaration))
    for node in nodes:
        lose(node, "a")
    second = m.Create(KEY, declaration, tick(nodes[1], 0.5)["b"].reply.term)
    for thawed, successor in zip(a, b, strict=True):
        successor.ask(second)
        assert [successor.ask(request) for request in initial_values(2)] == [m.Reply()] * 4
        if is_create_late:
            thawed.ask(first)
        kinds = [thawed.ask(request).kind for request in initial_values(1)]
        assert kinds == ["InitializerReplacedError"] * 4
        assert successor.ask(READ).values.tolist() == [2]
        assert successor.ask(m.Scan("t", 0, 9)).rows.tolist() == [2]
        assert successor.ask(m.Describe("t")).steps == [2]
        # Once it has taken the other's values, it may edit the tables like any worker.
        thawed.ask(m.Create(KEY, declaration))
        assert thawed.ask(initial_values(1)[1]) == m.Reply()


def test_a_replaced_initializer_cannot_release_those_who_wait_for_its_successor():
    node, a, b, c = job("abc")
    a.ask(create(term=a.ask(declare()).term))
    b.send(declare())
    c.send(declare())
    lose(node, "a")
    assert tick(node, 0.5)["b"].reply.term == 2
    responses = a.send(m.Ready(KEY))
    assert (responses.keys(), responses["a"].reply.kind) == ({"a"}, "InitializerReplacedError")


def test_the_memory_limit_in_the_status_stays_the_same_during_a_load(tmp_path):
    node, a = started("async", "a", folder=tmp_path, max_memory_bytes=1 << 26)
    a.send(step(ids=[1, 2]))
    a.ask(m.ClaimSave(FOLDER, SAVE_ID))
    a.ask(m.Hold(False, []))
    a.ask(m.Commit([a.ask(m.Save(FOLDER, SAVE_ID)).part], {}, {}))
    a.ask(m.Release())
    a.send(step(ids=[3]))
    for stage in (m.ClaimLoad(FOLDER, [], True), m.Check(FOLDER, SAVE_ID, None), m.Hold(True, [])):
        a.ask(stage)
    a.send(m.Load())
    during = []
    while not received(node.shards[0].work(0.0)):
        during.append(status.describe(node, 0.0))
    assert {(each["activity"][:11], each["limit_bytes"]) for each in during} == {
        ("the load of", 1 << 26)
    }
    a.ask(m.Release(True))
    assert a.ask(m.Describe("t")).rows == 2
    assert status.describe(node, 0.0)["limit_bytes"] == 1 << 26


def saved_weights(folder):
    pieces = map(safetensors.numpy.load_file, sorted(folder.glob("saved/*/server*")))
    return [weight for piece in pieces for weight in piece["values"].flatten().tolist()]


@pytest.mark.parametrize("is_load", [False, True])
def test_the_leaders_own_writes_fall_on_the_side_of_the_cut_that_their_order_gives(
    tmp_path, is_load
):
    """They come from its other threads, and may arrive before the server's loop does any work."""
    node, a = started("async", "a", folder=tmp_path)
    a.ask(m.ClaimSave(FOLDER, SAVE_ID))
    a.send(m.Hold(False, []))
    a.send(add(1))
    work(node)
    a.send(add(2))
    a.send(m.Save(FOLDER, SAVE_ID))
    a.send(add(0 if is_load else 10))
    work(node)
    a.ask(m.Commit([node.shards[0].sessions[0].responses[a.seq - 1][0].reply.part], {}, {}))
    a.ask(m.Release())
    assert saved_weights(tmp_path) == [3, 0]
    if is_load:
        a.ask(m.ClaimLoad(FOLDER, [], True))
        a.ask(m.Check(FOLDER, SAVE_ID, None))
        a.ask(m.Hold(True, []))
        a.send(add(100))
        a.send(m.Load())
        a.send(add(10))
        work(node)
    assert a.ask(READ).values.tolist() == [13, 0]


class Leader:
    """Stands in for the router of a worker that saves. `during` runs within each stage."""

    timeout_s = 1

    def __init__(self, links, during):
        self.client, self.links, self._during, self._now = self, links, during, 0.0

    def now(self):
        return self._now

    def broadcast(self, request):
        self._now += 1
        for link in self.links:
            link.send(request, self._now)
        self._during(request)
        for link in self.links:
            work(link.node, self._now + 1)
        return [link.send(request, seq=link.seq)["a"].reply for link in self.links]


@pytest.mark.parametrize(("first_sees_it", "saved"), [("before", [1, 1]), ("after", [0, 0])])
def test_a_sync_round_that_a_death_closes_around_a_cut_is_on_all_shards_or_none(
    tmp_path, first_sees_it, saved
):
    """The saver's own step is parked, and the second shard learns of the death later."""
    nodes, placement = [new_node(folder=tmp_path) for _ in range(2)], Placement((0, 1))
    a, b = (links(nodes, name, index, 2, placement) for index, name in enumerate("ab"))
    for link in a + b:
        link.ask(create("sync"))
    assert a[0].send(step((1, None))) == a[1].send(step((None, 1))) == {}

    def notices(node):
        lose(node, "b")
        tick(node, 0.5)

    def during(request):
        if isinstance(request, m.Hold) and request.cut:
            notices(nodes[1])

    leader = Leader(a, during)
    a[0].ask(m.ClaimSave(FOLDER, SAVE_ID))
    a[1].ask(m.CountTables())  # A real worker's links share one seq, so these must stay level.
    if first_sees_it == "before":
        notices(nodes[0])
    cut.hold_at_a_cut(leader, is_load=False)
    notices(nodes[0])
    parts = [reply.part for reply in leader.broadcast(m.Save(FOLDER, SAVE_ID))]
    a[0].ask(m.Commit(parts, {}, {}))
    assert saved_weights(tmp_path) == saved
    notices(nodes[1])
    for link in a:
        link.ask(m.Release())
    assert [link.ask(READ).values.item() for link in a] == [1, 1]


SAVE = [Phase.IDLE, Phase.CLAIMED, Phase.HOLDING, Phase.FROZEN]
LOAD, RESTORE = [*SAVE, Phase.LOADING], [Phase.IDLE, Phase.RESTORING]
# These are all the ways through the phases. A transfer may be given up until it changes a table.
WAYS = [
    [*SAVE[:2], Phase.IDLE],
    *([*SAVE[:length], end] for length in (3, 4) for end in (Phase.IDLE, Phase.CLAIMED)),
    *([*SAVE, Phase.STREAMING, end] for end in (Phase.IDLE, Phase.CLAIMED)),
    *([*LOAD, end] for end in (Phase.CLAIMED, Phase.FAILED)),
    *([*RESTORE, end] for end in (Phase.IDLE, Phase.FAILED)),
]


@pytest.mark.parametrize(
    ("phase", "wanted"), list(itertools.permutations(Phase, 2)), ids=lambda phase: phase.name
)
def test_the_write_fence_makes_the_moves_of_a_transfer_and_raises_at_any_other(phase, wanted):
    fence = job("a")[0].shards[0].checkpoints.fence
    way = next(way for way in WAYS if phase in way)
    for each in way[: way.index(phase) + 1]:
        fence.enter(each)
    is_legal = any((phase, wanted) in itertools.pairwise(way) for way in WAYS)
    refusal = pytest.raises(RuntimeError, match=f"from {phase.name} to {wanted.name}")
    with contextlib.nullcontext() if is_legal else refusal:
        fence.enter(wanted)
    assert fence.phase is (wanted if is_legal else phase)
