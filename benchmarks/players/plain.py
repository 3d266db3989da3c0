"""A fleetps worker as people write one: a module with a table for each slot, in a plain loop."""

import argparse
from collections.abc import Callable

import seat
import torch
from ctr26 import DIM, LR, SLOTS, Batch
from publishing import Publisher
from torch import Tensor, nn
from tower import Tower, in_torch

import fleetps
from fleetps import fleet

parser = argparse.ArgumentParser()
parser.add_argument("--prefetch", action="store_true")
parser.add_argument("--deltas", choices=["loop", "thread"], help="writes one each second")
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(fleetps.SparseEmbedding(f"t{i}", DIM) for i in range(SLOTS))
        self.tower = Tower()

    def forward(self, batch: Batch) -> Tensor:
        return self.tower([table(batch.ids[:, i]) for i, table in enumerate(self.tables)], batch)


model = Model()
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), LR))
publisher = Publisher("exported", 1.0, args.deltas)


def train(batches: list[Batch]) -> Callable[[], float]:
    with publisher.running():
        for batch in fleet.prefetch(batches) if args.prefetch else batches:
            optimizer.minimize(loss := model(batch))
            publisher.after_step()
    fleet.barrier_worker()  # The last push counts too.
    return loss.item


seat.play(in_torch, train)
