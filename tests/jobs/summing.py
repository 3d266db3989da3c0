"""Counts every push until a file "stop" is there. Arguments: the mode, and the rounds to a save.

Each round has some steps and a collective. A row is exact in float32 up to 16 million pushes.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

import fleetps
from fleetps import fleet

ROWS, STEPS_A_ROUND = 1000, 10
mode, save_every = sys.argv[1], int(sys.argv[2])
pause_s = float(os.environ.get("PAUSE_S", 0.002))
fleet.init()
rank, workers = fleet.worker_index(), fleet.worker_num()
dense = torch.nn.Parameter(torch.zeros(20_000))
named = fleetps.SparseEmbedding("named", 16, init_scale=0)
stock = torch.nn.Embedding.from_pretrained(torch.zeros(ROWS, 2), freeze=False, sparse=True)
inner = torch.optim.SGD([dense, *named.parameters(), stock.weight], lr=1.0, maximize=True)
fields = {"mode": "async", "max_staleness": 1} if mode == "bounded" else {"mode": mode}
optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(k_steps=2, **fields))
# Sync mode takes the workers' mean. So does geo mode, except for a named table.
share, named_share = (workers if mode in modes else 1 for modes in (("sync", "geo"), ("sync",)))

fleet.barrier_worker()
generator, pushed = torch.Generator().manual_seed(rank), torch.zeros(ROWS)
rounds = stops = 0
while not stops:
    for ids in torch.randint(ROWS, (STEPS_A_ROUND, 700), generator=generator):
        optimizer.minimize(dense.sum() + named(ids * 2**40).sum() + stock(ids).sum())
        pushed += ids.bincount(minlength=ROWS)
        time.sleep(pause_s)
    rounds += 1
    if rounds % save_every == 0:
        fleet.save_persistables("saved")
    everyone, stops = fleet.util.all_reduce([1, Path("stop").exists()])
    assert everyone == workers
    if rank == 0:
        with open("rounds", "a") as log:
            log.write(".")

fleet.barrier_worker()
pushed = fleet.util.all_reduce(pushed)
result = {
    "expected": [
        [rounds * STEPS_A_ROUND * workers / share],
        (pushed / named_share).tolist(),
        (pushed / share).tolist(),
    ],
    "found": [
        dense.unique().tolist(),
        named(torch.arange(ROWS) * 2**40)[:, -1].tolist(),
        stock.state_dict()["weight"][:, -1].tolist(),
    ],
    "steps": rounds * STEPS_A_ROUND,
}
Path(f"result{rank}.json").write_text(json.dumps(result))
fleet.stop_worker()
