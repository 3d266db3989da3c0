"""Trains `Net` on this worker's own batches, as a JSON plan says, and reports what it saw."""

import json
import math
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import Net, batches

from fleetps import fleet


def run(index, device, strategy, counts, optimizer, options, sparse=True, spoiled=()):
    torch.manual_seed(0)
    model = Net(sparse).to(device)
    inner = getattr(torch.optim, optimizer)(model.parameters(), **options)
    optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(**strategy))
    if strategy.get("mode") == "geo":
        fleet.barrier_worker()  # Or a late worker would start from the others' changes.
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    mine = fleet.prefetch(batches(counts[index], seed=index), lambda b: {model.table: b[0]})
    for step, batch in enumerate(mine):
        factor = math.nan if [index, step] in spoiled else 1
        optimizer.minimize(model([part.to(device) for part in batch]) * factor)
        scheduler.step()
    fleet.barrier_worker()
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    fleet.util.barrier()
    return {"weights": weights, "step": optimizer.global_step, "staleness": optimizer.staleness}


index = fleet.worker_index()
results = [run(index, sys.argv[1], **plan) for plan in json.loads(sys.argv[2])]
Path(f"result{index}.json").write_text(json.dumps(results))
fleet.stop_worker()
