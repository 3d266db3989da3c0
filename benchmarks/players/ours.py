"""A fleetps worker that is tuned by hand: one table for all slots, and `fleet.prefetch`."""

import argparse
from collections.abc import Callable

import seat
import torch
from ctr26 import DIM, LR, Batch
from tower import Tower, in_torch

import fleetps
from fleetps import fleet

parser = argparse.ArgumentParser()
parser.add_argument("--wire-dtype", default="float32")
args = parser.parse_args()

tower, table = Tower(), fleetps.SparseEmbedding("t0", DIM)
adam = torch.optim.Adam([*table.parameters(), *tower.parameters()], LR)
optimizer = fleet.distributed_optimizer(adam, fleet.DistributedStrategy(wire_dtype=args.wire_dtype))


def train(batches: list[Batch]) -> Callable[[], float]:
    for batch in fleet.prefetch(batches, lambda batch: {table: batch.ids}):
        optimizer.minimize(loss := tower([table(batch.ids).flatten(1)], batch))
    fleet.barrier_worker()  # The last push counts too.
    return loss.item


seat.play(in_torch, train)
