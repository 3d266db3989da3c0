"""The tuned fleetps worker, on a table that has a row for every id of CTR-26 from the start.

The first worker fills it, and then trains it alone until a cache would have found the hot rows.
"""

from collections.abc import Callable

import ctr26
import seat
import torch
from ctr26 import DIM, IDS_A_SLOT, LR, SLOTS, Batch
from tower import Tower, in_torch

import fleetps
from fleetps import fleet

WARM_UP_STEPS, AT_ONCE = 3000, 100

tower, table = Tower(), fleetps.SparseEmbedding("t0", DIM)
adam = torch.optim.Adam([*table.parameters(), *tower.parameters()], LR)
optimizer = fleet.distributed_optimizer(adam, fleet.DistributedStrategy(timeout_s=600))


def train(batches: list[Batch]) -> Callable[[], float]:
    for batch in fleet.prefetch(batches, lambda batch: {table: batch.ids}):
        optimizer.minimize(loss := tower([table(batch.ids).flatten(1)], batch))
    fleet.barrier_worker()  # The last push counts too.
    return loss.item


if seat.RANK == 0:
    values = torch.empty(100_000, DIM).uniform_(-0.01, 0.01)
    for ids in torch.arange(SLOTS * IDS_A_SLOT).split(len(values)):
        table.assign(ids, values)
    for first in range(0, WARM_UP_STEPS, AT_ONCE):
        batches = torch.from_numpy(ctr26.make_batches(AT_ONCE, first, 1 << 20).ids)
        for ids in fleet.prefetch(batches, lambda ids: {table: ids}):
            optimizer.minimize(0 * table(ids).sum())
fleet.barrier_worker()
seat.play(in_torch, train)
