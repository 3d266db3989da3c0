"""Where each optimizer's sums of squares start, if a parameter group has a value of its own."""

import copy

import pytest
import torch
from support import Net, assert_same, batches, exact, plain_step

from fleetps import fleet
from fleetps.optim import FTRL, RowwiseAdagrad

START = "initial_accumulator_value"


def grouped(kind, model):
    groups = [
        {"params": model.table.parameters(), START: 3.0},
        {"params": model.hidden.parameters(), START: 0.0},
    ]
    return kind(groups, lr=0.1, **{START: 0.5})


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, RowwiseAdagrad, FTRL])
def test_sums_start_where_the_plain_optimizer_starts_them(kind, mode):
    """torch's Adagrad reads its constructor's value alone, and ours read each group's."""
    model = Net()
    oracle = copy.deepcopy(model)
    plain = grouped(kind, oracle)
    optimizer = fleet.distributed_optimizer(grouped(kind, model), exact(mode=mode, k_steps=2))
    for batch in batches(4):
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), plain)
    assert_same(model, oracle)


def test_adagrads_state_dict_has_the_sums_of_the_plain_optimizer():
    model = Net(sparse=False)
    oracle = copy.deepcopy(model)
    plain = grouped(torch.optim.Adagrad, oracle)
    optimizer = fleet.distributed_optimizer(grouped(torch.optim.Adagrad, model), exact())
    for batch in batches(2):
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), plain)
        torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
        optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
