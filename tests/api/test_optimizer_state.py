"""`optimizer.state` is the servers' state, and a fresh optimizer takes over with fresh state."""

import collections
import copy
import json
import pickle
import signal
from collections import defaultdict

import pytest
import torch
from support import Net, assert_same, batches, exact, free_port, like_torch, plain_step
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dcp

from fleetps import ConfigurationError, CountFilterEntry, FleetError, SparseEmbedding, fleet

MODES = [{}, {"mode": "sync"}, {"mode": "geo", "k_steps": 2}]


def adagrad(parameters):
    return optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.1)


def momentum(parameters):
    return optim.SGD(parameters, 0.05, momentum=0.9, dampening=0.5)


def full_loss(model, batch):
    """It looks every row up, so that no rule is lazy."""
    return model(batch) + model.table(torch.arange(Net.ROWS)).square().mean()


def compare(between_steps, rule, **strategy):
    def script(wrap):
        model, seen = Net(sparse=False), []
        optimizer = wrap(inner := rule(model.parameters()))
        for step, batch in enumerate(batches(5)):
            plain_step(full_loss(model, batch), optimizer)
            if step in (1, 2):
                seen.append(copy.deepcopy(between_steps(model, optimizer, inner)))
        return seen, model.state_dict()

    fleet.init(servers=2)
    like_torch(script, remote_embeddings="all", **strategy)


@pytest.mark.parametrize("strategy", MODES)
@pytest.mark.parametrize("rule", [adagrad, momentum, optim.RMSprop])
@pytest.mark.parametrize(
    "read",
    [
        lambda model, optimizer, _: [optimizer.state[p] for p in model.parameters()],
        lambda model, optimizer, _: [len(optimizer.state), model.out.bias in optimizer.state],
        lambda model, _, inner: dict(inner.state)[model.table.weight],
        lambda model, optimizer, _: dcp.get_optimizer_state_dict(model, optimizer)["state"],
    ],
)
def test_a_read_gives_the_servers_state_and_takes_no_step(read, rule, strategy):
    compare(read, rule, **strategy)


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("strategy", MODES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_a_copy_of_a_model_that_holds_its_optimizer_trains_on_by_itself(duplicate, strategy):
    def train_a_copy(model, optimizer, _):
        model.optimizer = optimizer
        other = duplicate(model)
        plain_step(full_loss(other, batches(1, seed=2)[0]), other.optimizer)
        return other.state_dict()

    compare(train_a_copy, momentum, **strategy)


def test_a_shallow_copy_of_an_optimizer_steps_the_same_model():
    def step_a_copy(model, optimizer, _):
        plain_step(full_loss(model, batches(1, seed=2)[0]), copy.copy(optimizer))

    compare(step_a_copy, momentum)


def test_a_model_that_holds_its_optimizer_is_saved_after_the_job_with_a_warning(caplog):
    model = Net()
    model.optimizer = fleet.distributed_optimizer(momentum(model.parameters()))
    model.optimizer.minimize(model(batches(1)[0]))
    fleet.stop_worker()
    assert_same(other := unpickled(model), model)
    assert type(other.optimizer) is optim.SGD and not other.optimizer.state
    assert "a copy of optimizer 0 lacks the state" in caplog.text


def test_the_optimizer_of_a_named_table_refuses_to_be_copied():
    table = SparseEmbedding("user", 2)
    optimizer = fleet.distributed_optimizer(momentum(table.parameters()))
    with pytest.raises(FleetError, match=r"'user' stays on the servers.*save_persistables"):
        copy.deepcopy(optimizer)


def halve(model, optimizer, _):
    for state in optimizer.state.values():
        state["momentum_buffer"].data.mul_(0.5)


@pytest.mark.parametrize("strategy", MODES)
@pytest.mark.parametrize(
    "edit",
    [
        lambda model, optimizer, _: optimizer.state.clear(),
        lambda model, optimizer, _: setattr(optimizer, "state", defaultdict(dict)),
        lambda model, _, inner: setattr(inner, "state", defaultdict(dict)),
        lambda model, optimizer, _: optimizer.state.pop(model.hidden.weight),
        lambda model, optimizer, _: optimizer.state[model.table.weight].clear(),
        lambda model, optimizer, _: optimizer.state.update({model.out.bias: {}}),
        halve,
    ],
)
def test_a_reset_or_an_edit_acts_on_the_servers_state(edit, strategy):
    compare(edit, momentum, **strategy)


def test_an_entry_follows_the_steps_and_keeps_a_scripts_own_names():
    def script(wrap):
        weight, seen = nn.Parameter(torch.zeros(2)), []
        optimizer = wrap(optim.Adam([weight], 0.1))
        plain_step(weight.sum(), optimizer)
        entry = optimizer.state[weight]
        for _ in range(3):
            entry["visits"] = entry.get("visits", 0) + 1
            plain_step(weight.sum(), optimizer)
            seen.append(copy.deepcopy(entry))
        return seen, optimizer.state_dict()["state"]

    like_torch(script)


def test_a_sum_that_is_set_before_the_first_step_counts():
    def script(wrap):
        weight = nn.Parameter(torch.zeros(2))
        (inner := optim.Adagrad([weight], 1.0)).state[weight]["sum"][0] = 3
        plain_step(weight.sum(), wrap(inner))
        return weight

    like_torch(script)


@pytest.mark.parametrize("reset", ["clear", "delete", "a fresh optimizer"])
def test_a_named_tables_state_can_be_reset_and_its_rows_keep_their_ages(reset):
    table = SparseEmbedding("t", 3, init_scale=0, entry=CountFilterEntry(2))
    optimizer = fleet.distributed_optimizer(optim.Adam(table.parameters(), 1.0), exact())
    for ids in ([1, 2], [1, 2], [2], [2, 3]):
        optimizer.minimize(table(torch.tensor(ids)).sum() * 100)
    assert optimizer.state[table.placeholder] == {"step": 4}
    with pytest.raises(FleetError, match="the 'exp_avg' state of table 't' stays on the servers"):
        optimizer.state[table.placeholder]["exp_avg"]
    if reset == "clear":
        optimizer.state.clear()
    elif reset == "delete":
        del optimizer.state[table.placeholder]
    else:
        optimizer = fleet.distributed_optimizer(optim.Adam(table.parameters(), 1.0), exact())
    before = table(ids := torch.tensor([2, 3])).detach()
    assert fleet.shrink(max_age=1) == 1
    optimizer.minimize(-table(ids).sum())  # Adam's first step is the gradient's sign.
    torch.testing.assert_close(table(ids), before + 1)


def test_a_state_dict_leaves_a_named_tables_state_as_it_is():
    table = SparseEmbedding("t", 1, init_scale=0)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1, 1), exact())
    for _ in range(3):
        optimizer.minimize(table(torch.tensor([0])).sum())
        saved = optimizer.state_dict()
        assert saved["state"] == {}
        optimizer.load_state_dict(saved)
    assert table.export()[1].item() == -6


STAGES = {
    "another class": [(adagrad, "all"), (momentum, "all"), (optim.RMSprop, "all")],
    "the same class": [(momentum, "all"), (momentum, "all")],
    "more parameters": [(momentum, "head"), (adagrad, "all")],
    "fewer parameters": [(adagrad, "all"), (momentum, "head")],
    "on the worker": [(momentum, "all"), (optim.Adadelta, "all"), (adagrad, "all")],
}


@pytest.mark.parametrize("strategy", [{}, {"mode": "geo", "k_steps": 2}])
@pytest.mark.parametrize("stages", STAGES)
def test_a_fresh_optimizer_takes_over(stages, strategy):
    def script(wrap):
        model = Net(sparse=False)
        for rule, part in STAGES[stages]:
            model.zero_grad()
            loss = full_loss(model, batches(1, seed=5)[0])  # It comes from before the change.
            optimizer = wrap(rule((model if part == "all" else model.out).parameters()))
            plain_step(loss, optimizer)
            for batch in batches(2):
                plain_step(full_loss(model, batch), optimizer)
        return model.state_dict()

    fleet.init(servers=2)
    like_torch(script, remote_embeddings="all", **strategy)


def test_a_fresh_optimizer_at_every_step_takes_the_loss_from_before_it():
    weight, factor = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(()))
    for step in range(5):
        loss = (weight * factor).sum() if step < 4 else factor * 0
        groups = [{"params": [weight]}, {"params": [factor], "lr": 0}]
        fleet.distributed_optimizer(optim.SGD(groups, 1.0)).minimize(loss)
    fleet.barrier_worker()
    assert weight.tolist() == [-4, -4]


def test_dampened_momentum_resumes_exactly_in_geo_mode(tmp_path):
    model, data = Net(), batches(8)
    optimizer = fleet.distributed_optimizer(momentum(model.parameters()), exact(mode="geo"))
    results = []
    for part in (data[:2], data[2:], data[2:]):
        for batch in part:
            optimizer.minimize(model(batch))
        results.append(copy.deepcopy(model.state_dict()))
        (fleet.load_model if results[1:] else fleet.save_persistables)(tmp_path)
    torch.testing.assert_close(*results[1:])


def test_the_earlier_optimizer_is_refused_unless_the_fresh_one_was(caplog):
    model, (batch,) = Net(), batches(1)
    first = fleet.distributed_optimizer(adagrad(model.parameters()))
    with pytest.raises(ConfigurationError, match="no rule for Adadelta"):
        fleet.distributed_optimizer(optim.Adadelta(model.parameters()))
    first.minimize(model(batch))
    second = fleet.distributed_optimizer(momentum(model.out.parameters()))
    assert "the fresh SGD leaves out parameters such as table.weight" in caplog.text
    assert (first.global_step, second.global_step) == (1, 0)
    with pytest.raises(FleetError, match="a fresh SGD has taken over parameters of this Adagrad"):
        first.minimize(model(batch))
    with pytest.raises(FleetError, match="before a fresh optimizer takes over"):
        first.state_dict()


def test_a_checkpoint_after_a_takeover_has_only_the_fresh_optimizer(tmp_path):
    def build():
        model = Net()
        model.named = SparseEmbedding("t", 1)
        return model

    def train(model, optimizer, data):
        for batch in data:
            optimizer.minimize(model(batch) + model.named(batch[0]).square().sum())

    model, data = build(), batches(6)
    train(model, fleet.distributed_optimizer(optim.Adam(model.parameters())), data[:2])
    train(
        model,
        optimizer := fleet.distributed_optimizer(momentum(model.parameters()), exact()),
        data[2:4],
    )
    fleet.save_persistables(tmp_path)
    train(model, optimizer, data[4:])
    rows = model.named.export()
    fleet.stop_worker()

    fleet.init(servers=2)
    resumed = build()
    optimizer = fleet.distributed_optimizer(momentum(resumed.parameters()), exact())
    fleet.load_model(tmp_path)
    train(resumed, optimizer, data[4:])
    assert_same(resumed, model)
    torch.testing.assert_close(resumed.named.export(), rows)


def test_a_server_that_restarts_after_a_takeover_goes_on_with_the_fresh_optimizer(processes):
    flags, port = ("--checkpoint-dir", ".", "--save-every", "inf"), free_port()
    fleet.init(servers=processes.serve(1, *flags, port=port))
    weight = nn.Parameter(torch.zeros(2))
    for rule in (optim.Adagrad, optim.SGD):
        optimizer = fleet.distributed_optimizer(rule([weight], 1.0), exact())
        optimizer.minimize(3 * weight.sum())
    processes.started[0].send_signal(signal.SIGTERM)
    processes.started[0].finish()
    processes.serve(1, *flags, port=port)
    optimizer.minimize(3 * weight.sum())
    assert weight.tolist() == [-7, -7]


def test_workers_of_different_speeds_lose_no_push_to_a_takeover(processes):
    script = """
import json, torch
from fleetps import fleet

table, weight = torch.nn.Embedding(8, 1, sparse=True), torch.nn.Parameter(torch.zeros(3))
table.weight.data.zero_()
for rate in (1, 1000):
    optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight, table.weight], rate))
    for _ in range(1 + 50 * fleet.worker_index()):
        optimizer.minimize(-table(torch.arange(8)).sum() - weight.sum())
fleet.barrier_worker()
print(json.dumps(torch.cat([weight, table.weight[:, 0]]).unique().tolist()))
"""
    for worker in processes.workers(3, processes.serve(2), "-c", script):
        assert json.loads(worker.finish()) == [153 * 1001]


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.__setstate__({"state": collections.defaultdict(dict)}),
        lambda o: setattr(o, "param_groups", [g | {"lr": g["lr"] / 2} for g in o.param_groups]),
    ],
)
def test_an_optimizers_state_and_groups_may_be_replaced(change):
    def script(wrap):
        model = Net(sparse=False)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1, momentum=0.9))
        for batch in batches(3):
            plain_step(model(batch), optimizer)
            change(optimizer)
        return model.state_dict()

    like_torch(script)


class Cooling(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.factor, self.base = 0.5, optim.SGD(self.param_groups)

    def cool(self):
        self.param_groups[0]["lr"] *= self.factor

    def second_step(self):
        self.base.step()


def test_an_optimizer_keeps_its_own_methods_and_attributes():
    def script(wrap):
        model = Net(sparse=False)
        optimizer = wrap(Cooling(model.parameters()))
        for batch in batches(3):
            plain_step(model(batch), optimizer)
            optimizer.factor *= 0.5
            optimizer.cool()
        return model.state_dict(), hasattr(optimizer, "warm")

    like_torch(script)
    optimizer = fleet.distributed_optimizer(Cooling(Net(sparse=False).parameters()))
    with pytest.raises(FleetError, match=r"second_step\(\) steps a SGD that is not wrapped"):
        optimizer.second_step()
