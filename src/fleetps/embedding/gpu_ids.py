"""Brings slices of one GPU tensor of ids, such as `ids[:, i]`, to the host with one wait.

A tensor's version misses writes through `.data` and by foreign kernels, so a copy must not outlive
one forward pass. It serves each table once, and a step ends it. Without gradients no step may ever
come, so then nothing is shared.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fleetps.ops import transfer
from fleetps.util.torch_compat import base_of, version_of

_MAX_COPIES = 8
_MAX_BYTES = 16 << 20
_MAX_SLICES = 256  # A smaller share is more likely a batch of a data set than a feature of a batch.


class _Copy(NamedTuple):
    base: Tensor  # It is held so that no other tensor gets its `id` or its memory.
    stamp: tuple[int, int, int]
    flat: Tensor | None  # It is None while a single table reads the base, slice by slice.
    readers: set[str]


_copies: dict[int, _Copy] = {}  # By the base's `id`.
forget = _copies.clear


def to_host(ids: Tensor, reader: str) -> Tensor:
    base = base_of(ids)
    if base is None or not _may_share(ids, base):
        return transfer.to_host(ids)
    stamp, copy = (version_of(base), base.data_ptr(), base.numel()), _copies.get(id(base))
    if copy and copy.readers == {reader}:
        _copies[id(base)] = copy._replace(flat=None)
        return transfer.to_host(ids)
    if copy and copy.flat is not None and copy.stamp == stamp and reader not in copy.readers:
        flat = copy.flat
        copy.readers.add(reader)
    else:
        if len(_copies) >= _MAX_COPIES:
            forget()
        flat = transfer.to_host(base).view(-1)
        _copies[id(base)] = _Copy(base, stamp, flat, {reader})
    return flat.as_strided(ids.shape, ids.stride(), _start(ids, base)).contiguous()


def _start(ids: Tensor, base: Tensor) -> int:
    return (ids.data_ptr() - base.data_ptr()) // ids.element_size()


def _may_share(ids: Tensor, base: Tensor) -> bool:
    if not torch.is_grad_enabled() or base.is_inference() or base.layout is not torch.strided:
        return False
    if base.is_nested or base.dtype is not ids.dtype or not base.is_contiguous():
        return False
    if base.nbytes > _MAX_BYTES or not 0 < base.numel() <= _MAX_SLICES * ids.numel():
        return False
    # After `.data = ...` a view may lie outside its base.
    reach = sum((size - 1) * stride for size, stride in zip(ids.shape, ids.stride(), strict=True))
    return 0 <= _start(ids, base) < base.numel() - reach
