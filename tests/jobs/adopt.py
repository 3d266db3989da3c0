"""A worker with its own weights and a loss from before wrapping. Arguments: seed, width, rule."""

import json
import sys
from pathlib import Path

import torch

from fleetps import fleet

torch.manual_seed(int(sys.argv[1]))
width = int(sys.argv[2])
model = torch.nn.Sequential(torch.nn.Embedding(6, width, sparse=True), torch.nn.Linear(width, 1))
loss = model(torch.arange(6)).square().sum()
inner = getattr(torch.optim, sys.argv[3])(model.parameters(), lr=0.01)
optimizer = fleet.distributed_optimizer(inner)
optimizer.minimize(loss)
fleet.barrier_worker()
after_old_loss = {name: value.tolist() for name, value in model.state_dict().items()}
Path("result0.json").write_text(json.dumps(after_old_loss))
optimizer.minimize(model[1].bias.sum())
