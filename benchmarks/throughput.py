"""One worker and one server over TCP, against the floor: the net alone, with no table."""

from collections.abc import Sequence
from functools import partial

import ctr26
import torch
from ctr26 import Batch, Tower
from timing import Contender, race, report

import fleetps
from fleetps import fleet

STEPS = 200
# Dense inputs alone cannot get the loss below about 0.64.
LEARNED_LOSS = 0.58


def floor() -> Contender:
    tower = Tower()
    optimizer = torch.optim.Adam(tower.parameters(), ctr26.LR, fused=True)
    given = torch.randn(16, ctr26.BATCH, ctr26.SLOTS * ctr26.DIM) * 0.1

    def train(batches: Sequence[Batch]) -> None:
        for step, batch in enumerate(batches):
            tower(given[step % len(given)].requires_grad_(), batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def on_server(table: fleetps.SparseEmbedding, prefetch: bool, losses: list[float]) -> Contender:
    tower = Tower()
    adam = torch.optim.Adam([*table.parameters(), *tower.parameters()], ctr26.LR)
    optimizer = fleet.distributed_optimizer(adam)

    def train(batches: Sequence[Batch]) -> None:
        for batch in fleet.prefetch(batches, lambda b: {table: b.ids}) if prefetch else batches:
            loss = tower(table(batch.ids), batch)
            optimizer.minimize(loss)
        fleet.barrier_worker()  # The last push counts too.
        losses.append(loss.item())

    return train


def create_rows(table: fleetps.SparseEmbedding, batches: Sequence[Batch]) -> None:
    ids = torch.cat([batch.ids for batch in batches]).unique()
    table.assign(ids, table(ids))


def run(rounds: int) -> None:
    losses: list[float] = []
    with ctr26.server() as (endpoint, _):
        fleet.init(servers=[endpoint])
        growing, filled, on_demand = (fleetps.SparseEmbedding(name, ctr26.DIM) for name in "abc")
        contenders = {
            "floor: no table, no network": floor(),
            "fleetps, table grows from empty": on_server(growing, True, losses),
            "fleetps, the rows exist": on_server(filled, True, losses),
            "fleetps, table grows, no fleet.prefetch": on_server(on_demand, False, losses),
        }
        times = race(contenders, rounds, STEPS, untimed=partial(create_rows, filled))
        rows = growing.num_rows()
        fleet.stop_worker()
    if max(losses[-3:]) > LEARNED_LOSS:
        raise SystemExit(f"the loss did not fall, so the figures mean nothing: {losses}")
    report("Training, 1 worker and 1 server", times)
    print(f"  The tables ended with {rows:,} rows, and the loss at {max(losses[-3:]):.2f} or less.")
