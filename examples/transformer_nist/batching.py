"""Groups pairs into batches, and batches into passes."""

import itertools
from collections.abc import Iterable, Iterator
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


def passes(
    corpus: Corpus, batcher: Batcher, team: Solo, cap: int | None, first: int = 0
) -> Iterator[Iterable[np.ndarray]]:
    """This trainer's batches in each pass from number `first`: at most `cap` of them."""
    index, size = (team.index, team.size) if team.shares_queue else (0, 1)
    if cap and cap * size < len(batcher.sweep(corpus)):  # Each pass goes on from the last.
        sweeps = (batcher.sweep(corpus, number) for number in itertools.count())
        start = first * cap * size + index
        stream = itertools.islice(itertools.chain.from_iterable(sweeps), start, None, size)
        while True:
            yield itertools.islice(stream, cap)
    for number in itertools.count(first):
        batches = batcher.sweep(corpus, number)
        if team.shares_queue and not (cap and cap < len(batches)):
            yield _from_queue(batches, team)
        else:
            yield batches[index::size][:cap]


def _from_queue(batches: list[np.ndarray], team: Solo) -> Iterator[np.ndarray]:
    """Every trainer has this list, and takes the next batch that nobody has taken.

    The servers count the pushes, so the global step after each is a ticket that no other has.
    """
    start, ticket = team.global_step, team.index
    while ticket < len(batches):
        yield batches[ticket]
        ticket = team.size + team.global_step - start - 1
