"""Runs another job's script in two processes of `mp.spawn`, which meet in a process group.

Arguments: the group's `init_method`, the script, and the script's own.
"""

import runpy
import sys

import torch.distributed as dist
import torch.multiprocessing as mp


def run(rank, init_method, arguments):
    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    sys.argv = arguments
    runpy.run_path(arguments[0])


if __name__ == "__main__":
    mp.spawn(run, (sys.argv[1], sys.argv[2:]), nprocs=2)
