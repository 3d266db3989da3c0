"""Runs the benchmarks. Keep the machine otherwise idle: they need two cores."""

import argparse

import lookup
import memory
import sampler
import throughput
import torch

from fleetps import _native

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=["throughput", "lookup", "memory", "sampler", "gpu"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {_native.cpu_path()} kernels, {args.rounds} rounds")
    if args.only in (None, "throughput"):
        throughput.run(args.rounds)
    if args.only in (None, "lookup"):
        lookup.run(args.rounds)
    if args.only in (None, "memory"):
        memory.run()
    if args.only in (None, "sampler"):
        sampler.run(args.rounds, "cpu")
    if args.only == "gpu":
        print(torch.cuda.get_device_name())
        sampler.run(args.rounds, "cuda")
