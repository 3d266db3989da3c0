"""Each step adds one to a dense vector and to some rows, so every push can be counted.

The script is the same under all four ways to start a job. Arguments: steps, and how it ends.
"""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch

import fleetps
from fleetps import fleet

steps, ending = int(sys.argv[1]), sys.argv[2]
fleet.init()
rank = fleet.worker_index()
dense = torch.nn.Parameter(torch.zeros(50_000))
named = fleetps.SparseEmbedding("named", 4, init_scale=0)
stock = torch.nn.Embedding.from_pretrained(torch.zeros(100, 2), freeze=False, sparse=True)


def gain(ids):
    return dense.sum() + named(ids * 2**40).sum() + stock(ids).sum()


# As in Paddle, a server runs these lines too.
inner = torch.optim.SGD([dense, *named.parameters(), stock.weight], lr=1.0, maximize=True)
loss = 0 * gain(torch.arange(100))
optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(max_pending=rank % 3))
optimizer.minimize(loss)
if fleet.is_server():
    fleet.init_server()
    fleet.run_server()
    sys.exit()

fleet.init_worker()
batches = torch.randint(100, (steps, 8), generator=torch.Generator().manual_seed(rank))
for ids in fleet.prefetch(batches, lambda ids: {named: ids * 2**40, stock: ids}):
    optimizer.minimize(gain(ids))
fleet.barrier_worker()

if ending == "crash_once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 1:
        os.kill(os.getpid(), 9)
    time.sleep(60)
result = {
    "dense": dense.unique().tolist(),
    "named": named.export()[1][:, -1].tolist(),
    "stock": stock.state_dict()["weight"][:, -1].tolist(),
    "endpoints": fleet.server_endpoints(),
    "own_ports": [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"],
}
Path(f"result{rank}.json").write_text(json.dumps(result))
if ending == "raise":
    raise RuntimeError("the script failed")
if ending == "wait":
    time.sleep(100)
if ending != "no_stop":
    fleet.stop_worker()
