"""Worker 0 writes deltas while worker 1 trains, until the file `stop` appears."""

import json
from pathlib import Path

import torch
from torch import nn

import fleetps
from fleetps import fleet
from fleetps.persistence import changed_rows, export

changed_rows.PIECE_FLOATS, export.MAX_DELTAS = 64, 6
model = nn.Module()
model.named = fleetps.SparseEmbedding("t", 1, init_scale=0)
model.stock = nn.Embedding.from_pretrained(torch.zeros(500, 1), freeze=False, sparse=True)
model.dense = nn.Parameter(torch.zeros(2))
optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 1))
fleet.barrier_worker()
while not Path("stop").exists():
    if fleet.is_first_worker():
        fleet.save_inference_model("exported", model=model, delta=True)
        if json.loads(Path("exported/manifest.json").read_text()).get("needs_deltas"):
            print("a base came with a delta")
    else:
        ids = torch.randint(500, (1,))
        optimizer.minimize(-model.named(ids).sum() - model.stock(ids).sum() - model.dense.sum())
fleet.stop_worker()
