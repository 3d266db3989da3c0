"""Training lookups that are answered before their worker's own unanswered push is applied."""

import contextlib
import copy
import signal

import numpy as np
import pytest
import torch
from nodes import create, started, step, work
from proxy import Proxy
from support import Net, assert_same, batches, free_port, plain_step
from test_faults import OWN_SAVES, stop
from test_saving_jobs import tensors_of
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from fleetps import SparseEmbedding, fleet
from fleetps.protocol import messages as m
from fleetps.server.bypass import PATIENCE_S
from fleetps.server.dispatcher import Dispatcher

IDS = torch.arange(20)


def alone(**options):
    """The one shard of an async job, and its one worker."""
    node, worker = started("async", "a", **options)
    return node.shards[0], worker


def push(worker, now=0.0, lookups=1, **options):
    return worker.send(step(ids=[7], lookups=lookups, **options), now)


def look_up(worker):
    """How many pushes the row has."""
    pull = m.Pull(rows=[m.RowPull(["t"], [1], np.array([7]), False)])
    return worker.ask(m.Lookup(pull, may_bypass=True)).rows[0].item()


def answered(outgoing):
    return [message.seq for _, message in outgoing if isinstance(message, m.Response)]


def test_a_push_is_delayed_for_the_lookups_that_it_expects_and_no_longer():
    shard, a = alone()
    assert push(a, lookups=2) == {}
    assert a.probe()["a"].held == [seq := a.seq]
    assert (look_up(a), shard.run_due(0.0)) == (0, [])
    assert (look_up(a), answered(shard.run_due(0.0))) == (0, [seq])
    assert shard.bypass.due_at is None
    assert look_up(a) == 1


@pytest.mark.parametrize("call", [Dispatcher.run_due, Dispatcher.tick])
def test_a_push_whose_lookup_does_not_come_is_applied_in_a_moment(call):
    shard, a = alone()
    assert push(a, now=1.0) == {}
    assert shard.bypass.due_at == 1 + PATIENCE_S
    assert answered(call(shard, 1 + PATIENCE_S / 2)) == []
    assert answered(call(shard, 1 + PATIENCE_S)) == [a.seq]


def test_after_delays_in_vain_few_pushes_wait_until_a_lookup_bypasses_one_again():
    shard, a = alone()

    def waits():
        has_waited = push(a) == {}
        shard.run_due(1.0)
        return has_waited

    assert [n for n in range(1, 96) if waits()] == [1, 2, 3, 32, 64]
    assert (push(a), look_up(a), len(shard.run_due(0.0))) == ({}, 95, 1)
    assert waits()


def test_a_lookup_bypasses_one_step_of_each_optimizer_and_never_two_of_one():
    shard, a = alone()
    a.send(create(key="optimizer 1"))
    assert push(a) == push(a, key="optimizer 1") == {}
    assert (look_up(a), len(shard.run_due(0.0))) == (0, 2)
    assert push(a) == {}
    assert push(a) != {}
    assert look_up(a) == 4


def test_a_push_that_its_worker_waits_for_takes_the_others_along():
    _, a = alone()
    a.send(create(key="optimizer 1"))
    assert push(a) == {}
    assert push(a, key="optimizer 1", lookups=0)["a"].counts.updates == 2


def test_a_request_that_changes_a_table_never_bypasses_a_push():
    _, a = alone()
    push(a)
    rows = [m.RowPush(["t"], [1], None, np.array([7]), np.ones(1, np.float32))]
    response = a.send(m.Update(m.Pull(), m.Push(rows=rows)))["a"]
    assert (response.seq, response.counts.updates) == (a.seq, 2)
    assert look_up(a) == 2


def test_a_push_and_a_lookup_that_come_twice_count_once():
    shard, a = alone()
    for _ in range(2):
        assert (push(a), look_up(a)) == ({}, 0)
        a.seq -= 2
    assert answered(shard.run_due(1.0)) == [a.seq + 1]
    assert (push(a)["a"].counts.updates, look_up(a)) == (1, 1)


def test_a_save_counts_a_lookup_that_went_ahead_only_once_its_push_is_applied(tmp_path):
    """Another shard may have come as far as the lookup. This one must get there, and not skip."""
    node, a, b = started("async", "ab", folder=tmp_path)
    process, before = (0, b"a"), a.seq
    b.ask(m.ClaimSave(m.Folder("saved", "/"), "0" * 16))
    push(a), look_up(a)
    assert b.ask(m.Hold(False, [])).marks[0] == m.Mark(process, before, before, True)
    assert node.shards[0].run_due(1.0) == []
    responses = b.send(m.Hold(False, [m.Mark(process, a.seq, before, True)]), 1.0)
    responses |= work(node, 1.0)
    assert responses["a"].seq == before + 1
    assert responses["b"].reply.marks[0] == m.Mark(process, before + 1, a.seq, True)


def test_a_server_can_be_told_to_keep_the_order():
    _, a = alone(lets_lookups_bypass=False)
    assert isinstance(push(a)["a"].reply, m.Pushed)


def serve(processes, *flags, port=None, patience_s=1e6, setup="pass"):
    """By default a push waits for its lookup however slow the machine is."""
    code = f"from fleetps.server import bypass; bypass.PATIENCE_S = {patience_s}"
    code += f"; {setup}; import fleetps.__main__"
    bind = f"127.0.0.1:{port or free_port()}"
    return processes.python("-c", code, "serve", "--bind", bind, *flags).endpoint


class Counter:
    """Each step adds one to some rows, and returns what its lookup found there."""

    def __init__(self, is_stock=False, **strategy):
        self.table = (
            nn.Embedding.from_pretrained(torch.zeros(len(IDS), 1), freeze=False, sparse=True)
            if is_stock
            else SparseEmbedding("t", 1, init_scale=0)
        )
        inner = optim.SGD(self.table.parameters(), lr=1.0, maximize=True)
        self.optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(**strategy))

    def step(self):
        self.optimizer.minimize((rows := self.table(IDS)).sum())
        return rows.unique().item()

    def read(self):
        with torch.no_grad():
            return self.table(IDS).unique().item()


@pytest.mark.parametrize("strategy", [{}, {"max_pending": 3}, {"max_staleness": 9}], ids=str)
def test_rows_miss_the_last_push_and_no_more(processes, strategy):
    fleet.init(servers=[serve(processes) for _ in range(2)])
    counter = Counter(**strategy)
    assert [counter.step() for _ in range(6)] == [0, 0, 1, 2, 3, 4]
    assert counter.read() == 6


def test_activation_checkpointing_recomputes_from_the_rows_of_its_forward_pass(processes):
    fleet.init(servers=serve(processes, patience_s=0.2))
    counter, seen = Counter(), []

    def squares(ids):
        seen.append((rows := counter.table(ids) + 1).unique().item())
        return rows.square().sum()

    for _ in range(3):
        counter.optimizer.minimize(checkpoint(squares, IDS, use_reentrant=False))
    assert seen == [1, 1, 3, 3, 9, 9]


def test_embedded_servers_keep_the_order(monkeypatch):
    monkeypatch.setattr("fleetps.server.bypass.PATIENCE_S", 1e6)
    counter = Counter()
    assert [counter.step() for _ in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "strategy", [{"max_pending": 0}, {"mode": "sync"}, {"max_staleness": 0}], ids=str
)
def test_a_worker_that_waits_for_its_pushes_equals_plain_torch(processes, strategy):
    fleet.init(servers=serve(processes))
    model = Net()
    oracle = copy.deepcopy(model)
    plain, inner = (optim.SGD(each.parameters(), lr=0.1) for each in (oracle, model))
    optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(**strategy))
    for batch in batches(8):
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), plain)
    assert_same(model, oracle)


@pytest.mark.parametrize("is_stock", [False, True], ids=["named", "stock"])
def test_all_but_a_training_lookup_sees_every_push(processes, is_stock):
    fleet.init(
        servers=[serve(processes, "--checkpoint-dir", ".", patience_s=0.2) for _ in range(2)]
    )
    table = (counter := Counter(is_stock)).table

    def in_eval():
        rows = table.eval()(IDS)
        table.train()
        return rows

    def after_a_barrier():
        fleet.barrier_worker()
        return table(IDS)

    def saved():
        fleet.save_persistables("saved")
        pieces = tensors_of(processes.folder / "saved", "rows")
        return np.concatenate([piece["values"][:, 0] for piece in pieces])

    def exported():
        return table.state_dict()["weight"] if is_stock else table.export()[1]

    readers = [counter.read, after_a_barrier, exported, saved, *[in_eval] * (not is_stock)]
    for turn, reader in enumerate(readers):
        counter.step(), counter.step()  # A lookup bypasses the first, so the second waits too.
        assert (torch.as_tensor(reader()) == 2 * turn + 2).all(), reader
    counter.step()
    fleet.load_model("saved")
    assert counter.step() == 8
    fleet.stop_worker()
    assert not is_stock or table.weight.unique().item() == 9


def test_a_push_that_is_delayed_outlives_its_connection_and_its_server(processes):
    endpoint = serve(processes, *OWN_SAVES, "inf")
    with contextlib.closing(Proxy(endpoint)) as proxy:
        fleet.init(servers=proxy.endpoint)
        counter = Counter()
        for lost in ("request", "reply"):
            counter.step()
            proxy.lose_next(lost)
            counter.step()
        assert (counter.read(), proxy.breaks) == (4, 2)
        fleet.stop_worker()
    fleet.init(servers=endpoint)
    counter = Counter()
    counter.optimizer.minimize(counter.table(IDS).sum() + counter.table(IDS).sum())
    assert counter.table(IDS).unique().item() == 4  # It went ahead, and the push awaits another.
    stop(processes.started[0], signal.SIGTERM)
    serve(processes, *OWN_SAVES, "inf", port=endpoint.split(":")[1])
    assert counter.read() == 6
    counter.step()
    assert counter.read() == 7
