"""A model whose dense weights and rows are of different times is brought up to date, or warns."""

import copy
import json
import pickle

import pytest
import torch
from support import Net, assert_same, batches, exact, plain_step, wait_until
from torch import nn, optim

from fleetps import SparseEmbedding, fleet

IDS = torch.arange(5)


def named_model():
    return nn.Sequential(SparseEmbedding("user", 4, init_scale=1), nn.Linear(4, 1))


def trainer(model):
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    return lambda: optimizer.minimize(model(IDS).square().mean())


def early_stopping(model, step):
    best = copy.deepcopy(model.state_dict())
    step()
    model.load_state_dict(best)


def without_metadata(model, step):
    best = {key: value.clone() for key, value in model.state_dict().items()}
    step()
    model.load_state_dict(best)


def best_copy(model, step):
    best = copy.deepcopy(model)
    step()
    best(IDS)


def averaged(model, step):
    average = optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        step()
        average.update_parameters(model)
    average(IDS)


def shadow_weights(model, step):
    shadows = [parameter.detach().clone() for parameter in model.parameters()]
    step()
    for parameter, shadow in zip(model.parameters(), shadows, strict=True):
        parameter.data.copy_(shadow)
    model(IDS)


@pytest.mark.parametrize(
    "mix", [early_stopping, without_metadata, best_copy, averaged, shadow_weights]
)
def test_old_dense_weights_beside_a_named_table_warn_once(mix, caplog):
    model = named_model()
    (step := trainer(model))()
    for _ in range(2):
        mix(model, step)
    (record,) = caplog.records
    assert "table 'user' has only its latest rows" in record.message
    assert "fleet.save_persistables() and fleet.load_model()" in record.message


def test_copies_that_mix_nothing_do_not_warn(caplog, tmp_path):
    template = named_model()
    towers = nn.ModuleList([copy.deepcopy(template), copy.deepcopy(template)])
    for parameter in towers.parameters():
        parameter.data.normal_()
    optimizer = fleet.distributed_optimizer(optim.SGD(towers.parameters(), 0.1), exact())
    towers.load_state_dict(towers.state_dict())
    target = copy.deepcopy(towers[0])
    for _ in range(3):
        optimizer.minimize((towers[0](IDS) * towers[1](IDS)).mean())
        target.load_state_dict(towers[0].state_dict())
        assert torch.equal(target(IDS), towers[0].to("cpu")(IDS))
    fleet.save_persistables(tmp_path)
    best = copy.deepcopy(towers.state_dict())
    optimizer.minimize(towers[0](IDS).mean())
    fleet.load_model(tmp_path)
    towers.load_state_dict(best)
    towers[0](IDS)
    assert not caplog.records


TRAINER = """
import json, os, time, torch
from fleetps import fleet

model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True), torch.nn.Linear(2, 1))
strategy = fleet.DistributedStrategy(max_pending=0, mode=os.environ["MODE"], k_steps=5)
optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.01), strategy)
for _ in range(30):
    optimizer.minimize((model(torch.arange(5)) - 3).square().mean())
print(json.dumps(model(torch.arange(5)).tolist()), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.parametrize("catch_up", ["refresh", "state_dict", None])
def test_a_rank_that_only_evaluates_catches_up_alone(
    catch_up, mode, processes, monkeypatch, caplog
):
    variables = {"WORLD_SIZE": "2", "FLEETPS_ENDPOINTS": ",".join(processes.serve(2))}
    for name, value in (variables | {"RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1)).eval()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.01), exact(mode=mode))
    other = processes.python("-c", TRAINER, RANK=0, MODE=mode, **variables)
    wait_until(lambda: "]]" in other.output, "the other worker has trained")
    if catch_up:
        getattr(fleet if catch_up == "refresh" else model, catch_up)()
    with torch.no_grad():
        is_current = torch.allclose(model(IDS), torch.tensor(json.loads(other.output)))
    assert (is_current, optimizer.global_step > 0) == (bool(catch_up),) * 2
    is_mixed = not catch_up and mode == "async"  # In geo mode the rows are as old as the rest.
    assert ("Call fleet.refresh() before evaluating" in caplog.text) == is_mixed
    if catch_up:
        assert torch.equal(model[0].weight, model[0](IDS))


def test_a_state_dict_has_every_push():
    model, (batch,) = Net(), batches(1)
    oracle = copy.deepcopy(model)
    fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1)).minimize(model(batch))
    plain_step(oracle(batch), optim.SGD(oracle.parameters(), 0.1))
    assert not torch.equal(model.out.weight, oracle.out.weight)
    assert_same(model, oracle)


@pytest.mark.parametrize("during", ["a forward pass", "an edit", "a step's hook"])
def test_a_state_dict_leaves_weights_that_are_in_use(during):
    model, (batch,) = Net(), batches(1)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1))
    optimizer.minimize(model(batch))
    before, seen = model.out.weight.detach().clone(), []
    if during == "a forward pass":
        loss = model(batch)
        seen.append(model.state_dict()["out.weight"].clone())
        loss.backward()
    elif during == "an edit":
        model.hidden.bias.data += 1
        seen.append(model.state_dict()["out.weight"].clone())
    else:
        optimizer.step(lambda: seen.append(model.state_dict()["out.weight"].clone()))
    assert torch.equal(seen[0], before)


def test_sync_workers_that_each_make_an_edit_make_it_once(processes):
    script = """
import time, torch
from fleetps import fleet

table = torch.nn.Embedding.from_pretrained(torch.zeros(6, 1), freeze=False, sparse=True)
sgd = torch.optim.SGD(table.parameters(), 1, maximize=True)
optimizer = fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(mode="sync"))
for _ in range(3):
    optimizer.minimize(table(torch.arange(6)).sum())
    time.sleep(0.3 * fleet.worker_index())  # The first worker sends its edit meanwhile.
    table.weight.data.mul_(10)
fleet.barrier_worker()
print(table.weight.unique().tolist(), table(torch.arange(6)).unique().tolist())
"""
    for worker in processes.workers(2, processes.serve(2), "-c", script):
        assert worker.finish().endswith("[1110.0] [1110.0]\n")


@pytest.mark.parametrize("has_rows", [False, True])
@pytest.mark.parametrize("form", ["state_dict", "plain dict", "pickle"])
def test_saved_weights_beside_an_empty_table_warn_at_the_first_lookup(form, has_rows, caplog):
    trainer(model := named_model())()
    rows, state, pickled = model[0].export(), model.state_dict(), pickle.dumps(model)
    fleet.stop_worker()
    fleet.init()
    model = pickle.loads(pickled) if form == "pickle" else named_model()
    if form != "pickle":
        model.load_state_dict(state if form == "state_dict" else dict(state))
    if has_rows:
        model[0].assign(*rows)
    model(IDS), model(IDS)
    assert len(caplog.records) == caplog.text.count("table 'user' is empty") == (not has_rows)


def test_an_older_pickle_of_the_running_model_warns(caplog):
    (step := trainer(model := named_model()))()
    pickled = pickle.dumps(model)
    step()
    pickle.loads(pickled)(IDS)
    assert "table 'user' has only its latest rows" in caplog.text


@pytest.mark.parametrize("read", ["state_dict", "ranking"])
def test_a_rank_that_only_evaluates_tables_reads_their_trained_weight(read, processes, monkeypatch):
    variables = {"WORLD_SIZE": "2", "FLEETPS_ENDPOINTS": ",".join(processes.serve(1))}
    for name, value in (variables | {"RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True))
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.01), exact())
    rank = torch.no_grad()(lambda: model(IDS) @ model[0].weight.T)
    rank()
    script = TRAINER.replace(", torch.nn.Linear(2, 1)", "")
    other = processes.python("-c", script, RANK=0, MODE="async", **variables)
    wait_until(lambda: "]]" in other.output, "the other worker has trained")
    trained = torch.tensor(json.loads(other.output))
    if read == "ranking":
        torch.testing.assert_close(rank(), trained @ trained.T)
    else:
        assert torch.equal(model.state_dict()["0.weight"], trained)
        assert optimizer.global_step == 30


def test_sync_workers_that_each_load_changed_weights_change_them_once(processes):
    script = """
import time, torch
from fleetps import fleet

table = torch.nn.Embedding.from_pretrained(torch.zeros(6, 1), freeze=False, sparse=True)
model = torch.nn.ParameterList([table, torch.zeros(1)])
sgd = torch.optim.SGD(model.parameters(), 1, momentum=1e-30, maximize=True)
optimizer = fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(mode="sync"))
for _ in range(3):
    optimizer.minimize(table(torch.arange(6)).sum() + model[1].sum())
    time.sleep(0.2 * fleet.worker_index())  # The first worker loads and pushes meanwhile.
    model.load_state_dict({key: 10 * value for key, value in model.state_dict().items()})
optimizer.state[model[1]]["momentum_buffer"] *= 2
fleet.barrier_worker()
print(table(torch.arange(6)).unique().tolist(), model[1].tolist())
"""
    for worker in processes.workers(2, processes.serve(2), "-c", script):
        assert worker.finish().endswith("[1110.0] [1110.0]\n")
        assert "an edit that each makes may count several times" in worker.output
