"""Grows one table far beyond its server's memory, and reports the time, memory and disk it took.

    python benchmarks/large_table.py 200_000_000 --max-memory 4400M
    python benchmarks/large_table.py 1_000_000_000 --max-memory 16G --narrow --assign

The spill file goes to the system's temporary folder: TMPDIR chooses the disk.
"""

import argparse
import tempfile
import time
from pathlib import Path

import arena
import psutil
import torch
from ctr26 import DIM
from torch import Tensor

import fleetps
from fleetps import fleet
from fleetps.client.status import ask
from fleetps.transport.endpoint import Endpoint

ROWS_A_STEP, SAMPLE, READINGS, COLD_STEPS, COLD_IDS = 100_000, 20_000, 20, 50, 10_000


def ids_of(numbers: Tensor) -> Tensor:
    return numbers * 0x2545F4914F6CDD1D


def loss_of(table: fleetps.SparseEmbedding, numbers: Tensor) -> Tensor:
    """Its gradient's sign tells the rows apart, so a row that went astray shows."""
    return (table(ids_of(numbers)).sum(1) * (numbers % 3 - 1)).sum()


def status_of(endpoint: str) -> dict:
    return ask([Endpoint.parse(endpoint, "the server")], 60)[0]


def peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def run(args: argparse.Namespace, endpoint: str, pid: int) -> None:
    rows, max_memory, is_narrow = args.rows, args.max_memory, args.narrow
    fleet.init(servers=[endpoint], strategy=fleet.DistributedStrategy(timeout_s=1800))
    dim, row_dtype = (8, "bfloat16") if is_narrow else (DIM, "float32")
    table = fleetps.SparseEmbedding("large", dim, init_scale=0, row_dtype=row_dtype)
    rule = fleetps.optim.RowwiseAdagrad if is_narrow else torch.optim.Adam
    optimizer = fleet.distributed_optimizer(rule(table.parameters(), lr=0.1))
    print(f"{rows:,} rows of {dim} {row_dtype} under {rule.__name__}, --max-memory {max_memory}")
    print("          rows        on disk      s  server CPU, s  resident, GB  file, GB")
    server, began = psutil.Process(pid), time.perf_counter()
    for step, first in enumerate(range(0, rows, ROWS_A_STEP), 1):
        numbers = torch.arange(first, last := min(first + ROWS_A_STEP, rows))
        if args.assign:
            table.assign(ids_of(numbers), (1.0 - numbers % 3)[:, None].expand(-1, dim))
        else:
            optimizer.minimize(loss_of(table, numbers))
        if last == rows or step % max(rows // ROWS_A_STEP // READINGS, 1) == 0:
            count, status = table.num_rows(), status_of(endpoint)
            on_disk = status["tables"][0]["disk_rows"]
            print(
                f"{count:>14,}{on_disk:>15,}{time.perf_counter() - began:>7.0f}"
                f"{sum(server.cpu_times()[:2]):>15.0f}{status['resident_bytes'] / 1e9:>14.3f}"
                f"{status['spill']['bytes'] / 1e9:>10.2f}",
                flush=True,
            )
    numbers = torch.randint(rows, (SAMPLE,))
    found = table(ids_of(numbers)).detach()
    if count != rows or not found.sign().eq((1 - numbers % 3)[:, None]).all():
        raise SystemExit("some rows are missing or wrong, so the figures mean nothing")
    began, cpu_s = time.perf_counter(), sum(server.cpu_times()[:2])
    for numbers in torch.randint(rows, (COLD_STEPS, COLD_IDS)):
        optimizer.minimize(loss_of(table, numbers))
    fleet.barrier_worker()
    wall_us, cpu_us = (
        1e6 * each / (COLD_STEPS * COLD_IDS)
        for each in (time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu_s)
    )
    print(f"Steps on uniform ids then took {wall_us:.1f} µs an id, {cpu_us:.1f} of server CPU.")
    # This counts all that the process holds, Python included, except the rows that are in RAM.
    row_bytes = 40 + (dim * 2 + 4 if is_narrow else dim * 12)
    beside_rows = status["resident_bytes"] - (rows - on_disk) * row_bytes
    print(f"Peak resident memory: {peak_bytes(pid) / 1e9:.2f} GB.")
    print(
        f"Beside its rows in RAM, it held {beside_rows / max(on_disk, 1):.2f} bytes a row on disk."
    )
    print(f"The worker used {time.process_time():.0f} s of CPU.")
    fleet.stop_worker()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=int)
    parser.add_argument("--max-memory", required=True, metavar="SIZE")
    parser.add_argument("--narrow", action="store_true", help="8 bfloat16s under RowwiseAdagrad")
    parser.add_argument("--assign", action="store_true", help="make the rows by assign, not steps")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        flags = "--max-memory", args.max_memory, "--spill-dir", folder, "--max-spill", "1T"
        with arena.server(*flags) as (endpoint, pid):
            run(args, endpoint, pid)


if __name__ == "__main__":
    main()
