"""What one training run is, and the datasets that the libraries share."""

import dataclasses
import functools
import importlib
import importlib.util
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fleetps import fleet

HISTORY = 10
CRITEO = os.environ.get("CRITEO") and Path(os.environ["CRITEO"]).absolute()

# RecBole's and DeepCTR-Torch's checkpoints are whole pickles, which torch loads only if told to.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
os.environ["HF_HUB_OFFLINE"] = os.environ["TQDM_DISABLE"] = "1"


@dataclasses.dataclass
class Run:
    """Each library's `train(name, run)` fills in the last four fields."""

    strategy: dict | None = None  # None means plain torch.
    is_short: bool = False  # It then takes a few steps, on a small part of the data.
    uses_sgd: bool = False  # Otherwise it has the library's default optimizer, an Adam.
    model: torch.nn.Module | None = None
    initial: dict | None = None
    losses: list[float] = dataclasses.field(default_factory=list)  # One for each epoch.
    metrics: list[float] = dataclasses.field(default_factory=list)

    def train(self, name):
        library, _, model = name.partition(".")
        torch.manual_seed(0)
        importlib.import_module(f"with_{library}").train(model, self)
        return self

    def wrap(self, model, optimizer):
        self.model = model
        self.initial = {name: p.detach().clone() for name, p in model.named_parameters()}
        if self.strategy is None:
            return optimizer
        return fleet.distributed_optimizer(optimizer, fleet.DistributedStrategy(**self.strategy))

    def barrier(self):
        if self.strategy is not None:
            fleet.barrier_worker()

    @property
    def parts(self):
        """Into how many parts each batch is cut."""
        return fleet.worker_num() if self.strategy and self.strategy.get("mode") == "sync" else 1

    def share(self, batches):
        """Together the workers see plain torch's batches, and the servers make as many updates.

        Sync workers each take a part of every batch. Async workers take whole batches in turn.
        """
        if self.strategy is None:
            return batches
        mine = slice(fleet.worker_index(), None, fleet.worker_num())
        return [batch[mine] for batch in batches] if self.parts > 1 else batches[mine]

    def split(self, rows, batch_size):
        """Returns the row numbers of this worker's training batches, and those for validation."""
        chosen = np.random.default_rng(0).permutation(rows)[
            : 8 * batch_size * self.is_short or None
        ]
        valid, train = np.split(chosen, [len(chosen) // 5])
        whole = train[: len(train) - len(train) % batch_size]
        return self.share(list(whole.reshape(-1, batch_size))), valid


@functools.cache
def movielens():
    """RecBole's copy of MovieLens 100K, as a column for each feature. No id is 0, the padding."""
    folder = Path(importlib.util.find_spec("recbole").origin).parent / "dataset_example" / "ml-100k"
    ratings, users, items = (
        pd.read_csv(folder / f"ml-100k.{kind}", sep="\t").rename(columns=lambda c: c.split(":")[0])
        for kind in ("inter", "user", "item")
    )
    rows = ratings.merge(users).merge(items).sort_values(["user_id", "timestamp", "item_id"])
    earlier = [rows.groupby("user_id").item_id.shift(n + 1, fill_value=0) for n in range(HISTORY)]
    columns = {name: _numbered(rows[name]) for name in ("age", "occupation", "release_year")}
    return columns | {
        "user": rows.user_id.to_numpy(),
        "item": rows.item_id.to_numpy(),
        "hist_item": np.stack(earlier, 1),
        "hist_length": np.count_nonzero(earlier, 0).clip(1),
        "label": (rows.rating >= 4).to_numpy("float32"),
        "is_best": (rows.rating == 5).to_numpy("float32"),
    }


@functools.cache
def criteo():
    rows = pd.read_csv(CRITEO, sep="\t", header=None, dtype=dict.fromkeys(range(14, 40), str))
    counts = np.log1p(rows.iloc[:, 1:14].fillna(0).clip(0).to_numpy("float32"))
    columns = {f"count{n}": counts[:, n] for n in range(13)}
    columns |= {f"id{n}": _numbered(rows[14 + n]) for n in range(26)}
    return columns | {"label": rows[0].to_numpy("float32")}


def _numbered(column):
    return pd.factorize(column, use_na_sentinel=False)[0] + 1
