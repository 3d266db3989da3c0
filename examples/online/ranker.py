"""The model, and how an impression becomes its ids. Training and serving share both."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fleetps

FEATURES, DIM = 5, 16


def encode(columns: Mapping[str, Any]) -> Tensor:
    """Takes the columns of `impressions.INPUTS`, and returns `[impressions, FEATURES]` ids."""
    values = {name: np.asarray(columns[name]) for name in ("user_id", "video_id", "tab")}
    values["hour"] = np.asarray(columns["hourmin"]) // 100
    values["length"] = (3 * np.log1p(np.asarray(columns["duration_ms"]))).astype(np.int64)
    return torch.stack([fleetps.hash_ids(column, name) for name, column in values.items()], 1)


class Ranker(nn.Module):
    """Wide and deep: each id's first number adds to the logit, and all go through two layers."""

    def __init__(self) -> None:
        super().__init__()
        self.table = fleetps.SparseEmbedding("features", DIM)
        self.layers = nn.Sequential(nn.Linear(FEATURES * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        """The logit of a click."""
        rows = self.table(ids)
        return rows[:, :, 0].sum(1) + self.layers(rows.flatten(1))[:, 0]
