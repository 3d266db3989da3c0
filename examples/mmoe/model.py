"""Multi-gate mixture of experts (Ma et al., KDD 2018) with a click and a watch-duration task."""

import torch
from data import Samples
from torch import Tensor, nn
from torch.nn import functional


class MMoE(nn.Module):
    """Plain torch. `distributed_optimizer` finds the two sparse modules by itself."""

    def __init__(self, rows: int, features: int, dim: int = 16, experts: int = 4) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, dim, sparse=True)
        nn.init.normal_(self.table.weight, std=0.01)
        self.tags = nn.EmbeddingBag(rows, dim, mode="mean", padding_idx=0, sparse=True)
        self.tags.weight = self.table.weight
        width = (features + 1) * dim
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 64), nn.ReLU()) for _ in range(experts)
        )
        self.gates = nn.ModuleList(nn.Linear(width, experts) for _ in range(2))
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(2)
        )

    def forward(self, batch: Samples) -> list[Tensor]:
        """The click logit and the predicted duration."""
        x = torch.cat([self.table(batch.features).flatten(1), self.tags(batch.tags)], 1)
        opinions = torch.stack([expert(x) for expert in self.experts], 1)
        return [
            tower((gate(x).softmax(1).unsqueeze(2) * opinions).sum(1)).squeeze(1)
            for gate, tower in zip(self.gates, self.towers, strict=True)
        ]


def losses(logit: Tensor, duration: Tensor, batch: Samples) -> dict[str, Tensor]:
    ctr_loss = functional.binary_cross_entropy_with_logits(logit, batch.click)
    dura_loss = functional.mse_loss(duration, batch.duration)
    return {"total_loss": ctr_loss + 0.1 * dura_loss, "ctr_loss": ctr_loss, "dura_loss": dura_loss}


class Scores:
    """AUC and accuracy, from a histogram of the predicted click rates for each label."""

    BINS = 1 << 14

    def __init__(self) -> None:
        self.counts = torch.zeros(2, self.BINS, dtype=torch.float64)

    def add(self, logit: Tensor, click: Tensor) -> "Scores":
        bins = (logit.detach().sigmoid() * self.BINS).long().clamp(max=self.BINS - 1)
        self.counts += torch.bincount(
            click.long() * self.BINS + bins, minlength=2 * self.BINS
        ).view(2, -1)
        return self

    def auc(self) -> float:
        misses, clicks = self.counts
        pairs = (clicks * (misses.cumsum(0) - misses / 2)).sum()
        return float(pairs / (clicks.sum() * misses.sum()))

    def accuracy(self) -> float:
        half = self.BINS // 2
        return float(
            (self.counts[0, :half].sum() + self.counts[1, half:].sum()) / self.counts.sum()
        )
