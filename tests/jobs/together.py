"""Three workers, of which the last is slow and leaves early: the bound, and the collectives."""

import json
import time
from pathlib import Path

import numpy as np
import torch

import fleetps
from fleetps import FleetError, fleet

index, result = fleet.worker_index(), {}

for bound, pending in [(0, 1), (2, 0), (3, 1), (None, 1)]:
    # Each step adds 1 to its worker's entry, so the weights show whose steps they hold.
    counts, rows = (
        torch.nn.Parameter(torch.zeros(3)),
        fleetps.SparseEmbedding(f"{bound}", 1, init_scale=0),
    )
    strategy = fleet.DistributedStrategy(max_staleness=bound, max_pending=pending, lookahead=False)
    sgd = torch.optim.SGD([counts, *rows.parameters()], lr=1)
    optimizer, leads = fleet.distributed_optimizer(sgd, strategy), []
    fleet.barrier_worker()
    if bound is None and index == 2:
        fleet.util.barrier()  # It takes no step until the others have taken all theirs.
    for step, ids in enumerate(
        fleet.prefetch([torch.arange(3)] * 12, lambda ids, r=rows: {r: ids})
    ):
        time.sleep(0.02 * (index == 2))
        seen = rows(ids)[:, 0]
        leads.append(step - min(counts.min().item(), seen.min().item()))
        optimizer.minimize(-counts[index] - seen[index])
    if bound is None and index < 2:
        fleet.util.barrier()
    fleet.barrier_worker()
    result[f"bound {bound}"] = {"lead": max(leads), "staleness": optimizer.staleness}
    assert counts.tolist() == [12] * 3

util, metrics = fleet.util, fleet.metrics

for name, fields in {
    "sync": {"mode": "sync"},
    "bounded": {"max_staleness": 1, "max_pending": 0},
}.items():
    # Worker 0 steps on while the others wait in a collective.
    weight = torch.nn.Parameter(torch.zeros(1))
    strategy = fleet.DistributedStrategy(lookahead=False, **fields)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight], lr=1), strategy)
    fleet.barrier_worker()
    for _ in range(9 * (index == 0)):
        optimizer.minimize(-weight.sum())
    metrics.sum(0)
    result[f"after sitting out, {name}"] = weight.item()
    fleet.barrier_worker()

weight = torch.nn.Parameter(torch.zeros(1))
strategy = fleet.DistributedStrategy(mode="geo", k_steps=1)
optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight], lr=1), strategy)
fleet.barrier_worker()
gains = []
while index == 0 and 1 not in gains and len(gains) < 5000:  # Until the others are waiting.
    before = weight.item()
    optimizer.minimize(-weight.sum())
    gains.append(round(weight.item() - before, 2))
metrics.sum(0)
result["geo gains"] = gains[:1] + gains[-1:]
with torch.no_grad():
    if index == 1:
        weight += 1

result["sum"] = util.all_reduce([[index, 2**60]]).tolist()
result["mixed"] = util.all_reduce([0, 1.5, torch.tensor(2.0).half()][index]).item()
result["extremes"] = [metrics.max([index, -index]).tolist(), metrics.min(index).item()]
result["large"] = metrics.sum(np.full(100_000, index + 0.5)).mean()
result["gathered"] = [part.tolist() for part in util.all_gather(torch.arange(index))]
result["shard"] = [util.get_file_shard(list("abcde")), util.get_file_shard(["a", "b"])]
result["means"] = [metrics.acc(index, 4), metrics.mae([1, index], 2), metrics.rmse(8 * index, 2)]
scores, labels = torch.load("scores.pt", weights_only=True)[:, index::3]
result["auc"] = metrics.auc(*(scores[labels == label].bincount(minlength=10) for label in (1, 0)))
util.print_on_rank("said once", 1)
try:
    util.all_reduce([1] * (1 + (index == 2)))
except FleetError as error:
    result["mismatch"] = str(error)
if index < 2:
    result["without"] = util.all_gather(index + 0.5)
Path(f"result{index}.json").write_text(json.dumps(result))
fleet.stop_worker()
