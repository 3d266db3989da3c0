"""What a model keeps when it gains a feature, with and without its first layer's old columns.

    python benchmarks/new_feature.py criteo.tsv

The first day trains on half of the impressions and 25 of the 26 id columns. The second day adds the
other column, and trains on the next 30%. The last 20% are the test set.
"""

import argparse
import logging
import random
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import fleetps
from fleetps import fleet

DIM, BATCH, COLUMNS = 8, 128, list(range(26))


class Model(nn.Module):
    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = columns
        self.tables = nn.ModuleDict(
            {f"C{c}": fleetps.SparseEmbedding(f"C{c}", DIM) for c in columns}
        )
        self.hidden = nn.Linear(DIM * len(columns), 64)
        self.out = nn.Linear(64, 1)

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.cat([self.tables[f"C{c}"](ids[:, c]) for c in self.columns], 1)
        return self.out(self.hidden(rows).relu())[:, 0]


def read(path: Path, seed: int) -> Tensor:
    """Returns shuffled impressions, each as its 26 ids and then its label."""
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    random.Random(seed).shuffle(lines)
    ids = fleetps.hash_ids([fields[14:] for fields in lines], "criteo")
    return torch.cat([ids, torch.tensor([[int(fields[0])] for fields in lines])], 1)


def wrap(model: Model) -> torch.optim.Optimizer:
    inner = torch.optim.Adam(fleet.distributed_model(model).parameters(), lr=0.003)
    return fleet.distributed_optimizer(inner, fleet.DistributedStrategy(max_pending=0))


def train(model: Model, optimizer: torch.optim.Optimizer, samples: Tensor) -> None:
    model.train()
    for batch in samples.split(BATCH):
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch[:, -1].float())
        optimizer.minimize(loss)


@torch.no_grad()
def auc(model: Model, samples: Tensor) -> float:
    clicks = samples[model.eval()(samples).argsort(), -1].numpy()
    return fleet.metrics.auc(clicks, 1 - clicks)


def measure(samples: Tensor, seed: int, folder: Path) -> list[float]:
    first, second, test = samples.tensor_split([len(samples) // 2, len(samples) * 4 // 5])
    old = [column for column in COLUMNS if column != seed % len(COLUMNS)]
    torch.manual_seed(seed)
    fleet.init()
    train(model := Model(old), wrap(model), first)
    figures = [auc(model, test)]
    fleet.save_persistables(folder / "checkpoint")
    fleet.save_inference_model(folder / "export")
    fleet.stop_worker()
    for keeps_columns in (False, True):
        fleet.init()
        before, model = fleetps.load_inference_model(Model(old), folder / "export"), Model(COLUMNS)
        if keeps_columns:
            with torch.no_grad():
                blocks = dict(zip(old, before.hidden.weight.split(DIM, 1), strict=True))
                for column, block in enumerate(model.hidden.weight.split(DIM, 1)):
                    block[:] = blocks.get(column, 0)
        optimizer = wrap(model)
        fleet.load_model(folder / "checkpoint", strict=False)
        for part in second.tensor_split([10 * BATCH]):
            figures.append(auc(model, test))
            train(model, optimizer, part)
        figures.append(auc(model, test))
        fleet.stop_worker()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="impressions in Criteo's layout")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("fleetps").setLevel(logging.ERROR)  # Each load warns of the new feature.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(arguments.seeds)
        runs = torch.tensor([measure(read(arguments.data, s), s, Path(folder)) for s in seeds])
    moments = "after the load", "after 10 steps", "after the second day"
    names = [f"{way} the old columns, {when}" for way in ("without", "with") for when in moments]
    for name, aucs in zip(["after the first day", *names], runs.T, strict=True):
        print(f"{name}: AUC {aucs.mean():.3f} ({aucs.min():.3f} to {aucs.max():.3f})")


if __name__ == "__main__":
    main()
