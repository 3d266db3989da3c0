"""One worker's steps on CTR-26 while another saves the table, against its steps just before."""

import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Event
from pathlib import Path

import arena
import ctr26
import numpy as np
import torch
from large_table import peak_bytes, status_of
from targets import Result
from tower import Tower, in_torch

import fleetps
from fleetps import fleet

ROWS, BATCHES, QUIET_S = 20_000_000, 1000, 2.0


def join(rank: int, endpoint: str) -> tuple[Tower, fleetps.SparseEmbedding, torch.optim.Optimizer]:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    fleet.init(servers=[endpoint], strategy=fleet.DistributedStrategy(timeout_s=60))
    tower, table = Tower(), fleetps.SparseEmbedding("t0", ctr26.DIM)
    adam = torch.optim.Adam([*table.parameters(), *tower.parameters()], ctr26.LR)
    return tower, table, fleet.distributed_optimizer(adam)


def train(endpoint: str, stop: Event, path: Path) -> None:
    """Writes the time at which each step ended."""
    torch.set_num_threads(1)
    batches, ends = in_torch(ctr26.make_batches(BATCHES, 0)), []
    tower, table, optimizer = join(1, endpoint)
    fleet.barrier_worker()
    for batch in fleet.prefetch(itertools.cycle(batches), lambda batch: {table: batch.ids}):
        optimizer.minimize(tower([table(batch.ids).flatten(1)], batch))
        ends.append(time.monotonic())
        if stop.is_set():
            break
    np.save(path, ends)
    fleet.stop_worker()


def measure(rounds: int, folder: Path, endpoint: str, pid: int, name: str) -> list[Result]:
    torch.set_num_threads(1)
    context, times = multiprocessing.get_context("spawn"), []
    stop, path = context.Event(), folder / "steps.npy"
    (trainer := context.Process(target=train, args=(endpoint, stop, path), daemon=True)).start()
    _, table, _ = join(0, endpoint)
    for ids in torch.arange(ROWS).split(100_000):
        table.assign(ids, torch.empty(len(ids), ctr26.DIM).uniform_(-0.01, 0.01))
    fleet.barrier_worker()
    time.sleep(QUIET_S)
    resident = status_of(endpoint)["resident_bytes"]
    for _ in range(rounds):
        time.sleep(QUIET_S)
        began = time.monotonic()
        fleet.save_persistables(folder / "saved")
        times.append((began, time.monotonic()))
        shutil.rmtree(folder / "saved")
        os.sync()
    stop.set()
    trainer.join(60)
    fleet.stop_worker()
    ends, longest, speed = np.load(path), [], []
    for began, ended in times:
        before, first, last = ends.searchsorted([began - QUIET_S, began, ended])
        longest.append(np.diff(ends[first - 1 : last + 1]).max())
        speed.append((last - first) / (ended - began) / ((first - before) / QUIET_S))
    return [
        Result(f"{name}: seconds for the save", [ended - began for began, ended in times]),
        Result(f"{name}: the longest step meanwhile, s", [max(longest)], at_most=0.2),
        Result(f"{name}: the speed meanwhile", speed, 0.6),
        Result(f"{name}: more resident memory, GB", [(peak_bytes(pid) - resident) / 1e9]),
    ]


def run(rounds: int) -> Iterator[Result]:
    """The files go to the system's temporary folder: TMPDIR chooses the disk."""
    spills = "--max-memory", "800M", "--spill-dir", "."
    for name, flags in (("20 million rows in RAM", ()), ("a tenth of them in RAM", spills)):
        with (
            tempfile.TemporaryDirectory() as folder,
            arena.server("--checkpoint-dir", folder, *flags) as (endpoint, pid),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as first_worker,
        ):
            measuring = first_worker.submit(measure, rounds, Path(folder), endpoint, pid, name)
            yield from measuring.result()
