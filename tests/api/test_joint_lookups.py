"""A batch's lookups share one autograd node, which no script can tell from a node for each."""

import contextlib
import gc
import weakref

import pytest
import torch
from support import exact, like_torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from fleetps import SparseEmbedding, fleet

pytestmark = pytest.mark.usefixtures("servers")

ROWS, WIDTHS = 9, (4, 4, 4, 2, 2)


class Tables(nn.ModuleList):
    """`forward` returns what `look_up` makes of the tables and the batch."""

    def __init__(self, look_up, **options):
        super().__init__(nn.Embedding(ROWS, width, sparse=True, **options) for width in WIDTHS)
        self.look_up = look_up

    def forward(self, batch):
        return self.look_up(self, batch)


def columns(tables, batch):
    return [table(batch[:, i]) for i, table in enumerate(tables)]


def loss_of(rows):
    return sum((each * (1 + n / 3)).sin().sum() for n, each in enumerate(rows))


def backward_all(model, rows):
    loss_of(rows).backward()


def compare(look_up=columns, backward=backward_all, **options):
    """SparseAdam moves a row whose gradient is zeros, so it shows one that should have none."""
    for is_prefetched in (False, True):

        def script(wrap, is_prefetched=is_prefetched):
            model, seen = Tables(look_up, **options), []
            inner = optim.SparseAdam(model.parameters(), 0.1, eps=1e-3)
            optimizer, batches = wrap(inner), torch.randint(ROWS, (9, 4, 2 * len(WIDTHS)))
            feed = fleet.prefetch if is_prefetched and optimizer is not inner else iter
            for step, batch in enumerate(feed(batches)):
                rows = model(batch)
                seen.append((backward if step > 5 else backward_all)(model, rows))
                seen += [each.detach() for each in rows]
                seen.append([p.grad is None for p in model.parameters()])
                optimizer.step()
                optimizer.zero_grad()
            return seen, model.state_dict()

        like_torch(script)


@pytest.mark.parametrize("kind", ["stock", "named"])
def test_tables_of_one_width_share_a_node(kind):
    model = Tables(columns)
    if kind == "named":
        for i, width in enumerate(WIDTHS):
            model[i] = SparseEmbedding(f"t{i}", width)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    for batch in torch.randint(ROWS, (4, 20, len(WIDTHS))):
        optimizer.minimize(loss_of(rows := model(batch)))
    nodes = [each.grad_fn for each in rows]
    assert [nodes.index(node) for node in nodes] == [0, 0, 0, 3, 3]


def in_two_modes(tables, batch):
    with torch.no_grad():
        first = tables[0](batch[:, 0])
    return [first, *(table(batch[:, i]) for i, table in enumerate(tables) if i)]


def one_checkpointed(tables, batch):
    first = checkpoint(lambda: tables[0](batch[:, 0]).tanh(), use_reentrant=False)
    return [*columns(tables, batch)[1:], first]


LOOKUPS = {
    "columns": columns,
    "matrices": lambda tables, b: [t(b[:, 2 * i : 2 * i + 2]) for i, t in enumerate(tables)],
    "twice": lambda tables, b: columns(tables, b) + columns(tables, b),
    "six times": lambda tables, b: [each for _ in range(6) for each in columns(tables, b)],
    "two columns a table": lambda tables, b: columns(tables, b) + columns(tables, b[:, 5:]),
    "also a part of the ids": lambda tables, b: columns(tables, b) + columns(tables, b[:2]),
    "changed in place": lambda tables, b: [
        *(each.mul_(2).relu_() for each in columns(tables, b)), *columns(tables, b)
    ],
    "one without gradients": in_two_modes,
    "one checkpointed": one_checkpointed,
}  # fmt: skip


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_give_torchs_rows_and_gradients(name):
    compare(LOOKUPS[name])


def test_padding_that_only_some_batches_have():
    compare(padding_idx=0)


def each_alone(model, rows):
    for each in rows:
        each.square().sum().backward()


def retained(model, rows):
    loss_of(rows).backward(retain_graph=True)
    loss_of(rows[1:]).backward()


def second_time(model, rows):
    rows[0].sum().backward()
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        rows[0].sum().backward()
    rows[1].sum().backward()


def by_grad(model, rows):
    weights = [table.weight for table in model]
    found = torch.autograd.grad(loss_of(rows[1:]), weights, allow_unused=True)
    return [each if each is None else each.to_dense() for each in found]


def second_order(model, rows):
    (gradient,) = torch.autograd.grad(loss_of(rows), model[1].weight, create_graph=True)
    gradient.to_dense().square().sum().backward()


def hooked_late(model, rows):
    with model[1].weight.register_hook(lambda gradient: gradient * 0.01):
        loss_of(rows).backward()


def hooked_rows(model, rows):
    rows[0].register_hook(lambda gradient: -gradient)
    rows[1].retain_grad()
    loss_of(rows).backward()
    return rows[1].grad


def frozen_late(model, rows):
    model[1].requires_grad_(False)
    loss_of(rows).backward()
    model[1].requires_grad_(True)


BACKWARDS = [
    lambda model, rows: loss_of(rows[1::2]).backward(),
    lambda model, rows: loss_of(rows).backward(inputs=[model[1].weight]),
    each_alone, retained, second_time, by_grad, second_order, hooked_late, hooked_rows, frozen_late,
]  # fmt: skip


@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("name", ["columns", "two columns a table"])
def test_backward_reaches_only_what_it_would_in_torch(name, backward):
    compare(LOOKUPS[name], backward)


def test_a_table_may_be_frozen_and_thawed():
    def backward(model, rows):
        loss_of(rows).backward()
        model[1].requires_grad_(not model[1].weight.requires_grad)
        return [each.requires_grad for each in rows]

    compare(backward=backward)


def test_a_hook_runs_only_when_its_own_table_gets_a_gradient():
    def backward(model, rows):
        calls = []
        with contextlib.ExitStack() as hooks:
            for n, weight in enumerate(model.parameters()):
                hook = weight.register_post_accumulate_grad_hook(lambda _, n=n: calls.append(n))
                hooks.enter_context(hook)
            model(torch.ones(4, 10, dtype=torch.int64))[0].sum().backward()
        return calls

    compare(backward=backward)


def test_a_lookup_may_follow_the_backward_pass_of_another():
    def script(wrap):
        model = Tables(columns)
        optimizer = wrap(inner := optim.SGD(model.parameters(), 0.1))
        batches = torch.randint(ROWS, (7, 4, len(WIDTHS)))
        for batch in batches if optimizer is inner else fleet.prefetch(batches):
            for i, table in enumerate(model):
                table(batch[:, i]).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    like_torch(script)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_rows_that_no_lookup_took_are_freed_with_no_garbage_collection(runs_backward):
    takes_all = True
    model = Tables(lambda tables, b: columns(tables, b) if takes_all else [tables[0](b[:, 0])])
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), exact())
    for batch in torch.randint(ROWS, (4, 20, len(WIDTHS))):
        optimizer.minimize(loss_of(model(batch)))
    takes_all = False
    gc.disable()
    try:
        (rows,) = model(batch)
        assert rows.untyped_storage().nbytes() == 3 * rows.nbytes
        memory, loss = weakref.ref(rows.untyped_storage()), rows.sum()
        if runs_backward:
            loss.backward()
        del rows
        assert memory() is None
    finally:
        gc.enable()
