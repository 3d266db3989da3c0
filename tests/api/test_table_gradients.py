"""A table's `.grad`, its hooks and `autograd.grad` give plain torch's result, or a refusal."""

import copy

import pytest
import torch
from support import Net, batches, exact, like_torch
from torch import nn, optim

from fleetps import FleetError, SparseEmbedding, fleet


@pytest.fixture(autouse=True)
def two_servers():
    fleet.init(servers=2)


def named_like(model):
    table = SparseEmbedding("t", 5)
    table.assign(torch.arange(Net.ROWS), model.table.weight)
    model.table = table


def compare(backward, kind):
    """The oracle's table is dense, since torch can do little with a sparse gradient."""

    def script(wrap):
        is_oracle = not scripts
        scripts.append(model := Net(sparse=kind == "sparse" and not is_oracle))
        if kind == "named" and not is_oracle:
            named_like(model)
        optimizer, seen = wrap(optim.SGD(model.parameters(), 0.1)), []
        for batch in batches(3):
            seen.append(backward(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return seen, model.table(torch.arange(Net.ROWS)), model.out.weight

    scripts = []
    like_torch(script, remote_embeddings="all")


def changing(change):
    def backward(model, batch):
        model(batch).backward()
        model((batch[0] // 2, batch[1])).backward()
        return [change(parameter) for parameter in model.parameters()]

    return backward


def divide(p):
    p.grad /= 2


def mask_large(p):
    p.grad[p.grad.abs() > 0.1] = 0


def rebind_data(p):
    p.grad.data = p.grad.data * 3


FOR_EVERY_TABLE = {
    "divide": divide,
    "assign": lambda p: setattr(p, "grad", p.grad * 0.5),
    "assign a sum": lambda p: setattr(p, "grad", p.grad.clone() + p.grad.sign() / 9),
    "assign as A3C does": lambda p: setattr(p, "_grad", p._grad * 0.5),
    "rebind": rebind_data,
    "zero": lambda p: p.grad.data.zero_().sum(),
    "drop": lambda p: setattr(p, "grad", None),
    "zeros like": lambda p: setattr(p, "grad", torch.zeros_like(p)),
    "mask": mask_large,
    "column": lambda p: p.grad[..., 0].mul_(2).sum(),
    "flat": lambda p: p.grad.view(-1).mul_(2).norm(),
    "norms": lambda p: [
        p.grad.norm(),
        p.grad.abs().max(),
        p.grad.pow(2).sum(),
        p.grad.isnan().any(),
    ],
    "numpy": lambda p: abs(p.grad.numpy()).sum(),
    "copy": lambda p: copy.deepcopy(p.grad).mul_(2).norm(),
    "value": lambda p: nn.utils.clip_grad_value_(p, 0.05),
    "nan_to_num": lambda p: p.grad.nan_to_num_().norm(1),
}


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
@pytest.mark.parametrize("change", FOR_EVERY_TABLE)
def test_what_needs_no_ids_works_on_every_table(change, kind):
    compare(changing(FOR_EVERY_TABLE[change]), kind)


def mask_first(p):
    p.grad[:3] = 0


def mask_ids(p):
    p.grad.data[torch.arange(0, len(p), 2)] *= 2


BY_ID = {
    "slice": mask_first,
    "ids": mask_ids,
    "row": lambda p: p.grad[-1].add_(1).clone(),
    "narrow": lambda p: p.grad.narrow(0, 0, 1).fill_(1).sum(),
    "index_fill": lambda p: p.grad.index_fill_(0, torch.tensor([0]), 1).sum(),
    "to_dense": lambda p: p.grad.to_dense().clone(),
    "decay": lambda p: p.grad.add_(p.data, alpha=0.1).sum(),
    "by hand": lambda p: p.data.add_(p.grad, alpha=-0.1).clone(),
}


@pytest.mark.parametrize("kind", ["sparse", "all"])
@pytest.mark.parametrize("change", BY_ID)
def test_a_stock_tables_rows_go_by_id(change, kind):
    compare(changing(BY_ID[change]), kind)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: [list(p.grad.shape), p.grad.mean(), p.grad.min(), p.grad.norm(dim=0)],
        lambda p: p.grad.add_(torch.randn_like(p.grad)).sum(),
        lambda p: p.grad.add_(0.01).sum(),
        lambda p: p.grad.clamp_(0.01, 1).sum(),
        lambda p: p.grad.cos() + (p.grad == 0),
    ],
)
def test_a_dense_embeddings_gradient_has_all_its_rows(change):
    compare(changing(change), "all")


@pytest.mark.parametrize("change", ["slice", "row", "narrow", "index_fill"])
def test_a_named_tables_rows_cannot_be_chosen_by_position(change):
    table = SparseEmbedding("t", 2)
    table(torch.tensor([5, 7, 8, 2])).sum().backward()
    with pytest.raises(FleetError, match="table 't' has a row for each distinct id"):
        BY_ID[change](table.placeholder)
    assert table.placeholder.grad.tolist() == [[1, 1]] * 4


def test_a_sparse_tables_gradient_has_the_distinct_ids_and_torchs_sparse_methods():
    table, ids = nn.Embedding(10, 2, sparse=True), torch.tensor([7, 2, 7, 5])
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    before = table.weight.detach().clone()
    table(ids).sum().backward()
    gradient = table.weight.grad
    assert (gradient.shape, gradient.coalesce().indices().tolist()) == ((3, 2), [[2, 5, 7]])
    gradient._values()[gradient._indices()[0] == 5] = 0
    table.weight.grad = gradient.coalesce() * 2
    optimizer.step()
    moved = (before - table.weight)[:, 0].round().tolist()
    assert moved == [0, 0, 2, 0, 0, 0, 0, 4, 0, 0]


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
def test_a_kept_gradient_goes_back_to_its_own_ids(kind):
    def backward(model, batch):
        model(batch).backward()
        kept = [parameter.grad.clone() for parameter in model.parameters()]
        model.zero_grad()
        model((Net.ROWS - 1 - batch[0], batch[1])).backward()
        for parameter, gradient in zip(model.parameters(), kept, strict=True):
            parameter.grad = gradient if kind == "named" else gradient - parameter.grad / 2

    compare(backward, kind)


def test_a_named_tables_gradients_for_different_ids_cannot_be_combined():
    table = SparseEmbedding("t", 2)
    table(torch.tensor([1])).sum().backward()
    kept, table.placeholder.grad = table.placeholder.grad, None
    table(torch.tensor([2])).sum().backward()
    with pytest.raises(FleetError, match="two gradients of table 't' are for different ids"):
        table.placeholder.grad += kept
    with pytest.raises(FleetError, match=r"has shape \[1, 2\], and was given .* \[3, 2\]"):
        table.placeholder.grad = torch.ones(3, 2)


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
@pytest.mark.parametrize("norm_type", [1, 2, torch.inf])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_takes_an_empty_batch(kind, norm_type, foreach, caplog):
    def backward(model, batch):
        empty = model.table(batch[0][:0]).sum() + model.out.weight.square().sum()
        (model(batch) if batch[0].sum() % 2 else empty).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type, foreach=foreach)

    assert {ids.sum().item() % 2 for ids, _ in batches(3)} == {0, 1}
    compare(backward, kind)
    assert not caplog.records


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
def test_a_table_that_is_frozen_between_forward_and_backward_sits_the_step_out(kind):
    def backward(model, batch):
        loss = model(batch)
        model.table.requires_grad_(bool(batch[0].sum() % 2))
        loss.backward()
        model.table.requires_grad_(True)

    compare(backward, kind)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("is_hooked_first", [True, False])
def test_a_hook_gets_torchs_gradient_and_may_replace_it(sparse, kind, is_hooked_first):
    def script(wrap):
        table, seen = kind(Net.ROWS, 3, padding_idx=5, sparse=sparse), []

        def hook(gradient):
            seen.append((gradient.is_sparse, gradient.to_dense()))
            return gradient * 2

        handle = is_hooked_first and table.weight.register_hook(hook)
        optimizer = wrap(optim.SGD(table.parameters(), 0.1))
        handle = handle or table.weight.register_hook(hook)
        for step, (ids, _) in enumerate(batches(3)):
            (table(ids).sin().sum() + table(ids // 2).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                handle.remove()
        return seen, table.state_dict()

    like_torch(script, remote_embeddings="all")


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
def test_a_hook_after_accumulation_sees_the_gradient(kind):
    def backward(model, batch):
        (parameter,), norms = model.table.parameters(), []
        with parameter.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.norm())):
            model(batch).backward()
        return norms

    compare(backward, kind)


@pytest.mark.parametrize("kind", ["sparse", "all"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_gives_a_tensor(kind, create_graph):
    def backward(model, batch):
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(model(batch), parameters, create_graph=create_graph)
        if create_graph:
            sum(gradient.to_dense().square().sum() for gradient in gradients).backward()
        for parameter, gradient in zip(() if create_graph else parameters, gradients, strict=False):
            parameter.grad = gradient
        return [gradient.to_dense().detach() for gradient in gradients]

    compare(backward, kind)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda p, loss: p.register_hook(print),
            "a hook cannot be given the gradient of table 't'",
        ),
        (lambda p, loss: torch.autograd.grad(loss, p), "autograd.grad asks for .* of table 't'"),
        (lambda p, loss: (loss + p.sum()).backward(), "the loss reads the parameter of table 't'"),
    ],
)
def test_a_named_table_refuses_what_needs_a_tensor_of_its_parameters_shape(call, cause):
    table = SparseEmbedding("t", 2)
    with pytest.raises(FleetError, match=cause):
        call(table.placeholder, table(torch.tensor([1])).sum())


def coalesce_and_clamp(weight):
    weight.grad = weight.grad.coalesce()
    weight.grad.values().clamp_(-0.01, 0.01)


ODD_ROWS = torch.arange(Net.ROWS)[:, None] % 2


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda weight: setattr(weight, "grad", weight.grad.to_dense()), optim.Adam),
        (lambda weight: setattr(weight, "grad", weight.grad * ODD_ROWS), optim.SparseAdam),
        (coalesce_and_clamp, optim.SGD),
    ],
)
def test_an_assigned_gradient_is_as_sparse_or_dense_as_in_torch(change, rule):
    def script(wrap):
        model = Net()
        optimizer = wrap(rule(model.table.parameters(), 0.1))
        for batch in batches(3):
            model(batch).backward()
            change(model.table.weight)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    like_torch(script)


@pytest.mark.parametrize("kind", ["sparse", "all", "named"])
def test_a_kept_gradient_follows_later_backward_passes(kind):
    def backward(model, batch):
        model(batch).backward()
        kept = [parameter.grad for parameter in model.parameters()]
        for turn in range(3):
            loss = model((batch[0] // (2 + turn), batch[1]))
            (loss + model.table.weight.mean() if turn and kind != "named" else loss).backward()
            kept[0].mul_(0.5)
        return kept[0].norm()

    compare(backward, kind)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("kind", ["sparse", "all"])
def test_backward_with_create_graph_leaves_a_gradient_that_has_a_graph(kind):
    def backward(model, batch):
        model(batch).backward()
        model((batch[0] // 2, batch[1])).backward(create_graph=True)
        penalty = sum(p.grad.to_dense().square().sum() for p in model.parameters())
        return [each.to_dense() for each in torch.autograd.grad(penalty, [*model.parameters()])]

    compare(backward, kind)


def test_autograd_grad_takes_a_batch_of_gradients():
    def backward(model, batch):
        rows = model.table(batch[0]).square().sum((1, 2))
        return torch.autograd.grad(rows, model.table.weight, torch.eye(4), is_grads_batched=True)

    compare(backward, "all")
