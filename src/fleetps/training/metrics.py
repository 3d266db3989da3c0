"""`fleet.metrics`: each worker passes its own statistics, and gets the figure over all of them.

accuracy = fleet.metrics.acc(correct, total)

Each is a collective, as in `fleet.util`. A mean over no samples is NaN.
"""

import logging
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetps.errors import ConfigurationError
from fleetps.training.collectives import Numbers, all_reduce, as_array

__all__ = ["acc", "auc", "mae", "max", "min", "mse", "rmse", "sum"]

log = logging.getLogger(__name__)


def sum(input: Numbers) -> NDArray[Any]:
    return all_reduce(input, "sum")


def max(input: Numbers) -> NDArray[Any]:
    return all_reduce(input, "max")


def min(input: Numbers) -> NDArray[Any]:
    return all_reduce(input, "min")


def auc(stat_pos: Numbers, stat_neg: Numbers) -> float:
    """From histograms of the positive and the negative samples' scores, lowest bucket first."""
    histograms = [as_array(counts).reshape(-1).astype(float) for counts in (stat_pos, stat_neg)]
    if len(histograms[0]) != len(histograms[1]):
        raise ConfigurationError(
            f"auc got histograms of {len(histograms[0])} and {len(histograms[1])} buckets. Count "
            "both over the same ones."
        )
    positive, negative = all_reduce(histograms)
    if not (pairs := positive.sum() * negative.sum()):
        log.warning("auc has no positive or no negative sample, and gives 0.5 as Paddle's does.")
        return 0.5
    return float(positive @ (np.cumsum(negative) - negative / 2) / pairs)


def mae(abserr: Numbers, total: Numbers) -> float:
    """From the sum of absolute errors, and the number of samples."""
    return _mean(abserr, total)


def mse(sqrerr: Numbers, total: Numbers) -> float:
    """From the sum of squared errors, and the number of samples."""
    return _mean(sqrerr, total)


def rmse(sqrerr: Numbers, total: Numbers) -> float:
    return math.sqrt(_mean(sqrerr, total))


def acc(correct: Numbers, total: Numbers) -> float:
    return _mean(correct, total)


def _mean(amount: Numbers, count: Numbers) -> float:
    amounts, counts = all_reduce([as_array(amount).sum(), as_array(count).sum()]).tolist()
    return float(amounts / counts) if counts else math.nan
