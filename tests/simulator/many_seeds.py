"""Plays cluster scenarios by the thousand: `make simulate ARGS="FIRST LAST"`."""

import gc
import logging
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import psutil
import torch

from simulator.cluster_scenario import ClusterScenario


def main(first, last):
    torch.set_num_threads(1)
    logging.getLogger("fleetps").setLevel(logging.ERROR)
    os.fsync = lambda descriptor: None
    os.sched_setaffinity(0, [psutil.Process().cpu_num()])  # The threads only ever take turns.
    faults, failed = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, last):
            if seed % 50 == 0 or seed == first:
                gc.unfreeze()
                gc.collect()
                gc.freeze()  # Wrapping an optimizer looks through every object that is not frozen.
            try:
                faults += ClusterScenario(seed, Path(folder, "saves")).play()
            except Exception as error:
                failed.append(seed)
                print(f"seed {seed}: {error!r:.400}", flush=True)
                if last == first + 1:
                    traceback.print_exc()
            shutil.rmtree(Path(folder, "saves"), ignore_errors=True)
            if (seed + 1) % 1000 == 0 or seed + 1 == last:
                print(f"{seed + 1 - first} seeds, {len(failed)} failed: {dict(faults)}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
