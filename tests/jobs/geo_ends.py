"""Takes three geo steps, too few for an exchange, and ends with no `stop_worker()`."""

import torch

from fleetps import fleet

weight = torch.nn.Parameter(torch.zeros(1))
strategy = fleet.DistributedStrategy(mode="geo")
optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight], lr=1), strategy)
for _ in range(3):
    optimizer.minimize(-weight.sum())
