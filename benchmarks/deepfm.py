"""The processor time of a step of torch-rechub's DeepFM, with fleetps and without.

    python benchmarks/deepfm.py criteo.tsv

It needs the `models` extra. Both train the library's unedited class with Adagrad, in turns. Plain
torch is given sparse gradients, its fastest way. fleetps's time includes its server's.
"""

import argparse
import copy
import time
from pathlib import Path

import arena
import pandas as pd
import psutil
import torch
from targets import Result, print_results
from torch import Tensor, nn
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM

from fleetps import fleet

BATCH, DIM, STEPS = 512, 16, 100
Batch = tuple[dict[str, Tensor], Tensor]


def read(path: Path) -> tuple[nn.Module, list[Batch]]:
    rows = pd.read_csv(path, sep="\t", header=None, dtype=dict.fromkeys(range(14, 40), str))
    counts = torch.tensor(rows.iloc[:, 1:14].fillna(0).clip(0).to_numpy("float32")).log1p()
    columns = {f"count{n}": counts[:, n].clone() for n in range(13)}
    dense = [DenseFeature(name) for name in columns]
    ids = {f"id{n}": torch.tensor(pd.factorize(rows[14 + n].fillna(""))[0]) for n in range(26)}
    sparse = [SparseFeature(name, int(each.max()) + 1, DIM) for name, each in ids.items()]
    labels = torch.tensor(rows[0].to_numpy("float32"))
    batches = [
        ({name: each[chosen] for name, each in (columns | ids).items()}, labels[chosen])
        for chosen in torch.randint(len(rows), (STEPS, BATCH))
    ]
    return DeepFM(dense + sparse, sparse, {"dims": [256, 128]}), batches


def cpu_ms(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Batch], server: psutil.Process
) -> tuple[float, float]:
    """Returns the time of a step, and the last loss."""
    start = time.process_time() + sum(server.cpu_times()[:2])
    for features, labels in batches:
        loss = nn.functional.binary_cross_entropy(model(features), labels)
        model.zero_grad()
        loss.backward()
        optimizer.step()
    seconds = time.process_time() + sum(server.cpu_times()[:2]) - start
    return 1000 * seconds / len(batches), loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="impressions in Criteo's layout")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ours, batches = read(arguments.data)
    plain = copy.deepcopy(ours)
    for module in plain.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = True
    with arena.server() as (endpoint, pid):
        fleet.init(servers=[endpoint], strategy=fleet.DistributedStrategy(remote_embeddings="all"))
        optimizers = {each: torch.optim.Adagrad(each.parameters(), 0.01) for each in (plain, ours)}
        optimizers[ours] = fleet.distributed_optimizer(optimizers[ours])
        rounds = [
            [cpu_ms(*pair, batches, psutil.Process(pid)) for pair in optimizers.items()]
            for _ in range(1 + arguments.rounds)
        ][1:]
        fleet.stop_worker()
    print("last losses of plain torch and fleetps:", *(f"{loss:.3f}" for _, loss in rounds[-1]))
    theirs, mine = ([each[n][0] for each in rounds] for n in range(2))
    ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
    print_results([
        Result("plain torch: CPU, ms a step", theirs),
        Result("fleetps and its server: CPU, ms a step", mine),
        Result("fleetps over plain torch", ratios, at_most=1.0),
    ])  # fmt: skip


if __name__ == "__main__":
    main()
