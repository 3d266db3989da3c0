"""A forward pass pulls all of its rows in one request, once fleetps has learned its ids."""

import collections
import copy
import dataclasses
import gc
import random
import threading
import weakref

import internals
import pytest
import torch
from support import assert_same, exact, plain_step
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from fleetps import SparseEmbedding, SparseEmbeddingBag, fleet

pytestmark = pytest.mark.usefixtures("servers")

ROWS, TABLES = 500, 3
Pair = collections.namedtuple("Pair", "name ids")


@dataclasses.dataclass
class Record:
    ids: torch.Tensor


def matrix(rows=6, columns=TABLES):
    return torch.randint(ROWS // 2, (rows, columns))


def some(low=3):
    return random.randint(low, low + 4)


# Each form makes a batch, and gives the ids of table `i` in a batch.
FORMS = {
    "a column": (matrix, lambda b, i: b[:, i]),
    "a column of any length": (lambda: matrix(some()), lambda b, i: b[:, i]),
    "a single sample": (lambda: matrix(1), lambda b, i: b[:, i]),
    "a row": (lambda: matrix(TABLES, 7), lambda b, i: b[i]),
    "a dict": (lambda: dict(zip("abc", matrix().T.clone(), strict=True)), lambda b, i: b["abc"[i]]),
    "a list": (lambda: [matrix(4, some()) for _ in range(TABLES)], lambda b, i: b[i]),
    "objects": (lambda: ["text", Pair("x", Record(matrix()))], lambda b, i: b[1].ids.ids[:, i]),
    "a cast": (lambda: matrix().float(), lambda b, i: b[:, i : i + 1].long()),
    "int32": (lambda: matrix().int(), lambda b, i: b[:, i]),
    "a slice": (lambda: matrix(6, 9), lambda b, i: b[:, 2 * i : 2 * i + 3]),
    "from the end": (lambda: matrix(6, some(5)), lambda b, i: (b[:, :-1], b[:, 1:], b[:, -1])[i]),
    "an offset": (matrix, lambda b, i: b[:, i] + 10 * i + 1),
    "offsets": (matrix, lambda b, i: b + torch.tensor([0, 50, 100])),
    "transposed": (matrix, lambda b, i: b.T),
}
# No rule gives these ids, or the rule that held at first stops holding.
UNLEARNABLE = {
    "hashed": (matrix, lambda b, i: b[:, i] * 31 % ROWS),
    "masked": (matrix, lambda b, i: b[b[:, 0] > 100, i]),
    "changing": (matrix, lambda b, i: b[:, (i + int(b[0, 0] > 200)) % TABLES]),
    "empty at times": (lambda: matrix(random.choice([0, 5, 5, 5])), lambda b, i: b[:, i]),
    "two forms": (
        lambda: matrix() if random.random() < 0.7 else {0: matrix()},
        lambda b, i: (b[0] if isinstance(b, dict) else b)[:, i],
    ),
    "guesses outside the table": (
        lambda: matrix() - ROWS * (random.random() < 0.3),
        lambda b, i: b[:, i] % ROWS,
    ),
}


class Model(nn.Module):
    def __init__(self, ids_of=lambda b, i: b[:, i], table=None):
        super().__init__()
        table = table or (lambda i: nn.Embedding(ROWS, 4, sparse=True))
        self.tables, self.ids_of = nn.ModuleList(map(table, range(TABLES))), ids_of
        self.out = nn.Linear(4, 1)

    def forward(self, batch):
        rows = [table(self.ids_of(batch, i)) for i, table in enumerate(self.tables)]
        return sum(self.out(each.tanh()).square().sum() for each in rows) / 50


class Calling(Model):
    """`forward(batch)` is the given function of the module and the batch."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def forward(self, batch):
        return self.function(self, batch)


def train_beside_torch(model, make_batch=matrix, steps=16, feed=iter, call=None):
    """Returns how many requests the last step took."""
    random.seed(0)
    oracle, batches = copy.deepcopy(model), [make_batch() for _ in range(steps)]
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.3), exact())
    reference, counts = optim.SGD(oracle.parameters(), 0.3), []
    for batch in feed(batches):
        optimizer.minimize(loss := (model if call is None else call)(batch))
        counts.append(internals.requests_sent())
        plain_step(expected := oracle(batch), reference)
        torch.testing.assert_close(loss, expected)
    assert_same(model, oracle)
    return counts[-1] - counts[-2]


@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_one_pull_and_one_push(form):
    make_batch, ids_of = FORMS[form]
    assert train_beside_torch(Model(ids_of), make_batch) == 2


@pytest.mark.parametrize("form", FORMS)
def test_under_prefetch_with_no_lookups_it_is_one_request(form):
    make_batch, ids_of = FORMS[form]
    assert train_beside_torch(Model(ids_of), make_batch, feed=fleet.prefetch) == 1


@pytest.mark.parametrize("feed", [iter, fleet.prefetch])
@pytest.mark.parametrize("form", UNLEARNABLE)
def test_a_wrong_guess_never_gives_a_wrong_row(form, feed):
    make_batch, ids_of = UNLEARNABLE[form]
    assert train_beside_torch(Model(ids_of), make_batch, 30, feed) <= TABLES + 2


def test_prefetch_learns_lookups_that_no_module_holds_together():
    model = Model()
    assert train_beside_torch(model, feed=fleet.prefetch, call=model.forward) == 1


def test_bags_are_guessed():
    model = Model(lambda b, i: b[:, i : i + 4], lambda i: nn.EmbeddingBag(ROWS, 4, sparse=True))
    assert train_beside_torch(model, lambda: matrix(6, 8)) == 2


def test_one_table_that_is_looked_up_for_each_column_is_pulled_once():
    model = Calling(lambda m, b: sum(m.tables[0](ids).square().mean() for ids in b.T))
    assert train_beside_torch(model) == 2


def test_ids_that_are_looked_up_twice_are_pulled_once_even_if_they_cannot_be_guessed():
    def twice(model, batch):
        ids = batch * 31 % ROWS
        return (model.out(model.tables[0](ids)).sum() + model.tables[0](ids[:2]).sum()) / 50

    assert train_beside_torch(Calling(twice)) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_pulls_once_for_each_pass(is_reentrant):
    class Scaled(Model):
        def forward(self, batch, scale=1):
            return super().forward(batch) * scale

    model, one = Scaled(), torch.ones((), requires_grad=True)
    checkpointed = lambda batch: checkpoint(model, batch, one, use_reentrant=is_reentrant)  # noqa: E731
    assert train_beside_torch(model, call=checkpointed) == 3


def test_a_compiled_model_pulls_once():
    model = Model()
    assert train_beside_torch(model, call=torch.compile(model, backend="eager")) == 2


def test_an_edit_in_the_middle_of_a_pass_outdates_the_guess():
    def assigning(model, batch):
        first = model.tables[0](batch[:, 0])
        ids = batch[:, 1].unique()
        model.tables[1].assign(ids, batch[0, 0].expand(len(ids), 4))
        return first, model.tables[1](batch[:, 1])

    model = Calling(assigning, table=lambda i: SparseEmbedding(f"t{i}", 4))
    for batch in (matrix() for _ in range(12)):
        assert (model(batch)[1] == batch[0, 0]).all()


def test_a_read_without_gradients_sees_the_last_push_even_inside_a_training_pass():
    def counting(model, batch):
        trained = model.tables[0](batch[:, 0]).sum() + model.tables[1](batch[:, 1]).sum()
        with torch.no_grad():
            return trained, model.tables[0](batch[:, 0])[0, 0]

    model = Calling(counting, table=lambda i: SparseEmbedding(f"t{i}", 1, init_scale=0))
    optimizer = fleet.distributed_optimizer(optim.SGD(model.tables.parameters(), 1, maximize=True))
    for step in range(30):
        loss, count = model(torch.tensor([[7, 8]]))
        assert count == step
        optimizer.minimize(loss)


def test_a_step_inside_a_modules_call_ends_the_pass():
    def training(model, ids):
        for step in range(5):
            with torch.no_grad():
                assert model.tables[0](ids) == step
            optimizer.minimize(model.tables[0](ids).sum())

    model = Calling(training, table=lambda i: SparseEmbedding(f"t{i}", 1, init_scale=0))
    optimizer = fleet.distributed_optimizer(optim.SGD(model.tables.parameters(), 1, maximize=True))
    model(torch.tensor([7]))


def test_evaluation_pulls_once_and_reads_unknown_ids_as_zeros():
    kinds = SparseEmbedding, SparseEmbeddingBag, SparseEmbedding
    model = Calling(
        lambda m, b: [table(b[:, i : i + 1]).flatten() for i, table in enumerate(m.tables)],
        table=lambda i: kinds[i](f"t{i}", 1),
    )
    for table in model.tables:
        table.assign(known := torch.arange(100), known[:, None].float())
    for is_training in (True, False):
        for batch in (matrix() for _ in range(6)):
            before = internals.requests_sent()
            with torch.set_grad_enabled(is_training):
                rows = model.train(is_training)(batch)
        assert internals.requests_sent() == before + 1
    assert torch.equal(torch.stack(rows, 1), batch.where(batch < 100, 0).float())


def test_guessing_stops_where_it_does_not_pay_and_starts_again_later():
    model = Model(table=lambda i: SparseEmbedding(f"t{i}", 4))

    def requests_after(passes):
        for batch in (matrix() for _ in range(passes)):
            before = internals.requests_sent()
            model(batch)
        return internals.requests_sent() - before

    assert requests_after(10) == 1
    model.ids_of = lambda b, i: b[:, i] * 1000
    assert requests_after(1) == TABLES + 1
    assert requests_after(6) == TABLES
    model.ids_of = lambda b, i: b[:, 2 - i]
    assert requests_after(256) == 1


@pytest.mark.parametrize("feed", [iter, fleet.prefetch])
def test_a_fresh_optimizer_that_leaves_a_table_out_ends_the_guesses_for_it(feed):
    oracle = copy.deepcopy(model := Model())
    for step, batch in enumerate(feed([matrix() for _ in range(20)])):
        if step in (0, 10):
            model.tables[2].requires_grad_(step == 0), oracle.tables[2].requires_grad_(step == 0)
            inner, reference = (
                optim.SGD([p for p in each.parameters() if p.requires_grad], 0.3)
                for each in (model, oracle)
            )
            optimizer = fleet.distributed_optimizer(inner, exact())
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), reference)
    assert_same(model, oracle)


def test_threads_that_share_a_model_each_get_their_own_rows():
    model = Calling(
        lambda m, b: torch.cat([table(b[:, i]) for i, table in enumerate(m.tables)], 1),
        table=lambda i: SparseEmbedding(f"t{i}", 1),
    )
    for table in model.tables:
        table.assign(known := torch.arange(ROWS), known[:, None].float())
    verdicts = []

    def evaluate():
        verdicts.extend([torch.equal(model(b), b.float()) for b in (matrix() for _ in range(100))])

    threads = [threading.Thread(target=evaluate) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == [True] * 300


def test_learning_keeps_no_batch_or_model_alive_and_draws_no_random_number():
    model, batches = (
        Model(table=lambda i: SparseEmbedding(f"t{i}", 4)),
        [matrix() for _ in range(6)],
    )
    state = torch.get_rng_state()
    gc.disable()
    try:
        while batches:
            held = weakref.ref(batches[-1])
            model(batches.pop())
            assert held() is None
    finally:
        gc.enable()
    assert torch.equal(torch.get_rng_state(), state)
    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


def test_inputs_of_any_kind_are_searched_without_running_their_code():
    class Touchy(dict):
        def __getitem__(self, key):
            raise AssertionError(key)

        __getattr__ = __missing__ = __getitem__

    loop = []
    loop += [loop, loop]
    odd = [
        torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.complex64), torch.tensor(3),
        torch.empty(3, device="meta"), torch.full((6, 2), torch.nan, requires_grad=True),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        iter([1]), lambda: 0, object(), {1, 2}, ["text"] * 10_000, torch, loop,
    ]  # fmt: skip
    model = Model(lambda b, i: dict.get(b, "ids")[:, i])
    assert train_beside_torch(model, lambda: Touchy(odd=odd, ids=matrix())) == 2
