"""A worker that waits for each push of 8 million weights: `deep.py early` or `deep.py late`.

With `late`, no gradient leaves before the step.
"""

import sys
from collections.abc import Callable

import seat
import torch
from ctr26 import Batch
from torch import nn

from fleetps import fleet
from fleetps.training import buckets

WIDTH, LAYERS, BATCH = 1024, 8, 128

if sys.argv[1] == "late":
    buckets.MIN_WEIGHTS_A_SHARD = sys.maxsize
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
strategy = fleet.DistributedStrategy(mode="sync")
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 1e-5), strategy)
inputs = torch.randn(BATCH, WIDTH)


def count_steps(batches: Batch) -> int:
    return len(batches.ids)


def train(steps: int) -> Callable[[], float]:
    for _ in range(steps):
        optimizer.minimize(loss := model(inputs).mean())
    return loss.item


seat.play(count_steps, train)
