"""A worker's kernels, registered as `torch.ops.fleetps.*`. They record no gradients themselves."""

from fleetps.ops.checks import changed, first_nonfinite
from fleetps.ops.ids import Unique, locate, unique
from fleetps.ops.rows import add_gathered_, add_pooled_, gather, pool

__all__ = [
    "Unique",
    "add_gathered_",
    "add_pooled_",
    "changed",
    "first_nonfinite",
    "gather",
    "locate",
    "pool",
    "unique",
]
