"""One worker and one server over TCP, against the floor: the net alone, with no table."""

import statistics
from collections.abc import Sequence

import ctr26
import psutil
import torch
from ctr26 import Batch, Tower
from timing import Contender, race, report

import fleetps
from fleetps import fleet

STEPS = 200
# Dense inputs alone cannot get the loss below about 0.64.
LEARNED_LOSS = 0.55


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


def on_server(name: str, prefetch: bool, losses: list[float]) -> Contender:
    table, tower = fleetps.SparseEmbedding(name, ctr26.DIM), Tower()
    adam = torch.optim.Adam([*table.parameters(), *tower.parameters()], ctr26.LR)
    optimizer = fleet.distributed_optimizer(adam)

    def train(batches: Sequence[Batch]) -> None:
        for batch in fleet.prefetch(batches, lambda b: {table: b.ids}) if prefetch else batches:
            loss = tower(table(batch.ids), batch)
            optimizer.minimize(loss)
        fleet.barrier_worker()  # The last push counts too.
        losses.append(loss.item())

    return train


def run(rounds: int) -> None:
    losses: list[float] = []
    with ctr26.server() as (endpoint, pid):
        fleet.init(servers=[endpoint])
        contenders = {
            "floor: no table, no network": floor(),
            "fleetps with fleet.prefetch": on_server("prefetched", True, losses),
            "fleetps without it": on_server("on demand", False, losses),
        }
        cpu_s = -sum(psutil.Process(pid).cpu_times()[:2])
        times = race(contenders, rounds, STEPS)
        cpu_s += sum(psutil.Process(pid).cpu_times()[:2])
        fleet.stop_worker()
    if max(losses[-2:]) > LEARNED_LOSS:
        raise SystemExit(f"the loss did not fall, so the figures mean nothing: {losses}")
    report("Training, 1 worker and 1 server", times)
    step_ms = statistics.median(times["fleetps with fleet.prefetch"])
    print(
        f"  {ctr26.BATCH / step_ms * 1000:,.0f} samples/s with prefetch; server CPU "
        f"{cpu_s * 1000 / (len(losses) * STEPS):.2f} ms a step; final loss {max(losses[-2:]):.2f}"
    )
