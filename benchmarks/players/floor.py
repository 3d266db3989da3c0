"""The net alone, under fused Adam, with no table and no network."""

from collections.abc import Callable

import seat
import torch
from ctr26 import BATCH, DIM, LR, SLOTS, Batch
from tower import Tower, in_torch

tower, given = Tower(), torch.randn(16, BATCH, SLOTS * DIM) * 0.1
optimizer = torch.optim.Adam(tower.parameters(), LR, fused=True)


def train(batches: list[Batch]) -> Callable[[], float]:
    for step, batch in enumerate(batches):
        loss = tower([given[step % len(given)].detach().requires_grad_()], batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item


seat.play(in_torch, train)
