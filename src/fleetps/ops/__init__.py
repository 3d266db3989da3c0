"""A worker's kernels, registered as `torch.ops.fleetps.*`. They record no gradients themselves."""

from fleetps.ops import multinomial
from fleetps.ops.flat import (
    FLOATS,
    equal_prefix,
    find_edits,
    first_nonfinite,
    flatten_checked,
    unflatten_,
)
from fleetps.ops.ids import Unique, UniqueByTable, are_below
from fleetps.ops.rows import add_gathered_, add_pooled_, gather, pool

__all__ = [
    "FLOATS",
    "Unique",
    "UniqueByTable",
    "add_gathered_",
    "add_pooled_",
    "are_below",
    "equal_prefix",
    "find_edits",
    "first_nonfinite",
    "flatten_checked",
    "gather",
    "multinomial",
    "pool",
    "unflatten_",
]
