"""A worker's kernels, registered as `torch.ops.fleetps.*`. They record no gradients themselves."""

from fleetps.ops import multinomial
from fleetps.ops.flat import equal_prefix, first_nonfinite, unflatten_
from fleetps.ops.ids import Unique, locate, unique
from fleetps.ops.rows import add_gathered_, add_pooled_, gather, pool

__all__ = [
    "Unique",
    "add_gathered_",
    "add_pooled_",
    "equal_prefix",
    "first_nonfinite",
    "gather",
    "locate",
    "multinomial",
    "pool",
    "unflatten_",
    "unique",
]
