"""Stock sparse embeddings under a distributed optimizer."""

import copy

import pytest
import torch
from support import Net, assert_same, batches, exact, plain_step
from torch import nn, optim
from torch.nn import functional

from fleetps import ConfigurationError, FleetError, fleet

pytestmark = pytest.mark.usefixtures("servers")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Tied(nn.Module):
    """One weight behind three modules, which differ in class and in padding."""

    def __init__(self):
        super().__init__()
        self.plain = nn.Embedding(Net.ROWS, 4, padding_idx=-1, sparse=True)
        self.scaled = Scaled(Net.ROWS, 4, sparse=True)
        self.bag = nn.EmbeddingBag(Net.ROWS, 4, mode="mean", padding_idx=5, sparse=True)
        self.plain.weight = self.bag.weight = self.scaled.weight  # The padding row is not zero.
        self.out = nn.Linear(4, 1)

    def forward(self, batch):
        ids, targets = batch
        padded = functional.pad(ids, (0, 1), value=Net.ROWS - 1)
        pooled = self.plain(padded).sum(1) + self.scaled(ids[:, 0]) + self.bag(ids // 4)
        return (self.out(pooled.tanh()).squeeze(1) - targets).square().mean()


def wrap(model):
    return fleet.distributed_optimizer(optim.SGD(model.parameters(), lr=0.1), exact())


@pytest.mark.parametrize("build", [Net, Tied])
@pytest.mark.parametrize("backward_first", [False, True])
def test_the_reported_lines_work_with_a_loss_from_before_wrapping(build, backward_first):
    model, (first, *rest) = build(), batches(5)
    oracle = copy.deepcopy(model)
    total_loss = model(first) + model(rest[0])
    if backward_first:
        total_loss.backward()

    strategy = fleet.DistributeTranspilerConfig()
    strategy.sync_mode = False
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    optimizer = fleet.distributed_optimizer(optimizer, strategy)
    optimizer.minimize(0 * model.out.bias.sum() if backward_first else total_loss)

    table, *dense = oracle.parameters()
    references = optim.SparseAdam([table], lr=1e-2), optim.Adam(dense, lr=1e-2)
    plain_step(oracle(first) + oracle(rest[0]), *references)
    for batch in rest:
        fleet.barrier_worker()
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), *references)
    fleet.stop_worker()
    assert_same(model, oracle)


def test_stop_worker_leaves_an_ordinary_model_with_the_trained_rows():
    model, (batch,) = Tied(), batches(1)
    oracle, classes = copy.deepcopy(model), [type(module) for module in model.modules()]
    wrap(model).minimize(model(batch))
    plain_step(oracle(batch), optim.SGD(oracle.parameters(), lr=0.1))
    fleet.stop_worker()
    torch.testing.assert_close(model.bag.weight, oracle.bag.weight)
    assert (type(model.bag.weight), vars(model.bag.weight)) == (nn.Parameter, {})
    assert [type(module) for module in model.modules()] == classes
    model(batch).backward()
    assert model.bag.weight.grad.is_sparse


def test_a_deep_copy_is_a_stock_model_with_the_trained_rows():
    model, (batch,) = Tied(), batches(1)
    wrap(model).minimize(model(batch))
    twin, loss = copy.deepcopy(model), model(batch)
    fleet.stop_worker()
    assert (type(twin.scaled), type(twin.bag)) == (Scaled, nn.EmbeddingBag)
    assert twin.plain.weight is twin.bag.weight
    torch.testing.assert_close(twin(batch), loss)


@pytest.mark.parametrize("stock", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("bad", [-1, 10, 2**40])
def test_an_id_out_of_range_raises_as_torch_does(stock, bad):
    module, ids = stock(10, 2, sparse=True), torch.tensor([[1, bad]])
    with pytest.raises((IndexError, RuntimeError)) as torchs:
        module(ids)
    wrap(module)
    with pytest.raises(torchs.type, match=f"id {bad} is outside the 10 rows of 'weight'") as ours:
        module(ids)
    assert str(torchs.value) in str(ours.value)


def test_an_empty_batch_and_small_integer_types():
    module = nn.Embedding(10, 2, sparse=True)
    before, optimizer = module.weight.detach().clone(), wrap(module)
    optimizer.minimize(module(torch.empty(0, 3, dtype=torch.int32)).sum())
    assert torch.equal(module(torch.arange(10, dtype=torch.uint8)), before)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (lambda: nn.Embedding(5, 2, scale_grad_by_freq=True, sparse=True), "'1.weight' has scale"),
        (lambda: nn.EmbeddingBag(5, 2, mode="max", sparse=True), "'1.weight' has mode='max'"),
        (lambda: nn.Linear(2, 2).double(), "'1.weight' is torch.float64"),
        (lambda: nn.LazyLinear(2), "'1.weight' has no shape yet"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(last, cause):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), last())
    with pytest.raises(ConfigurationError, match=cause):
        wrap(model)
    assert type(model[0]) is nn.Embedding
    model[0](torch.tensor([1])).sum().backward()
    assert model[0].weight.grad.is_sparse


@pytest.mark.parametrize("use", [lambda model: model(batches(1)[0]), lambda _: fleet.stop_worker()])
def test_a_cast_after_wrapping_is_an_error_that_loses_no_training(use):
    model = Net()
    wrap(model).minimize(model(batches(1)[0]))
    trained = model.table(torch.arange(Net.ROWS))
    model.table.double()
    with pytest.raises(FleetError, match=r"'table.weight' became torch.float64"):
        use(model)
    torch.testing.assert_close(model.state_dict()["table.weight"].float(), trained)


def test_the_weight_cannot_be_replaced():
    table = nn.Embedding(3, 2, sparse=True)
    wrap(table)
    with pytest.raises(FleetError, match="'weight' cannot be replaced"):
        table.weight = nn.Parameter(torch.ones(3, 2))


def test_a_dense_parameter_cast_after_wrapping_is_an_error():
    model = nn.Linear(2, 1)
    optimizer = wrap(model)
    with pytest.raises(ConfigurationError, match=r"'weight' became torch.float64"):
        optimizer.minimize(model.double()(torch.ones(2).double()).sum())


def test_a_group_cannot_be_added_with_another_optimizers_parameter():
    model = Net()
    wrap(model.table)
    with pytest.raises(ConfigurationError, match="already belongs to a distributed optimizer"):
        wrap(model.out).add_param_group({"params": model.table.parameters()})


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "loss",
    [lambda a, b: a * b.sgn(), lambda a, b: (torch.complex(a, b).conj() * (1 + 2j)).real],
    ids=["zero", "negated"],
)
def test_gradients_that_autograd_keeps_lazily_are_read_as_their_values(kind, loss):
    model = nn.ModuleList(kind(10, 1, sparse=True) for _ in range(2))
    oracle, ids = copy.deepcopy(model), torch.arange(6).view(2, 3)
    plain, inner = (optim.SGD(each.parameters(), lr=0.1) for each in (oracle, model))
    for tables, each in ((oracle, plain), (model, fleet.distributed_optimizer(inner, exact()))):
        plain_step(loss(*(table(ids).squeeze(-1) for table in tables)).sum(), each)
    assert_same(model, oracle)
