"""A module of so many tables and nothing else, in a plain loop: `many_tables.py TABLES`.

Each table looks up one slot's ids. A batch of ten times the tables takes ten of the round's
batches, so that a round looks up as many ids whatever their number.
"""

import sys
from collections.abc import Callable

import seat
import torch
from ctr26 import DIM, LR, SLOTS, Batch
from torch import Tensor, nn

import fleetps
from fleetps import fleet

TABLES = int(sys.argv[1])


class Model(nn.ModuleList):
    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([table(ids[:, i]) for i, table in enumerate(self)], 1).mean()


model = Model(fleetps.SparseEmbedding(f"t{i}", DIM) for i in range(TABLES))
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), LR))


def prepare(batches: Batch) -> list[Tensor]:
    groups = torch.from_numpy(batches.ids).split(TABLES // SLOTS)
    return [torch.cat(group.unbind(), 1) for group in groups]


def train(batches: list[Tensor]) -> Callable[[], float]:
    for ids in batches:
        optimizer.minimize(loss := model(ids))
    fleet.barrier_worker()
    return loss.item


seat.play(prepare, train)
