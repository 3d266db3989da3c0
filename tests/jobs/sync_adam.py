"""Trains in sync mode. After half the steps, the first worker kills the process that is named."""

import os
import signal
import sys

import torch

from fleetps import fleet

torch.manual_seed(0)
table, layer = torch.nn.Embedding(50, 4, sparse=True), torch.nn.Linear(12, 1)
model = torch.nn.Sequential(table, torch.nn.Flatten(), layer)
inner = torch.optim.Adam(model.parameters(), lr=0.05)
optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(mode="sync"))
torch.manual_seed(rank := fleet.worker_index())
for step in range(40):
    loss = (model(torch.randint(50, (8, 3))) - torch.randn(8, 1)).square().mean()
    if (rank, step) == (0, 20) and sys.argv[2:]:
        os.kill(int(sys.argv[2]), signal.SIGKILL)
    optimizer.minimize(loss)
fleet.stop_worker()
if rank == 0:
    torch.save(model.state_dict(), sys.argv[1])
