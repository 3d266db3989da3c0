"""A model on a GPU trains as plain torch does on the CPU."""

import copy
import math

import pytest
import torch
from gpus import GPU, counting_waits, implementation  # noqa: F401
from support import Net, batches, exact, plain_step
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import fleetps
from fleetps import ConfigurationError, FleetError, NonFiniteGradientError, fleet
from fleetps.ops import transfer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("implementation")]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_device=False)


def pair(sparse=True):
    oracle = Net(sparse)
    return copy.deepcopy(oracle).to(GPU), oracle


def moved(batch, ids_on=GPU):
    return batch[0].to(ids_on), batch[1].to(GPU)


def geo():
    return fleet.DistributedStrategy(mode="geo", k_steps=3)


@pytest.mark.parametrize(
    ("kind", "strategy", "ids_on"),
    [
        (optim.Adagrad, exact, "cpu"),
        (optim.Adagrad, fleet.DistributeTranspilerConfig, GPU),
        (optim.Adagrad, geo, GPU),
        (optim.NAdam, exact, GPU),
    ],
)
def test_each_mode_follows_plain_torch_through_a_load_and_an_edit(kind, strategy, ids_on):
    fleet.init(servers=2)
    model, oracle = pair(sparse=kind is optim.Adagrad)
    model.out.bias.requires_grad = oracle.out.bias.requires_grad = False
    optimizer = fleet.distributed_optimizer(kind(model.parameters(), lr=0.05), strategy())
    plain, start = kind(oracle.parameters(), lr=0.05), copy.deepcopy(oracle.state_dict())
    for step, batch in enumerate(batches(8), 1):
        optimizer.minimize(model(moved(batch, ids_on)))
        plain_step(oracle(batch), plain)
        assert_close(model.state_dict(), oracle.state_dict())
        for each in (model, oracle):
            if step == 2:
                each.load_state_dict(start)
            if step == 5:
                each.hidden.weight.data[0].fill_(0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    fleet.stop_worker()
    assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("inputs_on", ["cpu", GPU])
@pytest.mark.parametrize("module_on", ["cpu", GPU])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_take_ids_offsets_and_weights_on_either_device(mode, module_on, inputs_on):
    oracle = nn.EmbeddingBag(9, 7, mode=mode, padding_idx=0)
    bags = fleetps.SparseEmbeddingBag("bags", 7, mode=mode, padding_idx=0).to(module_on)
    bags.assign(torch.arange(9, device=inputs_on), oracle.weight.to(inputs_on))
    optimizer = fleet.distributed_optimizer(optim.SGD(bags.parameters(), 0.1), exact())
    for learns_weights in (False, True):
        ids, offsets = torch.randint(9, (30,)), torch.tensor([0, 4, 4, 25])
        weights = [torch.linspace(-1, 1, 30).requires_grad_(learns_weights) for _ in range(2)]
        mine, theirs = (weights[0].to(inputs_on), weights[1]) if mode == "sum" else (None, None)
        pooled = bags(ids.to(inputs_on), offsets.to(inputs_on), mine)
        assert pooled.device.type == module_on
        optimizer.minimize(pooled.square().sum())
        plain_step(oracle(ids, offsets, theirs).square().sum(), optim.SGD(oracle.parameters(), 0.1))
        assert_close(weights[0].grad, weights[1].grad)
    assert_close(bags.export()[1], oracle.weight)


def test_accumulation_clipping_and_zeroed_gradients():
    oracle = Net(sparse=False)
    model = copy.deepcopy(oracle).to(GPU)
    model.table.sparse = True
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    plain = optim.SGD(oracle.parameters(), 0.1)
    for each, its_optimizer, move in [(model, optimizer, moved), (oracle, plain, tuple)]:
        for seed in range(3):
            for batch in batches(2, seed):
                each(move(batch)).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.3)
            its_optimizer.step()
            its_optimizer.zero_grad(set_to_none=False)
    assert_close(model.state_dict(), oracle.state_dict())


def test_a_stock_weight_is_read_edited_and_trained_whole():
    oracle = Net(sparse=False)
    model = copy.deepcopy(oracle).to(GPU)
    strategy, seen = exact(remote_embeddings="all"), []
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), strategy)
    plain = optim.SGD(oracle.parameters(), 0.1)
    for each, its_optimizer, move in [(model, optimizer, moved), (oracle, plain, tuple)]:
        weight = each.table.weight
        for step, batch in enumerate(batches(4)):
            (each(move(batch)) + (weight.square().mean() if step % 2 else 0)).backward()
            weight.grad[:3] = 0
            weight.grad = weight.grad / 2
            its_optimizer.step()
            its_optimizer.zero_grad()
            weight.data[step:].mul_(0.9)
        seen.append((weight.detach().cpu(), each.table(torch.arange(Net.ROWS).to(weight.device))))
    assert_close(*seen)


def test_a_cleared_gradient_touches_no_row():
    table = fleetps.SparseEmbedding("cleared", 2).to(GPU)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 0.1), exact())
    table(torch.tensor([4])).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert table.num_rows() == 0


def test_a_nonfinite_gradient_is_named_even_if_it_arose_after_backward():
    model, oracle = pair()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    with pytest.raises(NonFiniteGradientError, match=r"'hidden.bias' has inf at \[1\]"):
        optimizer.minimize(model.out.weight.sum() + model.hidden.bias[1] * math.inf)
    model.table(torch.tensor([31, 7])).sum().backward()
    model.table.weight.grad.data[7, 2].fill_(math.nan)
    with pytest.raises(NonFiniteGradientError, match=r"'table.weight' has nan at id 7, column 2"):
        optimizer.step()
    fleet.barrier_worker()
    assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("strategy", [exact, geo])
def test_grad_scaler_skips_a_step_that_overflows(strategy):
    model, oracle = pair()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), strategy())
    scaler = torch.amp.GradScaler(GPU, init_scale=1024)
    for step, batch in enumerate(batches(4)):
        scaler.scale(model(moved(batch)) * (1e38 if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step != 2:
            plain_step(oracle(batch), optim.SGD(oracle.parameters(), 0.1))
    assert (scaler.get_scale(), optimizer.global_step) == (512, 3)
    assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.parametrize(("ids_on", "each_step"), [("cpu", 1), (GPU, 3)])
def test_a_step_waits_for_the_gpu_once_and_once_more_for_each_tensor_of_ids_on_it(
    ids_on, each_step
):
    fleet.init(servers=2)
    model = nn.ModuleList([Net(), fleetps.SparseEmbeddingBag("waits", 4)]).to(GPU)
    net, bags = model
    groups = [{"params": net.hidden.parameters()}, {"params": net.out.parameters()}]
    groups.append({"params": [net.table.weight, *bags.parameters()]})
    optimizer = fleet.distributed_optimizer(optim.Adam(groups))
    scaler, data = torch.amp.GradScaler(GPU), [(b[0], *moved(b, ids_on)) for b in batches(6)]

    def train(some):
        for _, ids, targets in fleet.prefetch(some, lambda b: {net.table: b[0], bags: b[0]}):
            loss = net((ids, targets)) + bags(ids, None, torch.ones(ids.shape)).sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    train(data[:2])  # A stock embedding's first lookup checks the local copy.
    with counting_waits() as waits:
        train(data[2:])
    assert len(waits) == 4 * each_step


@pytest.mark.parametrize("kind", [optim.SGD, optim.NAdam])
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_on_the_gpu_refuses_a_gradient_on_the_cpu(kind, unscales):
    left = fleetps.SparseEmbedding("left", 2) if kind is optim.SGD else nn.Embedding(3, 2)
    out, scaler = nn.Linear(2, 1).to(GPU), torch.amp.GradScaler(GPU)
    groups = [{"params": module.parameters()} for module in (out, left)]
    optimizer = fleet.distributed_optimizer(kind(groups))
    scaler.scale(out(left(torch.tensor([1])).to(GPU)).sum()).backward()
    if unscales:
        scaler.unscale_(optimizer)
    with pytest.raises(ConfigurationError, match=r"(left|weight).* on the CPU.*Move its module"):
        scaler.step(optimizer)
    assert optimizer.global_step == 0


def numbered_tables(count):
    """Each table's row for an id below 20 is that id, and stays so."""
    tables = nn.ModuleList(fleetps.SparseEmbedding(f"slot {i}", 1) for i in range(count)).to(GPU)
    for table in tables:
        table.assign(torch.arange(20), torch.arange(20.0)[:, None])
    return tables, fleet.distributed_optimizer(optim.SGD(tables.parameters(), 0), exact())


@pytest.mark.parametrize("prefetches", [False, True])
def test_tables_that_read_slices_of_one_tensor_of_ids_share_one_wait(prefetches):
    (tables, optimizer), found = numbered_tables(5), []
    wanted = torch.randint(20, (3, 8, 5))
    data = [ids.to(GPU) for ids in wanted]
    if prefetches:
        data = fleet.prefetch(data, lambda ids: dict(zip(tables, ids.unbind(1), strict=True)))
    with counting_waits() as waits:
        for ids in data:
            found.append(torch.cat([table(ids[:, i]) for i, table in enumerate(tables)], 1))
            optimizer.minimize(found[-1].sum())
    assert len(waits) == 3 * (2 + prefetches)
    assert_close(torch.stack(found), wanted.float())


@pytest.mark.parametrize(("ids_on", "each_step"), [("cpu", 1), (GPU, 3)])
def test_learned_lookups_share_their_uploads_and_follow_plain_torch(monkeypatch, ids_on, each_step):
    class Tables(nn.ModuleList):
        def forward(self, ids):
            return torch.cat([table(ids[:, i]) for i, table in enumerate(self)], 1).sin().sum()

    fleet.init(servers=2)
    oracle = Tables(nn.Embedding(20, 3, sparse=True) for _ in range(5))
    model, plain = copy.deepcopy(oracle).to(GPU), optim.SGD(oracle.parameters(), 0.1)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    uploads, upload = [], transfer._upload
    monkeypatch.setattr(transfer, "_upload", lambda t, gpu: uploads.append(t) or upload(t, gpu))
    for ids in torch.randint(20, (5, 8, 5)):
        plain_step(oracle(ids), plain)
        ids = ids.to(ids_on)
        uploads.clear()
        with counting_waits() as waits:
            optimizer.minimize(model(ids))
    assert ([each.dtype for each in uploads], len(waits)) == (
        [torch.float32, torch.int32],
        each_step,
    )
    assert_close(model.state_dict(), oracle.state_dict())


def test_a_copy_of_ids_is_not_used_after_they_may_have_changed():
    (a, b, c), optimizer = numbered_tables(3)
    ids = torch.zeros(1, 3, dtype=torch.int64, device=GPU)

    def read(table):
        return table(ids[:, 1]).item()

    assert read(a) == 0
    ids.fill_(1)
    assert read(b) == read(a) == 1
    for unseen in (2, 3, 4):  # The same table again, as in a decoder's loop.
        ids.data.fill_(unseen)
        assert read(a) == unseen
    assert read(b) == 4
    optimizer.step()
    ids.data.fill_(5)
    assert read(c) == 5
    with torch.no_grad():
        ids.data.fill_(6)
        assert read(a) == 6
    with torch.inference_mode():
        ids = ids + 1
    assert read(b) == 7


def test_a_batch_cut_from_a_data_set_of_ids_is_copied_alone(monkeypatch):
    (table,), _ = numbered_tables(1)
    sizes, to_host = [], transfer.to_host
    monkeypatch.setattr(transfer, "to_host", lambda t: sizes.append(t.numel()) or to_host(t))
    table(torch.zeros(1000, 4, dtype=torch.int64, device=GPU)[7])
    assert sizes == [4]


@pytest.mark.parametrize("kind", [fleetps.SparseEmbedding, fleetps.SparseEmbeddingBag])
def test_positions_cross_the_bus_once(monkeypatch, kind):
    table, dtypes, upload = kind("once", 2, init_scale=0).to(GPU), [], transfer._upload
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    monkeypatch.setattr(
        transfer, "_upload", lambda t, gpu: dtypes.append(t.dtype) or upload(t, gpu)
    )
    optimizer.minimize(table(torch.tensor([[3], [5], [3]])).sum())
    assert dtypes.count(torch.int32) == 1
    assert table.export()[1].tolist() == [[-2, -2], [-1, -1]]


@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_a_loaded_step_count_lies_where_the_group_wants_it(tmp_path, option):
    for device, is_on in [("cpu", False), (GPU, True), (GPU, False)]:
        fleet.init(servers=1)
        weights = nn.Parameter(torch.zeros(2, device=device))
        adam = optim.Adam([weights])
        adam.param_groups[0][option] = is_on
        optimizer = fleet.distributed_optimizer(adam, geo())
        if device == "cpu":
            optimizer.minimize(weights.sum())
        else:
            fleet.load_model(tmp_path)
        step = adam.state[weights]["step"]
        assert (step.item(), step.device.type) == (1, GPU if is_on else "cpu")
        fleet.save_persistables(tmp_path)
        fleet.stop_worker()


def test_a_model_may_be_split_between_the_gpu_and_the_cpu():
    oracle = Net()
    model = copy.deepcopy(oracle)
    model.hidden.to(GPU)
    model.hidden.register_forward_pre_hook(lambda _, inputs: inputs[0].to(GPU))
    model.hidden.register_forward_hook(lambda *call: call[-1].cpu())
    with pytest.raises(ConfigurationError, match="a group of its own"):
        fleet.distributed_optimizer(optim.SGD(model.parameters()))
    groups = [{"params": module.parameters()} for module in model.children()]
    optimizer = fleet.distributed_optimizer(optim.SGD(groups, 0.1), exact())
    for batch in batches(3):
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), optim.SGD(oracle.parameters(), 0.1))
    assert_close(model.state_dict(), oracle.state_dict())


def test_the_gpu_may_be_torchs_default_device():
    with torch.device(GPU):
        rows, bags = (
            fleetps.SparseEmbedding("t", 2, init_scale=0),
            nn.EmbeddingBag(3, 2, sparse=True),
        )
        start = bags.weight.detach().clone()
        both = [*rows.parameters(), *bags.parameters()]
        optimizer = fleet.distributed_optimizer(optim.SGD(both, 1.0), exact())
        ids = torch.tensor([[2, 2]])
        for _ in fleet.prefetch([ids], lambda batch: {rows: batch}):
            for _ in range(2):
                (rows(ids).sum() + bags(ids).sum()).backward()
            optimizer.step()
        assert rows(ids).device.type == GPU
        assert rows.export()[1].tolist() == [[-4, -4]]
        assert_close(bags.state_dict()["weight"][2], start[2] - 2)


def test_a_bad_id_or_a_late_move_is_an_ordinary_error():
    model, _ = pair()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters()))
    with pytest.raises(IndexError, match="id 40 is outside the 40 rows"):
        model.table(torch.tensor([40], device=GPU))
    model.cpu()
    with pytest.raises(FleetError, match=r"'table.weight' became .* on cpu"):
        model.table(torch.tensor([1]))
    with pytest.raises(ConfigurationError, match=r"'hidden.weight' became .* on cpu"):
        optimizer.step()


def test_slices_of_a_prefetched_batch_share_one_copy_of_its_rows(monkeypatch):
    oracle = nn.Embedding(Net.ROWS, 5)
    table = fleetps.SparseEmbedding("sliced", 5).to(GPU)
    table.assign(torch.arange(Net.ROWS), oracle.weight)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 0.1), exact())
    uploads, upload = [], transfer._upload
    monkeypatch.setattr(transfer, "_upload", lambda *call: uploads.append(call[0]) or upload(*call))

    def loss_of(module, ids):
        second = checkpoint(module, ids[:, 1], use_reentrant=False)
        return (module(ids[:, 0]) * second).sum()

    data = [ids for ids, _ in batches(3)]
    for ids in fleet.prefetch(data, lambda ids: {table: ids}):
        optimizer.minimize(loss_of(table, ids))
        plain_step(loss_of(oracle, ids), optim.SGD(oracle.parameters(), 0.1))
    assert_close(table.export()[1], oracle.weight)
    rows = [len(tensor) for tensor in uploads if tensor.is_floating_point()]
    assert rows == [len(ids.unique()) for ids in data]


@pytest.mark.parametrize("strategy", [exact, geo])
def test_a_checkpoint_of_a_half_model_on_the_gpu_resumes_exactly(tmp_path, strategy):
    def train(data, load=False):
        fleet.init(servers=1)
        torch.manual_seed(0)
        model = Net().to(GPU, torch.float16)
        optimizer = fleet.distributed_optimizer(optim.Adam(model.parameters(), 1e-3), strategy())
        if load:
            fleet.load_model(tmp_path)
        for batch in data:
            optimizer.minimize(model(moved(batch)))
        fleet.save_persistables(tmp_path)
        fleet.stop_worker()
        return model.state_dict()

    wanted = train(batches(6))
    train(batches(6)[:3])
    torch.testing.assert_close(train(batches(6)[3:], load=True), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("freezes", [False, True])
def test_the_last_replys_weights_are_on_their_way_before_a_step_waits(monkeypatch, freezes):
    fleet.init(servers=2)
    models, sizes, upload = pair(), [], transfer._upload
    for model in models:
        model.hidden.bias.requires_grad = not freezes
    mine, theirs = (fleet.distributed_optimizer(optim.SGD(m.parameters(), 0.1)) for m in models)
    leave, wanted = transfer.Download.__exit__, 120 - 7 * freezes
    monkeypatch.setattr(transfer, "_upload", lambda t, gpu: sizes.append(len(t)) or upload(t, gpu))
    monkeypatch.setattr(transfer.Download, "__exit__", lambda *c: sizes.append("wait") or leave(*c))
    for step, batch in enumerate(batches(4)):
        # The lookup's reply comes after the last push's, so by the step that one is here.
        models[0](moved(batch, "cpu")).backward()
        sizes.clear()
        mine.step()
        mine.zero_grad()
        assert sizes == ([wanted, "wait"] if step else ["wait"])
        theirs.minimize(models[1](batch))
        assert_close(*(list(model.out.parameters()) for model in models))
