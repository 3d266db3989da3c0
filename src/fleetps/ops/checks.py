"""The checks that a step makes before it pushes."""

import torch
from torch import Tensor

from fleetps import _native
from fleetps.ops.library import op, plain


@op(
    "first_nonfinite(Tensor values) -> Tensor",
    lambda values: values.new_empty((), dtype=torch.int64),
)
def first_nonfinite(values: Tensor) -> Tensor:
    """The flat index of the first NaN or infinity, or -1."""
    values = plain(values, "values", torch.float32)
    index = _native.first_nonfinite(values.data_ptr(), values.numel())
    return values.new_full((), index, dtype=torch.int64)


@op(
    "changed(Tensor[] tensors, Tensor flat) -> Tensor",
    lambda tensors, flat: flat.new_empty(len(tensors), dtype=torch.bool),
)
def changed(tensors: list[Tensor], flat: Tensor) -> Tensor:
    """For each tensor, whether any bit differs from its stretch of `flat`, their concatenation."""
    flat = plain(flat, "flat", torch.float32, 1)
    if sum(tensor.numel() for tensor in tensors) != flat.numel():
        raise ValueError("flat is not as long as the tensors together")
    address, differs = flat.data_ptr(), []
    for tensor in tensors:
        tensor = plain(tensor, "each tensor", torch.float32)
        differs.append(_native.differ(tensor.data_ptr(), address, tensor.nbytes))
        address += tensor.nbytes
    return flat.new_tensor(differs, dtype=torch.bool)
