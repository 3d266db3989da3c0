"""Counts up on the servers until the file `enough` appears, and notes what each start finds.

Arguments: the mode, and any of `loads`, which goes on from the checkpoint if there is one, and
`sums`, which makes a collective at every step. The file `save` has the first worker save, `note`
has a worker make a note five steps later, and `die` followed by a rank kills that worker.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

import fleetps
from fleetps import fleet

mode, *habits = sys.argv[1:]
fleet.init()
rank, workers = fleet.worker_index(), fleet.worker_num()
dense = torch.nn.Parameter(torch.zeros(1000))
table, ids = fleetps.SparseEmbedding("rows", 2, init_scale=0), torch.arange(20)
strategy = fleet.DistributedStrategy(max_pending=0)
strategy.mode = mode
inner = torch.optim.SGD([dense, *table.parameters()], lr=1.0, maximize=True)
optimizer = fleet.distributed_optimizer(inner, strategy)
if "loads" in habits and Path("checkpoint/manifest.json").exists():
    fleet.load_model("checkpoint")


def note(event):
    counts = torch.cat([dense.detach(), table(ids).detach().flatten()])
    fields = {"event": event, "rank": rank, "workers": workers, "servers": fleet.server_endpoints()}
    fields |= {"least": counts.min().item(), "most": counts.max().item()}
    with open("notes", "a") as notes:
        notes.write(json.dumps(fields) + "\n")


def takes(name):
    if Path(name).exists():
        os.remove(name)
        return True
    return False


note("start")
steps, steps_at_note = 0, None
while not Path("enough").exists() or steps < 5:
    optimizer.minimize(dense.sum() + table(ids).sum())
    if "sums" in habits:
        fleet.metrics.sum(1)
    if (steps := steps + 1) == 5:
        note("trains")
    if rank == 0 and takes("save"):
        note("saves")
        fleet.save_persistables("checkpoint")
        note("saved")
    if takes("note"):
        steps_at_note = steps + 5
    if steps == steps_at_note:
        note("goes on")
    if takes(f"die{rank}"):
        os.kill(os.getpid(), 9)
    time.sleep(0.02)
note("end")
fleet.stop_worker()
