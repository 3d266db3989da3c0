"""float16 and bfloat16 models, against plain torch stepping a float32 copy of them."""

import contextlib
import copy

import pytest
import torch
from gpus import GPU, without_the_module
from support import Net, batches, exact
from torch import nn, optim

import fleetps
from fleetps import fleet

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("kernels", "fallback"))]
)
def where(request):
    """The CPU, a GPU with the CUDA module, and one without it."""
    with without_the_module() if request.param == "fallback" else contextlib.nullcontext():
        yield "cpu" if request.param == "cpu" else GPU


def geo():
    return fleet.DistributedStrategy(mode="geo", k_steps=3)


def on_servers(optimizer):
    """The float32 values of the optimizer's dense parameters."""
    fleet.barrier_worker()
    return optimizer._machine.plan.dense[0].read(0).cpu()


class Masters:
    """Mixed precision by hand: the model computes, and the optimizer steps float32 copies."""

    def __init__(self, model, kind, **options):
        self.model = model
        self.masters = [p.detach().to("cpu", torch.float32, copy=True) for p in model.parameters()]
        self.optimizer = kind(self.masters, **options)

    def minimize(self, loss):
        gradients = torch.autograd.grad(loss, list(self.model.parameters()))
        for master, gradient in zip(self.masters, gradients, strict=True):
            master.grad = gradient.to(master)
        self.optimizer.step()
        for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
            parameter.data.copy_(master)


@pytest.mark.parametrize(
    ("dtype", "kind", "strategy"),
    [
        (torch.float16, optim.Adam, exact),
        (torch.bfloat16, optim.Adagrad, fleet.DistributeTranspilerConfig),
        (torch.float16, optim.Adam, geo),
        (torch.bfloat16, optim.Adagrad, geo),
        (torch.float16, optim.NAdam, exact),
        (torch.bfloat16, optim.NAdam, geo),
    ],
)
def test_each_mode_steps_in_float32_and_resumes_its_state_unrounded(where, dtype, kind, strategy):
    fleet.init(servers=2)
    model = Net(sparse=False).to(where, dtype)
    model.out.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    oracle = Masters(copy.deepcopy(model), kind, lr=1e-4)
    optimizer = fleet.distributed_optimizer(kind(model.parameters(), lr=1e-4), strategy())
    for step, batch in enumerate(batches(7)):
        batch = [part.to(where) for part in batch]
        optimizer.minimize(model(batch))
        oracle.minimize(oracle.model(batch))
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    wanted = nn.utils.parameters_to_vector(oracle.masters)
    torch.testing.assert_close(on_servers(optimizer), wanted, rtol=0, atol=2e-6)
    state, wanted = optimizer.state_dict()["state"][1], oracle.optimizer.state_dict()["state"][1]
    for name in wanted.keys() & {"sum", "exp_avg_sq"}:
        torch.testing.assert_close(state[name].cpu(), wanted[name], rtol=2e-3, atol=1e-12)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "strategy", [exact, geo, lambda: fleet.DistributedStrategy(lookahead=True)]
)
def test_steps_too_small_to_see_add_up_and_an_edit_rounds_no_neighbour(where, dtype, strategy):
    weight = nn.Parameter(torch.ones(3, dtype=dtype, device=where))
    optimizer = fleet.distributed_optimizer(optim.SGD([weight], 2**-14), strategy())
    for step in range(4):
        optimizer.minimize(weight.sum())
        if step == 1:
            fleet.barrier_worker()
            weight.data[0].fill_(2)
    assert on_servers(optimizer).tolist() == [2 - 2**-13, 1 - 2**-12, 1 - 2**-12]
    assert weight.tolist() == [2, 1, 1]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("strategy", [exact, geo])
def test_tables_give_the_models_dtype_and_sum_gradients_in_float32(where, dtype, strategy):
    stock = nn.Embedding.from_pretrained(torch.ones(2, 3), freeze=False, sparse=True)
    bags = fleetps.SparseEmbeddingBag("half", 3, init_scale=0)
    model = nn.ModuleList([stock, bags]).to(where, dtype)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 2**-20), strategy())
    ids = torch.ones(1, 4097, dtype=torch.int64)  # Neither type can count so far.
    for _ in range(2):
        rows, pooled = stock(ids), bags(ids, None, torch.ones(ids.shape, dtype=dtype))
        assert rows.dtype == pooled.dtype == dtype
        optimizer.minimize(rows.sum() + pooled.sum())
        model.state_dict()  # It rounds the stock embedding's copy, and must send nothing back.
    moved = 2 * 4097 * 2**-20
    assert bags.export()[1].tolist() == [[-moved] * 3]
    held = torch.empty(1, 3)
    stock._fleetps_table.source.read(torch.tensor([1]), 0, held)
    assert held.tolist() == [[1 - moved] * 3]
    fleet.stop_worker()
    assert torch.equal(stock.weight[1].cpu(), held[0].to(dtype))


@pytest.mark.parametrize("strategy", [exact, geo])
def test_grad_scaler_keeps_a_gradient_that_float16_cannot_hold(where, strategy):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.float16, device=where))
    optimizer = fleet.distributed_optimizer(optim.SGD([weight], 1.0), strategy())
    scaler = torch.amp.GradScaler(where, init_scale=2**16)
    scaler.scale(weight.float().sum() * 2**-30).backward()
    scaler.step(optimizer)
    assert weight.grad.dtype is torch.float16
    assert on_servers(optimizer).tolist() == [-(2**-30)]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_nan_from_an_optimizer_on_the_worker_is_named_and_changes_no_weight(where, dtype):
    weight = nn.Parameter(torch.full((3,), 5.0, dtype=dtype, device=where))
    optimizer = fleet.distributed_optimizer(optim.NAdam([weight], 0.1, eps=0), exact())
    with pytest.raises(fleetps.NonFiniteGradientError, match=r"has nan at \[2\]"):
        optimizer.minimize(weight[:2].sum())  # The last weight's update is 0 / 0.
    assert on_servers(optimizer).tolist() == [5, 5, 5]


def test_a_closure_sees_the_model_in_its_own_dtype():
    layer, inputs = nn.Linear(3, 1).bfloat16(), torch.randn(20, 3).bfloat16()
    optimizer = fleet.distributed_optimizer(optim.LBFGS(layer.parameters(), max_iter=5), exact())

    def closure():
        optimizer.zero_grad()
        loss = (layer(inputs).float() - inputs[:, :1]).square().mean()
        loss.backward()
        return loss

    assert optimizer.step(closure) > 20 * closure()
