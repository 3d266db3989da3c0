"""The models of `online.py`, and the other processes that it starts."""

import itertools
import json
import sys
import time

import ctr26
import torch
from checkpoint import ROWS
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from tower import Tower, in_torch

import fleetps
from fleetps import fleet

POLL_S = 0.05
BATCHES, IDS_A_BATCH = 1500, 16


class SlotTables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = (fleetps.SparseEmbedding(f"t{i}", ctr26.DIM) for i in range(ctr26.SLOTS))
        self.tables, self.tower = nn.ModuleList(tables), Tower()

    def forward(self, batch: ctr26.Batch) -> Tensor:
        return self.tower([table(batch.ids[:, i]) for i, table in enumerate(self.tables)], batch)


class OneTable(nn.Module):
    """Beside CTR-26's loss it returns a marked row, which shows how many marks it has."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.tower = fleetps.SparseEmbedding("large", ctr26.DIM), Tower()
        self.marker = fleetps.SparseEmbedding("marker", 1, init_scale=0)

    def loss(self, batch: ctr26.Batch) -> Tensor:
        return self.tower([self.table(batch.ids % ROWS).flatten(1)], batch)

    def forward(self, batch: ctr26.Batch) -> tuple[Tensor, Tensor]:
        return self.loss(batch), self.marker(torch.tensor([0]))


def join(endpoint: str, rank: int) -> tuple[OneTable, Optimizer, Optimizer]:
    """The second optimizer is the marker's, and returns once its push is answered."""
    fleet.init(
        fleet.UserDefinedRoleMaker(current_id=rank, worker_num=2, server_endpoints=[endpoint])
    )
    model = fleet.distributed_model(OneTable())
    adam = torch.optim.Adam([*model.table.parameters(), *model.tower.parameters()], ctr26.LR)
    sgd, exact = torch.optim.SGD(model.marker.parameters(), 1), fleet.DistributedStrategy()
    exact.max_pending = 0
    return model, fleet.distributed_optimizer(adam), fleet.distributed_optimizer(sgd, exact)


def train(endpoint: str) -> None:
    batches, (model, optimizer, _) = in_torch(ctr26.make_batches(2000, 0)), join(endpoint, 1)
    for batch in fleet.prefetch(itertools.cycle(batches)):
        optimizer.minimize(model.loss(batch))


def serve(folder: str) -> None:
    """Makes about 200 predictions a second, and prints when each new mark first shows."""
    live, last = fleetps.LiveModel(OneTable(), folder, POLL_S), -1
    with torch.inference_mode():
        for batch in itertools.cycle(in_torch(ctr26.make_batches(100, 1))):
            if (marks := int(live(ctr26.Batch(*(part[:16] for part in batch)))[1])) != last:
                print(json.dumps([time.monotonic(), last := marks]), flush=True)
            time.sleep(0.005)


def follow(folder: str) -> None:
    live = fleetps.LiveModel(table := fleetps.SparseEmbedding("t", ctr26.DIM), folder, None)
    print("ready", flush=True)
    while True:
        live.refresh()
        table.contains(torch.randint(3_000_000, (1000,)))
        time.sleep(0.002)


def count() -> None:
    """Counts in a table how often each sample is trained, and prints how many batches are off."""
    table = fleetps.SparseEmbedding("counts", 1, init_scale=0)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 1))
    mine = torch.arange(BATCHES * IDS_A_BATCH).view(BATCHES, -1) * 2 + fleet.worker_index()
    print("ready", flush=True)
    for part in mine.chunk(3):
        for ids in fleet.prefetch(fleet.resumable(DataLoader(part, shuffle=True))):
            optimizer.minimize(-table(ids).sum())
    fleet.refresh()
    print(int((table(mine) != 1).any(1).sum()), flush=True)
    fleet.stop_worker()


if __name__ == "__main__":
    {"train": train, "serve": serve, "follow": follow, "count": count}[sys.argv[1]](*sys.argv[2:])
