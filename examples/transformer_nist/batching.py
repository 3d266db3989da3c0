"""Groups pairs into batches, and batches into passes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from corpus import Corpus
from team import Solo
from torch import Tensor


class Batch(NamedTuple):
    source: Tensor  # [pairs, longest source]
    source_mask: Tensor  # False on padding.
    prefix: Tensor  # [pairs, longest target]: the start token, then the target without its end.
    positions: Tensor  # [target tokens]: the places in the flattened prefix that are not padding.
    labels: Tensor  # [target tokens]: the token that follows each.


def collate(corpus: Corpus, rows: np.ndarray, device: torch.device) -> Batch:
    target, mask = corpus.target.pad(rows)
    prefix = target.roll(1, 1)
    prefix[:, 0] = corpus.target.vocabulary.start
    # Found here, since on a GPU a boolean index would make the host wait for its size.
    positions = mask.flatten().nonzero().squeeze(1)
    parts = (*corpus.source.pad(rows), prefix, positions, target[mask])
    return Batch(*(part.to(device, non_blocking=True) for part in parts))


@dataclass(frozen=True, kw_only=True)
class Batcher:
    batch_size: int
    use_token_batch: bool = True
    sort_type: str = "pool"
    pool_size: int = 10000
    shuffle: bool = True
    shuffle_batch: bool = True
    seed: tuple[int, ...] = (0,)

    def sweep(self, corpus: Corpus, number: int = 0) -> list[np.ndarray]:
        """The rows of each batch, with every row once. Each `number` has its own shuffle."""
        if not len(corpus.source):
            return []
        rng = np.random.default_rng([*self.seed, number])
        lengths = np.maximum(corpus.source.lengths(), corpus.target.lengths())
        order = rng.permutation(len(lengths)) if self.shuffle else np.arange(len(lengths))
        if self.sort_type != "none":
            pool_size = self.pool_size if self.sort_type == "pool" else len(order)
            pools = np.arange(len(order)) // pool_size
            # Pools rise and fall in turn, so a batch across two of them has little padding.
            order = order[np.lexsort((lengths[order] * (-1) ** pools, pools))]
        batches = np.split(order, self._cuts(lengths[order]))
        if self.shuffle_batch:
            rng.shuffle(batches)
        return batches

    def _cuts(self, lengths: np.ndarray) -> list[int]:
        if not self.use_token_batch:
            return list(range(self.batch_size, len(lengths), self.batch_size))
        cuts, first, longest = [], 0, 0
        for index, length in enumerate(lengths.tolist()):
            longest = max(longest, length)
            if index > first and longest * (index - first + 1) >= self.batch_size:
                cuts.append(index)
                first, longest = index, length
        return cuts


class Passes:
    """Decides which batches this trainer trains in each pass.

    A trainer's quota is one sweep of its share, or `cap` batches if that is less. In async mode
    the quotas are pooled: each trainer goes on round its own share until the servers have counted
    their sum, so the fast ones make up for the slow. Every trainer must build this at once.
    """

    def __init__(
        self, corpus: Corpus, batcher: Batcher, team: Solo, cap: int | None, passes_done: int = 0
    ) -> None:
        self._corpus, self._batcher, self._team, self._cap = corpus, batcher, team, cap
        self._number = passes_done
        sweep = len(batcher.sweep(corpus))
        quota = min(sweep, cap or sweep)
        self._whole_sweeps = quota == sweep and not team.pools_passes
        self._last_step = team.global_step  # Read before the sum lets any trainer go on to train.
        self._pooled_quota = int(team.sum([quota])[0])
        sweeps = (batcher.sweep(corpus, number) for number in itertools.count())
        endless = itertools.chain.from_iterable(sweeps if sweep else [])
        self._stream = itertools.islice(endless, passes_done * quota, None)

    def next_pass(self) -> Iterator[np.ndarray]:
        if self._whole_sweeps:
            batches = iter(self._batcher.sweep(self._corpus, self._number))
        elif self._team.pools_passes:
            # Batches that were under way as a pass ended count towards the next one.
            self._last_step += self._pooled_quota
            batches = self._until(self._last_step)
        else:
            batches = self._stream
        self._number += 1
        return itertools.islice(batches, self._cap)

    def _until(self, step: int) -> Iterator[np.ndarray]:
        while self._team.global_step < step and (rows := next(self._stream, None)) is not None:
            yield rows
