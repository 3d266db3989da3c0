"""Runs the benchmarks. Keep the machine otherwise idle: they need two cores and 16 GB."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import checkpoint
import contests
import disk
import failover
import memory
import online
import reading
import sampler
import saving
import torch
from targets import Result, print_results

from fleetps import _native

BENCHMARKS: dict[str, Callable[[argparse.Namespace], Iterable[Result] | None]] = {
    "peers": lambda args: contests.peers(args.rounds, args.chart),
    "scripts": lambda args: contests.scripts(args.rounds),
    "tables": lambda args: contests.tables(args.rounds),
    "messages": lambda args: contests.messages(args.rounds),
    "threads": lambda args: contests.threads(args.rounds),
    "wire": lambda args: contests.wire(args.rounds),
    "kernels": lambda args: contests.kernels(args.rounds),
    "growth": lambda args: contests.growth(args.rounds),
    "clients": lambda args: contests.clients(args.rounds),
    "dense": lambda args: contests.dense(args.rounds),
    "buckets": lambda args: contests.buckets(args.rounds),
    "memory": lambda args: memory.run(),
    "sampler": lambda args: sampler.run(args.rounds, "cpu"),
    "checkpoint": lambda args: checkpoint.run(min(args.rounds, 5)),
    "saving": lambda args: saving.run(min(args.rounds, 5)),
    "spill": lambda args: disk.speed(min(args.rounds, 7)),
    "idle-spill": lambda args: disk.unneeded(args.rounds),
    "churn": lambda args: disk.churn(),
    "reading": lambda args: reading.run(min(args.rounds, 7)),
    "deltas": lambda args: online.delta_cost(min(args.rounds, 5)),
    "freshness": lambda args: online.freshness(),
    "publishing": lambda args: online.training_speed(min(args.rounds, 7)),
    "latency": lambda args: online.latency(min(args.rounds, 7)),
    "kills": lambda args: online.kills(args.rounds),
    "copies": lambda args: failover.copies(min(args.rounds, 9)),
    "failover": lambda args: failover.pauses(),
    "gpu": lambda args: sampler.run(args.rounds, "cuda"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, help="default: all but gpu")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="draws the race with the peers")
    args = parser.parse_args()
    if args.rounds < 3:
        parser.error("--rounds must be 3 or more, for a median and a loss that has fallen")
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that no team is left behind, stopped.
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {_native.cpu_path()} kernels, up to {args.rounds} rounds")
    if "gpu" in (args.only or ()):
        print(torch.cuda.get_device_name())
    names = args.only or [name for name in BENCHMARKS if name != "gpu"]
    if results := [result for name in names for result in BENCHMARKS[name](args) or ()]:
        print_results(results)
