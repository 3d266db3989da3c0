"""CTR-26: batches of 512 samples with 26 sparse slots and 13 dense inputs.

It needs only numpy, so that every peer's venv can import it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

BATCH, SLOTS, IDS_A_SLOT, DIM, DENSE, LR = 512, 26, 1_000_000, 16, 13, 1e-3
WIDTHS = SLOTS * DIM + DENSE, 256, 128, 1
ROWS_A_SLOT = 100_000  # For a contender that allocates every row and its state at the start.


class Batch(NamedTuple):
    """One batch, or several along a first axis."""

    ids: Any
    dense: Any
    labels: Any


@functools.cache
def _zipf() -> tuple[np.ndarray, np.ndarray]:
    """The cumulative mass of each rank, and its id."""
    mass = np.cumsum(np.arange(1.0, IDS_A_SLOT + 1) ** -1.1)
    return mass / mass[-1], np.random.default_rng(0).permutation(IDS_A_SLOT)


def by_popularity() -> np.ndarray:
    """The ids of the first slot, the most frequent first."""
    return _zipf()[1]


def make_batches(count: int, *seed: int) -> Batch:
    """Ids follow Zipf(1.1). Labels depend on them, so the loss falls only if updates arrive."""
    (mass, scatter), rng = _zipf(), np.random.default_rng(seed)
    ranks = np.searchsorted(mass, rng.random((count, BATCH, SLOTS)))
    dense = rng.standard_normal((count, BATCH, DENSE), np.float32)
    logits = dense[..., 0] + (2 * (ranks[..., :4] % 2) - 1).sum(-1)
    labels = (rng.logistic(size=logits.shape) < logits).astype(np.float32)
    return Batch(scatter[ranks] + np.arange(SLOTS) * IDS_A_SLOT, dense, labels)


def fold(batches: Batch) -> Batch:
    """The same batches for one table of `SLOTS * ROWS_A_SLOT` rows."""
    return batches._replace(ids=batches.ids % ROWS_A_SLOT + np.arange(SLOTS) * ROWS_A_SLOT)
