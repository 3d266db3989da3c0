"""Trains through many Ctrl-Cs, and prints how far apart its two counters end."""

import os
import random
import signal

import torch

from fleetps import fleet

dense = torch.nn.Parameter(torch.zeros(20_000))
table = torch.nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, sparse=True)
fleet.init(servers=2)
optimizer = fleet.distributed_optimizer(torch.optim.SGD([dense, table.weight], 1.0, maximize=True))
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
random.seed(0)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))
        for _ in range(100):
            optimizer.minimize(dense.sum() + table(torch.tensor(0)).sum())
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        optimizer.zero_grad()
fleet.stop_worker()
print("counted", *dense.unique().tolist(), table.weight.item())
