"""A batch's lookup and update on one thread, with no net and no network.

The "loss" is the mean of the rows times their gradient, which is what these steps descend.
"""

import argparse
from collections.abc import Callable

import ctr26
import seat
import torch
from ctr26 import BATCH, ROWS_A_SLOT, SLOTS, Batch
from torch import Tensor

ROWS, LR = SLOTS * ROWS_A_SLOT, 0.01
Step = Callable[[Tensor], Tensor]  # From ids to the rows that it looked up.

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["fbgemm", "torch", "fleetps"])
parser.add_argument("rule", choices=["adagrad", "adam"])
parser.add_argument("dim", type=int)
args = parser.parse_args()
gradient = torch.randn(BATCH, SLOTS, args.dim) + 1


def fbgemm() -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    tables = [(ROWS_A_SLOT, args.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * SLOTS
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        tables, optimizer=tbe.OptimType.EXACT_ADAGRAD, learning_rate=LR
    )
    offsets, flat = torch.arange(BATCH * SLOTS + 1), gradient.flatten(1)

    def step(ids: Tensor) -> Tensor:
        (rows := module(ids, offsets)).backward(flat)
        return rows

    return step


def stock() -> Step:
    module = torch.nn.Embedding.from_pretrained(
        torch.zeros(ROWS, args.dim), freeze=False, sparse=True
    )
    kind = torch.optim.SparseAdam if args.rule == "adam" else torch.optim.Adagrad
    optimizer = kind(module.parameters(), LR)

    def step(ids: Tensor) -> Tensor:
        (rows := module(ids)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        return rows

    return step


def kernels() -> Step:
    """All that a worker and a server compute for a table, both sides' checks included."""
    from fleetps import _native, ops

    rule = _native.Rule.__members__[args.rule]
    settings = _native.Settings(rule, lr=LR, beta1=0.9, beta2=0.999, eps=1e-8)
    table = _native.SparseTable(args.dim, scale=0.01)
    table.reserve(settings.slots * args.dim)
    for ids in torch.arange(ROWS).split(ROWS_A_SLOT):
        table.write(ids.numpy(), 0, torch.zeros(len(ids), args.dim).numpy())

    def step(ids: Tensor) -> Tensor:
        unique = ops.Unique(ids)
        pulled = torch.from_numpy(table.read(unique.ids.numpy(), 0, False))
        rows = ops.gather(pulled, unique.positions)
        ops.add_gathered_(sums := torch.zeros_like(pulled), gradient, unique.positions)
        assert ops.first_nonfinite(sums) is None and _native.all_finite(sums.numpy())
        table.push(settings, unique.ids.numpy(), sums.numpy())
        return rows

    return step


def prepare(batches: Batch) -> list[Tensor]:
    if args.kind == "fbgemm":  # Slot by slot, each counted from its own table's first row.
        return list(torch.from_numpy(batches.ids % ROWS_A_SLOT).transpose(1, 2).flatten(1))
    return list(torch.from_numpy(ctr26.fold(batches).ids))


def train(batches: list[Tensor]) -> Callable[[], float]:
    for ids in batches:
        rows = step(ids)
    return lambda: (rows.view_as(gradient) * gradient).mean().item()


step = {"fbgemm": fbgemm, "torch": stock, "fleetps": kernels}[args.kind]()
seat.play(prepare, train)
