"""torch's compilers, transforms, scaler and hooks work on a wrapped model, or fleetps refuses."""

import contextlib
import threading

import pytest
import torch
from support import Net, batches, exact, like_torch, plain_step
from torch import func, nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fleetps import FleetError, SparseEmbedding, SparseEmbeddingBag, fleet

IDS = torch.tensor([[1, 2], [2, 9]])


def jit(name):
    return getattr(torch.jit, name, None) or pytest.skip(f"this torch has no torch.jit.{name}")


def tower(table=None, **options):
    return nn.Sequential(
        table or nn.Embedding(10, 3, **{"sparse": True} | options), nn.Linear(3, 1)
    )


def train(model, optimizer, steps=3):
    """The last gradients are left in place."""
    for step in range(steps):
        optimizer.zero_grad()
        model((IDS + step) % 10).square().sum().backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("scripted", ["the tower", "the table too"])
def test_a_scripted_model_trains_and_loads(scripted):
    def script(wrap):
        model = source = tower()
        if scripted == "the tower":
            model[1] = jit("script")(model[1])
        else:
            model = jit("script")(source)
        start = {key: value.clone() for key, value in model.state_dict().items()}
        train(model, optimizer := wrap(optim.SGD(model.parameters(), 0.1)))
        model.load_state_dict(start)
        train(model, optimizer)
        return model.state_dict()

    like_torch(script)


def jagged(rows, dtype=torch.int64):
    return torch.nested.nested_tensor(
        [torch.tensor(r, dtype=dtype) for r in rows], layout=torch.jagged
    )


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("is_bag", [False, True])
def test_jagged_ids(is_bag, is_named):
    ids = jagged([[1, 2, 2], [], [7]])
    weights = torch.nested.nested_tensor_from_jagged(torch.arange(4.0), ids.offsets())

    def script(wrap):
        table = nn.EmbeddingBag(10, 3, mode="sum") if is_bag else nn.Embedding(10, 3)
        if is_named and tables:
            rows, table = table.weight, (SparseEmbeddingBag if is_bag else SparseEmbedding)("t", 3)
            table.assign(torch.arange(10), rows)
        tables.append(table)
        optimizer = wrap(optim.SGD(table.parameters(), 0.1))
        for _ in range(2):
            out = (
                table(ids, None, weights)
                if is_bag
                else (table(ids) * weights.unsqueeze(-1)).values()
            )
            plain_step(out.square().sum(), optimizer)
        return out

    tables = []
    like_torch(script, remote_embeddings="all")


@pytest.mark.parametrize("kind", ["stock", "tied", "named"])
def test_a_whole_step_may_be_compiled(kind):
    def script(wrap):
        model = tower(sparse=False)
        if kind == "named" and models:
            rows, model[0] = model[0].weight, SparseEmbedding("t", 3)
            model[0].assign(torch.arange(10), rows)
        models.append(model)
        optimizer = wrap(optim.SGD(model.parameters(), 0.1))

        def loss_of(ids):
            loss = model(ids).square().sum()
            return loss + (model[0](ids) @ model[0].weight.T).mean() if kind == "tied" else loss

        def step(ids):
            for each in (ids, ids // 2):
                loss_of(each).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        step = torch.compile(step, backend="aot_eager") if len(models) > 1 else step
        for shift in range(3):
            step((IDS + shift) % 10)
        return model(torch.arange(10))

    models = []
    like_torch(script, remote_embeddings="all")


def with_parameters(model, ids):
    return func.functional_call(model, {k: 2 * p for k, p in model.named_parameters()}, ids)


def gradients(model, ids):
    def loss_of(parameters):
        return func.functional_call(model, parameters, ids).square().sum()

    return func.grad(loss_of)({key: p.detach() for key, p in model.named_parameters()})


TRANSFORMS = {
    "vmap": lambda model, ids: torch.vmap(model)(ids),
    "grad": gradients,
    "grad of an input": lambda model, ids: func.grad(lambda x: (model(ids) * x).sum())(
        torch.ones(1)
    ),
    "functional_call": with_parameters,
    "fx": lambda model, ids: torch.fx.symbolic_trace(model)(ids),
    "export": lambda model, ids: torch.export.export(model, (ids,)).module()(ids.flip(0)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_of_a_stock_model_gives_torchs_result(transform):
    def script(wrap):
        model = tower(sparse=False)
        train(model, optimizer := wrap(optim.SGD(model.parameters(), 0.1)))
        result = TRANSFORMS[transform](model, IDS)
        train(model, optimizer)
        return result, model.state_dict()

    like_torch(script, remote_embeddings="all")


@pytest.mark.parametrize("transform", ["functional_call", "export"])
def test_a_sparse_tables_gradient_does_not_stop_a_transform(transform):
    def script(wrap):
        model = tower()
        train(model, wrap(optim.SGD(model.parameters(), 0.1)))
        return TRANSFORMS[transform](model, IDS)

    like_torch(script)


TORCHSCRIPT = {
    "trace": lambda model, ids: jit("trace")(model, ids),
    "script": lambda model, _: jit("script")(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("is_named", "transform"),
    [
        *((True, name) for name in TRANSFORMS | TORCHSCRIPT),
        *((False, name) for name in TORCHSCRIPT),
    ],
)
def test_a_transform_that_cannot_reach_the_rows_is_refused(is_named, transform):
    model = tower(SparseEmbedding("t", 3) if is_named else None)
    train(model, optimizer := fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1)))
    cause = "table 't' has its rows on the servers" if is_named else "copy of '0.weight'"
    with pytest.raises(FleetError, match=cause):
        (TRANSFORMS | TORCHSCRIPT)[transform](model, IDS)
    train(model, optimizer)
    assert optimizer.global_step == 6


@pytest.mark.parametrize("where", ["a hook", "the step"])
def test_a_caught_error_under_a_grad_scaler_costs_only_its_step(where):
    def script(wrap):
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = wrap(optim.SGD(model.parameters(), 0.1))
        for step, batch in enumerate(batches(5)):
            scaler.scale(model(batch)).backward()
            with contextlib.ExitStack() as stack:
                stack.enter_context(contextlib.suppress(ZeroDivisionError, FleetError))
                if step == 1 and (where == "a hook" or type(optimizer) is optim.SGD):
                    stack.enter_context(optimizer.register_step_pre_hook(lambda *_: 1 / 0))
                elif step == 1:
                    stack.callback(optimizer.param_groups[0].update, lr=0.1)
                    optimizer.param_groups[0]["lr"] = torch.nan
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict()

    like_torch(script)


@pytest.mark.parametrize(
    ("rule", "strategy"), [(optim.SGD, {}), (optim.Adadelta, {}), (optim.SGD, {"mode": "geo"})]
)
def test_each_step_hook_fires_once_and_sees_how_the_closure_came(rule, strategy):
    def script(wrap):
        model, calls = nn.Linear(2, 1), []
        optimizer = wrap(rule(model.parameters(), 0.1))
        optimizer.register_step_pre_hook(lambda _, a, k: calls.append([len(a), len(k)]))
        with (
            register_optimizer_step_pre_hook(lambda *_: calls.append([0])),
            register_optimizer_step_post_hook(lambda *_: calls.append([1])),
        ):
            optimizer.step(closure=lambda: model(torch.ones(2)).sum().backward())
            optimizer.step(lambda: None)
        return sorted(calls)

    like_torch(script, **strategy)


def test_hooks_around_minimize_see_the_gradients_and_lose_no_other_threads():
    table, weight = SparseEmbedding("t", 1, init_scale=0), nn.Parameter(torch.zeros(1))
    sgd = optim.SGD([*table.parameters(), weight], 1, maximize=True)
    optimizer, seen = fleet.distributed_optimizer(sgd, exact()), []

    def after_step(*_):
        seen.append([table.placeholder.grad.item(), weight.grad.item()])
        (other := threading.Thread(target=table(torch.tensor([0])).sum().backward)).start()
        other.join()

    with optimizer.register_step_post_hook(after_step):
        optimizer.minimize(2 * table(torch.tensor([0])).sum() + 3 * weight.sum())
    assert (seen, weight.grad) == ([[2, 3]], None)
    optimizer.minimize(weight.sum())
    assert (table.export()[1].item(), table.placeholder.grad) == (3, None)
