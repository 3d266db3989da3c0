"""A stock table's `.weight` is the table: reads, losses and edits give plain torch's result."""

import copy
import io
import signal

import internals
import numpy as np
import pytest
import safetensors.torch
import torch
from support import Net, batches, exact, like_torch, plain_step
from torch import nn, optim
from torch.nn import functional

from fleetps import ConfigurationError, FleetError, fleet

SETUPS = {
    "sparse": (True, {}),
    "all": (False, {"remote_embeddings": "all"}),
    "sync": (True, {"mode": "sync"}),
    "geo": (True, {"mode": "geo", "k_steps": 2}),
}
IDS = torch.tensor([3, 39, 3, 0])


@pytest.fixture(autouse=True)
def two_servers():
    fleet.init(servers=2)


@pytest.fixture(params=SETUPS)
def compare(request):
    """Trains `Net` with `each_step(model, batch)`, which may return the loss and an observation."""
    sparse, strategy = SETUPS[request.param]

    def run(each_step, rule=lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.1)):
        def script(wrap):
            model, seen = Net(sparse), []
            optimizer = wrap(rule(model.parameters()))
            for batch in batches(5):
                loss, observed = each_step(model, batch)
                plain_step(model(batch) if loss is None else loss, optimizer)
                seen.append(observed)
            return seen, model.state_dict()

        like_torch(script, **strategy)

    return run


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "ranking": lambda m: (m.table(IDS) @ m.table.weight.T).detach(),
    "index": lambda m: m.table.weight[IDS].detach(),
    "cdist": lambda m: torch.cdist(m.table.weight, m.table.weight[:3].detach() + 1).detach(),
    "data": lambda m: m.table.weight.data.clone(),
    "vector": lambda m: nn.utils.parameters_to_vector(m.parameters()).detach(),
    "foreach": lambda m: torch._foreach_mul([p.detach() for p in m.parameters()], 2),
    "numpy": lambda m: m.table.weight.detach().numpy().copy(),
    "asarray": lambda m: np.asarray(m.table.weight.data) + 0,
    "tolist": lambda m: m.table.weight.tolist(),
    "format": lambda m: float(f"{m.table.weight.data[3, 0]:.6f}"),
    "elements": lambda m: torch.tensor([m.table.weight.data[3, 0], m.table.weight.data[39, 1]]),
    "iteration": lambda m: [row.sum().item() for row in m.table.weight],
    "deepcopy": lambda m: copy.deepcopy(m.table.weight),
    "pickle": lambda m: reloaded([m.table.weight, m.table.weight[2:4].detach()]),
    "safetensors": lambda m: safetensors.torch.load(safetensors.torch.save(m.state_dict())),
    "from_pretrained": lambda m: nn.Embedding.from_pretrained(m.table.weight)(IDS),
    "parameter": lambda m: copy.deepcopy(nn.Embedding(40, 5, _weight=m.table.weight.data))(IDS),
    "constructor": lambda m: torch.as_tensor(m.table.weight, dtype=torch.float64).detach(),
    "inference": lambda m: torch.inference_mode()(lambda: m.table.weight.data[1:].sum(0))(),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_gives_the_trained_rows(read, compare):
    compare(lambda model, batch: (None, READS[read](model)))


def test_tensors_that_share_the_weights_memory_follow_it():
    def script(wrap):
        model, seen = Net(), []
        optimizer = wrap(optim.SGD(model.parameters(), 0.1))
        weight = model.table.weight
        held = weight.data, weight.detach().T[1], model.state_dict()["table.weight"]
        for batch in batches(6):
            plain_step(model(batch), optimizer)
            seen.append(held[len(seen) % 3].clone())
            held[len(seen) % 3].mul_(0.9)
        return seen, model.state_dict()

    like_torch(script)


@pytest.mark.parametrize("average", [None, optim.swa_utils.get_ema_multi_avg_fn(0.5)])
def test_an_averaged_model_averages_the_trained_rows(average):
    def script(wrap):
        model = Net()
        optimizer = wrap(optim.SGD(model.parameters(), 0.1))
        averaged = optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
        for batch in batches(4):
            plain_step(model(batch), optimizer)
            averaged.update_parameters(model)
        return averaged.state_dict()

    like_torch(script)


def test_copies_and_printed_weights_are_ordinary():
    model = Net()
    fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1)).minimize(model(batches(1)[0]))
    weight = model.table.weight
    assert repr(weight) == repr(nn.Parameter(model.table(torch.arange(Net.ROWS)).detach()))
    assert type(copy.deepcopy(weight)) is type(reloaded(weight)) is nn.Parameter
    for made in (copy.deepcopy(model.state_dict()), reloaded(model.state_dict())):
        assert {type(tensor) for tensor in made.values()} == {torch.Tensor}


def test_a_model_that_leaves_its_weight_alone_sends_nothing_more():
    model = Net()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    kept, sent = model.state_dict(), []
    for batch in batches(5):
        weight = model.table.weight
        assert (weight.shape, weight.device, len(weight)) == ((40, 5), torch.device("cpu"), 40)
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        sent.append(internals.requests_sent())
    assert np.diff(sent).tolist() == [2] * 4, kept.keys()


def test_a_read_fetches_only_the_rows_that_changed(monkeypatch):
    table = nn.Embedding(5000, 4, sparse=True)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    optimizer.minimize(table(torch.arange(100)).sum())
    table.weight.sum()
    fetched = internals.count_fetched_rows(monkeypatch)
    for ids in ([7, 8], [8, 4000]):
        optimizer.minimize(table(torch.tensor(ids)).sum())
    assert torch.equal(table.weight, table(torch.arange(5000)))
    fleet.barrier_worker()
    table.weight.sum()
    assert sum(fetched) == 3


def test_a_read_is_right_after_the_step_count_has_gone_back():
    def script(wrap):
        model = Net()
        optimizer = wrap(optim.Adagrad(model.parameters(), 0.1))
        untrained, seen = copy.deepcopy(optimizer.state_dict()), []
        for step, batch in enumerate(batches(9)):
            plain_step(model(batch), optimizer)
            if step in (2, 8):
                seen.append(model.table.weight.detach().clone())
            if step == 4:
                optimizer.load_state_dict(untrained)
        return seen

    like_torch(script)


SCRIPTED = torch.jit.CompilationUnit("def f(x):\n  return x.square().mean()\n").f
LOSSES = {
    "tied": lambda m, b: functional.cross_entropy(m.table(IDS) @ m.table.weight.T, IDS.flip(0)),
    "l2": lambda m, b: m(b) + sum(p.square().sum() for p in m.parameters()) / 50,
    "cat": lambda m, b: m(b) + torch.cat([m.table.weight, m.out.weight[:, :5]]).tanh().mean(),
    "index": lambda m, b: m.table.weight[b[0]].square().sum(),
    "embedding": lambda m, b: functional.embedding(b[0], m.table.weight, 3).square().sum(),
    "sparse": lambda m, b: functional.embedding(b[0], m.table.weight, -1, sparse=True).sin().sum(),
    "frequency": lambda m, b: functional.embedding(IDS, m.table.weight, None, None, 2, True).sum(),
    "bag": lambda m, b: functional.embedding_bag(b[0], m.table.weight, sparse=True).square().sum(),
    "script": lambda m, b: m(b) + SCRIPTED(*m.table.parameters()),
    "max": lambda m, b: functional.embedding_bag(b[0], m.table.weight, mode="max").square().sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_that_reads_the_weight_trains(loss, compare):
    compare(lambda model, batch: (LOSSES[loss](model, batch), None))


@pytest.mark.parametrize(
    "rule",
    [
        lambda p: optim.Adam(p, 0.05, eps=0.01, weight_decay=0.1),
        lambda p: optim.AdamW(p, 0.05, eps=0.01, amsgrad=True),
        lambda p: optim.SGD(p, 0.05, momentum=0.9, dampening=0.5),
    ],
)
def test_no_rule_is_lazy_on_a_dense_gradient(rule, compare):
    compare(lambda model, batch: (model(batch) + model.table.weight[0].sum(), None), rule)


def test_a_hidden_read_that_began_too_late_to_be_foreseen_is_reported(caplog):
    model = Net()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1))
    for step, batch in enumerate(batches(5)):
        optimizer.minimize(LOSSES["script"](model, batch) if step > 1 else model(batch))
    assert caplog.text.count("one step read old rows of 'table.weight'") == 1


def test_sparse_adam_refuses_a_dense_gradient():
    table = nn.Embedding(3, 2, sparse=True)
    optimizer = fleet.distributed_optimizer(optim.SparseAdam(table.parameters()))
    with pytest.raises(ConfigurationError, match="'weight' has a dense gradient"):
        optimizer.minimize(table.weight.sum())


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_a_bare_parameter_with_sparse_lookups_trains(rule):
    def script(wrap):
        rows = nn.Parameter(torch.randn(Net.ROWS, 3))
        optimizer = wrap(rule([rows], 0.1))
        for ids, _ in batches(4):
            plain_step(functional.embedding_bag(ids, rows, sparse=True).sin().sum(), optimizer)
        return rows.detach().clone()

    like_torch(script)


def test_a_weight_that_sparse_and_dense_modules_share_trains():
    def script(wrap):
        model = nn.ModuleList([nn.Embedding(40, 4, sparse=True), nn.Embedding(40, 4)])
        model.append(nn.Linear(4, 40))
        model[1].weight = model[2].weight = model[0].weight
        optimizer = wrap(optim.Adam(model.parameters(), 0.05))
        for ids, _ in batches(3):
            plain_step(model[2](model[0](ids) + model[1](ids // 2)).logsumexp(2).sum(), optimizer)
        return model.state_dict()

    like_torch(script)


def through_numpy(weight):
    weight.detach().numpy()[5] = 2


EDITS = {
    "renorm": lambda w: w.data.renorm_(2, 0, 1.5),
    "clamp": lambda w: torch.no_grad()(w.clamp_)(-1, 1),
    "row": lambda w: w.data[3].add_(1),
    "setitem": lambda w: w.data.__setitem__(IDS, 0.5),
    "rebind": lambda w: setattr(w, "data", functional.normalize(w.data)),
    "init": lambda w: nn.init.normal_(w),
    "out": lambda w: torch.mul(w.data, 0.9, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w.data], 0.9),
    "numpy": through_numpy,
    "inference": lambda w: torch.inference_mode()(lambda: w.data.mul_(0.9))(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts(edit, compare):
    def each_step(model, batch):
        EDITS[edit](model.table.weight)
        return None, model.table(IDS).detach()

    compare(each_step)


def test_a_perturbation_that_is_undone_before_the_step_never_reaches_the_servers(monkeypatch):
    writes = internals.count_written_rows(monkeypatch)

    def script(wrap):
        model, noise = Net(), torch.randn(Net.ROWS, 5)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1))
        writes.clear()
        for batch in batches(3):
            clean = model.table.weight.data.clone()
            model.table.weight.data += noise
            model(batch).backward()
            model.table.weight.data = clean
            plain_step(model(batch), optimizer)
        return model.state_dict()

    like_torch(script)
    assert writes == []


def test_an_edit_reaches_a_checkpoint_and_a_load_undoes_one(tmp_path):
    table = nn.Embedding(4, 1, sparse=True)
    fleet.distributed_optimizer(optim.SGD(table.parameters(), 0.1))
    table.weight.data.fill_(1)
    fleet.save_persistables(tmp_path)
    table.weight.data[2] = 5
    fleet.load_model(tmp_path)
    assert table.weight.unique().tolist() == table(torch.arange(4)).unique().tolist() == [1]


def test_an_edit_that_is_not_finite_is_refused():
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 0.1))
    table.weight.data[2, 1] = torch.inf
    with pytest.raises(FleetError, match=r"after an edit, 'weight' has inf at \[2, 1\]"):
        optimizer.step()
    table.weight.data[2, 1] = 0


@pytest.mark.parametrize("through", ["an array", "an earlier tensor"])
def test_an_edit_of_rows_that_were_out_of_date_is_refused_and_undone(through):
    given = torch.zeros(4, 1)
    table = nn.Embedding.from_pretrained(given, freeze=False, sparse=True)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    held = table.weight.detach().numpy() if through == "an array" else given
    optimizer.minimize(table(torch.arange(4)).sum())
    held += 5
    with pytest.raises(FleetError, match="did not have the trained rows"):
        table.state_dict()
    assert table.weight.unique().tolist() == [-1]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("norm_type", [1.0, 2.0, torch.inf])
def test_max_norm_rescales_the_rows_that_are_looked_up(setup, kind, norm_type):
    sparse, strategy = SETUPS[setup]

    def script(wrap):
        table = kind(Net.ROWS, 4, max_norm=1.0, norm_type=norm_type, sparse=sparse)
        optimizer, seen = wrap(optim.SGD(table.parameters(), 0.5)), []
        for step, (ids, _) in enumerate(batches(4)):
            if step == 2:
                table.weight.data.mul_(3)
            seen.append(table(ids))
            plain_step(seen[-1].sum(), optimizer)
        return seen, table.state_dict()

    like_torch(script, **strategy)


@pytest.mark.parametrize(
    ("each_step", "cause"),
    [
        (lambda model: model.table.weight.sum().item() * 0, "read after every step"),
        (lambda model: model.table.weight.sum(), "its gradient is dense"),
    ],
)
def test_a_slow_way_is_named_once(each_step, cause, caplog):
    model = Net()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1))
    for batch in batches(8):
        optimizer.minimize(model(batch) + each_step(model))
    (record,) = caplog.records
    assert "'table.weight' is slower" in record.message
    assert cause in record.message


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam])
def test_all_embeddings_train_as_sparse_ones_do(rule):
    results = []
    for sparse in (True, False):
        torch.manual_seed(0)
        model, strategy = Net(sparse), exact(remote_embeddings="all")
        optimizer = fleet.distributed_optimizer(
            rule(model.parameters(), 0.1, weight_decay=1), strategy
        )
        for batch in batches(3):
            optimizer.minimize(model(batch))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (lambda: nn.EmbeddingBag(40, 4, mode="max"), optim.Adam),
        (lambda: nn.Embedding(40, 4, scale_grad_by_freq=True), optim.Adam),
        (lambda: nn.Embedding(40, 4), optim.Adadelta),
    ],
)
def test_an_embedding_that_the_servers_cannot_train_stays_dense(build, rule):
    def script(wrap):
        table = build()
        optimizer = wrap(rule(table.parameters(), 0.1))
        for ids, _ in batches(3):
            plain_step(table(ids).square().sum(), optimizer)
        return table.state_dict()

    like_torch(script, remote_embeddings="all")


@pytest.mark.parametrize(
    ("rows", "remote_embeddings", "warns"),
    [(5000, "sparse", True), (5000, "all", False), (100, "sparse", False)],
)
def test_dense_embeddings_that_are_most_of_a_step_are_named(rows, remote_embeddings, warns, caplog):
    model = nn.Sequential(nn.Embedding(rows, 8), nn.Linear(8, 1))
    strategy = fleet.DistributedStrategy(remote_embeddings=remote_embeddings)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), strategy)
    for _ in range(3):
        optimizer.minimize(model(IDS).sum())
    assert caplog.text.count("such as '0.weight', are 100%") == len(caplog.records) == warns


def test_a_signal_handler_may_take_a_state_dict_while_the_weight_is_fetched(monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return getattr(*internals.FETCHING_A_WEIGHT)(*arguments)

    def script(wrap):
        model, seen = Net(), []
        optimizer, weight = wrap(optim.SGD(model.table.parameters(), 0.1)), model.table.weight
        signal.signal(signal.SIGUSR1, lambda *_: model.state_dict())
        monkeypatch.setattr(*internals.FETCHING_A_WEIGHT, interrupted)
        for batch in batches(4):
            plain_step(model(batch), optimizer)
            seen.append(weight.tolist())
        monkeypatch.undo()
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        return seen

    like_torch(script)


def test_a_tensor_that_takes_the_weights_dtype_or_shape_reads_no_rows(caplog):
    model = Net()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1))
    for batch in batches(6):
        weight = model.table.weight
        scale = torch.ones(1).type_as(weight).to(weight).expand_as(weight).mean()
        optimizer.minimize(model(batch) * scale)
    assert not caplog.records


def test_a_table_over_the_memory_of_another_is_refused():
    fleet.distributed_optimizer(optim.SGD((model := Net()).parameters(), 0.1))
    table = nn.Embedding.from_pretrained(model.table.weight.data, freeze=False, sparse=True)
    with pytest.raises(ConfigurationError, match=r"from a clone\(\) of that weight"):
        fleet.distributed_optimizer(optim.SGD(table.parameters(), 0.1))


def test_a_signal_handler_reads_the_trained_rows_while_a_lookup_waits(monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        with internals.POSTPONING_HANDLERS:
            signal.raise_signal(signal.SIGUSR1)
        return getattr(*internals.WAITING_FOR_A_REPLY)(*arguments)

    model, (batch,), seen = Net(), batches(1), []
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    optimizer.minimize(model(batch))
    earlier = signal.signal(signal.SIGUSR1, lambda *_: seen.append(next(model.parameters()) + 0))
    monkeypatch.setattr(*internals.WAITING_FOR_A_REPLY, interrupted)
    rows = model.table(torch.arange(Net.ROWS))
    signal.signal(signal.SIGUSR1, earlier)
    assert torch.equal(seen[0], rows)
