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
    ours, native = fleetps.SparseEmbedding("lookup", DIM), _native.SparseTable(DIM, scale=0.01)
    waiting = fleet.distributed_optimizer(
        torch.optim.Adam(ours.parameters(), LR), fleet.DistributedStrategy(max_pending=0)
    )
    contenders = {
        "nn.Embedding and SparseAdam": through_autograd(
            stock, torch.optim.SparseAdam(stock.parameters(), LR), gradient
        ),
        "fleetps's kernels alone": kernels(native, gradient),
        "SparseEmbedding, embedded server, max_pending=0": through_autograd(
            ours, waiting, gradient
        ),
    }
    times = race(contenders, rounds, STEPS, rows_a_slot=ROWS_A_SLOT)
    if not len(native) == ours.num_rows() > 0:
        raise SystemExit("the tables did not get the same rows, so the figures mean nothing")
    fleet.stop_worker()
    report("Lookup and Adam update", times)
