"""Checks and copies over flat values. A check returns a count, which is cheaper than a tensor."""

import bisect
import itertools

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from fleetps import _native
from fleetps.ops.library import on_cuda, op, plain, unknown_size


@op("finite_prefix(Tensor values) -> SymInt", lambda values: unknown_size())
def finite_prefix(values: Tensor) -> int:
    """How many values come before the first NaN or infinity: all of them, if there is none."""
    values = plain(values, "values", torch.float32)
    return _native.finite_prefix(values.data_ptr(), values.numel())


@op("equal_prefix(Tensor[] tensors, Tensor flat) -> SymInt", lambda tensors, flat: unknown_size())
def equal_prefix(tensors: list[Tensor], flat: Tensor) -> int:
    """How many tensors come before the first whose bits differ from its stretch of `flat`."""
    flat = plain(flat, "flat", flat.dtype)
    address, end = flat.data_ptr(), flat.data_ptr() + flat.nbytes
    for index, tensor in enumerate(tensors):
        tensor = plain(tensor, "each tensor", flat.dtype)
        nbytes = tensor.nbytes
        if address + nbytes > end or _native.differ(tensor.data_ptr(), address, nbytes):
            return index
        address += nbytes
    return len(tensors)


@op("unflatten_(Tensor(a!)[] tensors, Tensor flat) -> ()", lambda tensors, flat: None)
def unflatten_(tensors: list[Tensor], flat: Tensor) -> None:
    """Copies its stretch of `flat` into each tensor. Autograd sees only real changes."""
    flat, start, changed = plain(flat, "flat", torch.float32, 1), 0, []
    address, size = flat.data_ptr(), flat.numel()
    for tensor in tensors:
        stop = start + tensor.numel()
        if stop > size or tensor.dtype is not torch.float32:
            raise ValueError("the tensors must be float32, and together no longer than flat")
        target = tensor if tensor.is_contiguous() else tensor.data.contiguous()
        if _native.replace(target.data_ptr(), address + 4 * start, 4 * (stop - start)):
            changed.append(tensor)
            if target is not tensor:
                tensor.data.copy_(target)
        start = stop
    torch.autograd.graph.increment_version(changed)


@on_cuda("finite_prefix")
def finite_prefix_in_torch(values: Tensor) -> int:
    if not values.numel() or values.sum().isfinite():
        return values.numel()
    is_bad = ~values.isfinite().reshape(-1)  # Or the sum has only overflowed.
    return int(is_bad.view(torch.uint8).argmax()) if is_bad.any() else values.numel()


@on_cuda("equal_prefix")
def equal_prefix_in_torch(tensors: list[Tensor], flat: Tensor) -> int:
    if not tensors:
        return 0
    joined = _flatten_dense_tensors(tensors).view(torch.int32)
    differs = joined != flat.reshape(-1).view(torch.int32)[: len(joined)]
    if not differs.any():
        return len(tensors)
    ends = list(itertools.accumulate(tensor.nbytes // 4 for tensor in tensors))
    return bisect.bisect_right(ends, int(differs.view(torch.uint8).argmax()))


@on_cuda("unflatten_")
def unflatten_in_torch(tensors: list[Tensor], flat: Tensor) -> None:
    """Autograd sees every tensor as changed: to compare them would wait for the device."""
    if tensors:
        with torch.no_grad():
            torch._foreach_copy_(tensors, _unflatten_dense_tensors(flat, tensors))
        torch.autograd.graph.increment_version(tensors)


def first_nonfinite(values: Tensor) -> int | None:
    """The flat index of the first NaN or infinity, if there is one."""
    index = finite_prefix(values)
    return index if index < values.numel() else None
