"""The disk tier: its speed and CPU against RAM and RocksDB, and the size of its file.

The files go to the system's temporary folder: TMPDIR chooses the disk.
"""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import ctr26
import numpy as np
from arena import Team, Turn, contest, player
from large_table import status_of
from targets import Result, print_turns, times

from fleetps import _native

# With this limit a tenth of CTR-26's 26 million rows are in RAM, beside the index of the others.
MEMORY_BYTES = 950 << 20
IN_RAM, A_TENTH, ROCKSDB = "all rows in RAM", "a tenth in RAM", "RocksDB's part of a step"
STEPS = 100
_FROM_IDS = 0.58  # Only a model that learns from its rows gets its loss below this.
CHURNED_ROWS, CHURNED_AT_ONCE, CHURNS = 200_000, 2000, 10


class Prefilled(Team):
    """It notes its server's status after each turn."""

    def __init__(self, name: str, workers: int, *flags: str) -> None:
        super().__init__(name, _FROM_IDS)
        self.endpoint, self.statuses = self.serve(*flags), []
        for rank in range(workers):
            self.seat(player("prefilled"), rank, workers, FLEETPS_ENDPOINTS=self.endpoint)

    def turn(self, batches: Callable[[int], Path], steps: int) -> Turn:
        turn = super().turn(batches, steps)
        self.server.send_signal(signal.SIGCONT)
        self.statuses.append(status_of(self.endpoint))
        self.server.send_signal(signal.SIGSTOP)
        return turn


def speed(rounds: int, workers: int = 2) -> Iterator[Result]:
    """It takes 9 GB of memory, and 11 GB of the disk."""
    rocksdb = Team(ROCKSDB, -0.5)
    rocksdb.seat(player("rocksdb_tier", MEMORY_BYTES), 0, 1)
    flags = "--max-memory", str(MEMORY_BYTES), "--spill-dir", "."
    everyone = [Prefilled(IN_RAM, workers), tiered := Prefilled(A_TENTH, workers, *flags), rocksdb]
    turns = contest(everyone, rounds, STEPS)
    print_turns(f"26 million rows, {workers} workers", turns)
    first, last = tiered.statuses[0], tiered.statuses[-1]
    table = next(table for table in last["tables"] if table["kind"] == "sparse")
    hits, misses = (last["spill"][count] - first["spill"][count] for count in ("hits", "misses"))
    print(
        f"  {1 - table['disk_rows'] / table['rows']:.1%} of the rows were in RAM, and "
        f"{misses / (rounds * STEPS * workers):,.0f} a step were read: a hit rate of "
        f"{hits / (hits + misses):.1%}. RocksDB's cache had {rocksdb.findings[0]:,} rows."
    )
    yield Result(f"{A_TENTH}: speed over {IN_RAM}", times(turns, IN_RAM, A_TENTH), 0.6)
    theirs = [a.server_ms + b.cpu_ms for a, b in zip(turns[IN_RAM], turns[ROCKSDB], strict=True)]
    cpu = [turn.server_ms / each for turn, each in zip(turns[A_TENTH], theirs, strict=True)]
    yield Result(f"{A_TENTH}: server CPU over that with RocksDB", cpu, at_most=1 / 3)


def unneeded(rounds: int) -> Iterator[Result]:
    def team(name: str, *flags: str) -> Team:
        made = Team(name, _FROM_IDS)
        made.seat(player("ours"), 0, 1, FLEETPS_ENDPOINTS=made.serve(*flags))
        return made

    pair = [team("no spill folder"), team("a spill folder", "--spill-dir", ".")]
    print_turns("CTR-26 from empty, all in RAM", turns := contest(pair, rounds, STEPS))
    yield Result("speed with a spill folder that is not needed", times(turns, *turns), 0.98)


def churn() -> Iterator[Result]:
    """Every row is rewritten ten times over, and under `max_rows` half of the ids are new."""
    adam = _native.Settings(_native.Rule.adam, lr=ctr26.LR, beta1=0.9, beta2=0.999, eps=1e-8)
    gradients, rng = np.ones((CHURNED_AT_ONCE, ctr26.DIM), np.float32), np.random.default_rng(0)
    for name, max_rows in (("uniform updates", None), ("new ids under max_rows", CHURNED_ROWS)):
        (budget := _native.Budget()).limit = 8 << 20
        with tempfile.TemporaryFile() as file:
            tier = _native.DiskTier(budget, file.fileno(), "of the benchmark", 1 << 40)
            table, ratios = _native.TieredTable(tier, ctr26.DIM, max_rows=max_rows), []
            for _ in range(CHURNS * CHURNED_ROWS // CHURNED_AT_ONCE):
                ids = rng.choice(CHURNED_ROWS * (2 if max_rows else 1), CHURNED_AT_ONCE, False)
                table.push(adam, ids, gradients)
                live_bytes = table.disk_rows * (table.row_bytes - _native.BYTES_SAVED_ON_DISK)
                ratios.append(os.fstat(file.fileno()).st_size / max(live_bytes, 1))
        worst = max(ratios[len(ratios) // 2 :])
        yield Result(f"the file's size over its live rows: {name}", [worst], at_most=1.5)
