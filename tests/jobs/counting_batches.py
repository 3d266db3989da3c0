"""Counts in a table how often each batch is trained. A worker may be told when to die."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import fleetps
from fleetps import fleet

PASSES, BATCHES = 3, 12
dies_at, loads = int(sys.argv[1]), sys.argv[2:]
table = fleetps.SparseEmbedding("counts", 1, init_scale=0)
optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 1))
for folder in loads:
    fleet.load_model(folder)
share = torch.arange(BATCHES)[fleet.worker_index() :: fleet.worker_num()]
steps = 0
for epoch in range(PASSES):
    for ids in fleet.prefetch(fleet.resumable(DataLoader(share + 100 * epoch, shuffle=True))):
        optimizer.minimize(-table(ids).sum())
        if (steps := steps + 1) == dies_at and fleet.worker_index() == fleet.worker_num() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
    if not (loads or dies_at) and epoch == 0 and Path("saves").exists():
        fleet.barrier_worker()
        fleet.save_persistables("saves/end")
        fleet.barrier_worker()
fleet.barrier_worker()
ids, counts = table.export()
print("counts", len(ids), counts.unique().tolist())
fleet.stop_worker()
