"""A batch's lookup and Adam update, against `nn.Embedding` with `SparseAdam`."""

from collections.abc import Sequence

import torch
from ctr26 import BATCH, DIM, LR, SLOTS, Batch
from timing import Contender, race, report
from torch import Tensor, nn

import fleetps
from fleetps import _native, fleet, ops

STEPS = 50
ROWS_A_SLOT = 100_000  # torch allocates every row and its state at the start.


def through_autograd(table: nn.Module, optimizer: torch.optim.Optimizer, grad: Tensor) -> Contender:
    def train(batches: Sequence[Batch]) -> None:
        for batch in batches:
            table(batch.ids).backward(grad)
            optimizer.step()
            optimizer.zero_grad()

    return train


def kernels(table: _native.SparseTable, gradient: Tensor) -> Contender:
    """All that worker and server compute for the table, with no message between them."""
    adam = _native.Settings(_native.Rule.adam, lr=LR, beta1=0.9, beta2=0.999, eps=1e-8)

    def train(batches: Sequence[Batch]) -> None:
        for batch in batches:
            unique = ops.unique(batch.ids, 1)
            rows = torch.from_numpy(table.read(unique.ids.numpy(), 0, False))
            ops.gather(rows, unique.positions)
            sums = torch.zeros_like(rows)
            ops.add_gathered_(sums, gradient, unique.positions)
            ops.first_nonfinite(sums)
            table.push(adam, unique.ids.numpy(), sums.numpy())

    return train


def run(rounds: int) -> None:
    fleet.init(servers=1)
    gradient = torch.randn(BATCH, SLOTS, DIM)
    stock = nn.Embedding(SLOTS * ROWS_A_SLOT, DIM, sparse=True)
    every_id, weights = torch.arange(len(stock.weight)), stock.weight.detach()
    module = fleetps.SparseEmbedding("lookup", DIM)
    waiting = fleet.distributed_optimizer(
        torch.optim.Adam(module.parameters(), LR), fleet.DistributedStrategy(max_pending=0)
    )
    module.assign(every_id, weights)
    filled = _native.SparseTable(DIM)
    filled.write(every_id.numpy(), 0, weights.numpy())
    sparse_adam = torch.optim.SparseAdam(stock.parameters(), LR)
    contenders = {
        "nn.Embedding and SparseAdam": through_autograd(stock, sparse_adam, gradient),
        "fleetps's kernels, the same rows": kernels(filled, gradient),
        "fleetps's kernels, table grows from empty": kernels(
            _native.SparseTable(DIM, scale=0.01), gradient
        ),
        "SparseEmbedding, same rows, waiting for a server": through_autograd(
            module, waiting, gradient
        ),
    }
    times = race(contenders, rounds, STEPS, ROWS_A_SLOT)
    # All three began alike and had the same gradients, so they must end alike.
    for rows in (module(every_id), torch.from_numpy(filled.read(every_id.numpy(), 0, True))):
        torch.testing.assert_close(rows, weights, rtol=0, atol=1e-3)
    fleet.stop_worker()
    report("Lookup and Adam update", times)
