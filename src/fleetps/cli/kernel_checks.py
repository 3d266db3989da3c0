"""Each CUDA kernel against the CPU's, for `fleetps doctor`. A check raises if they differ."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetps import _native, ops
from fleetps.ops import cuda, transfer
from fleetps.ops.multinomial import STATUS_WORDS, multinomial_deferred
from fleetps.util import cuda_module
from fleetps.util.torch_compat import tree_map_only

Check = Callable[[int], None]  # It is given the number of a GPU.

_DIMS = (7, 33)


def _module() -> Any:
    return cuda_module.load("its kernels are to be checked")


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _assert_close(found: Any, wanted: Any) -> None:
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def _compare(index: int, op: Callable[..., Any], *arguments: Any) -> None:
    """What the op returns, and what it leaves in its arguments."""
    cuda.require_kernels(index)  # Without them the op would pass, through plain torch ops.
    gpu = torch.device(transfer.GPU, index)
    there = tree_map_only(Tensor, lambda tensor: transfer.to_device(tensor, gpu), arguments)
    found = tree_map_only(Tensor, transfer.to_host, (op(*there), there))
    _assert_close(found, (op(*arguments), arguments))


def _positions() -> Tensor:
    """Of 20 rows, with padding, and with one row far more often than the others."""
    return (_noise(700).abs() * 9 - 5).clamp(-1, 19).floor().abs().int() - 1


def _gather(index: int) -> None:
    for dim in _DIMS:
        _compare(index, ops.gather, _noise(20, dim), _positions())
        _compare(index, ops.add_gathered_, _noise(20, dim), _noise(700, dim), _positions())


def _pool(index: int) -> None:
    offsets = torch.tensor([0, 3, 3, 400, 690])
    for dim, options in zip(_DIMS, [(None, True), (_noise(700), False)], strict=True):
        bags = (_positions(), offsets, *options)
        _compare(index, ops.pool, _noise(20, dim), *bags)
        _compare(index, ops.add_pooled_, _noise(20, dim), _noise(4, dim), *bags)


def _flatten(index: int) -> None:
    tensors = [_noise(size).to(dtype) for size in (5, 3000) for dtype in ops.FLOATS]
    flat = _noise(3 * 3005)
    _compare(index, ops.unflatten_, tensors, flat)
    tensors[4][-1] = math.inf
    _compare(index, ops.flatten_checked, tensors)
    _compare(index, ops.find_edits, tensors, flat)
    nans = torch.tensor([0x7FFFFFFF, -1] * 3, dtype=torch.int32).view(torch.float32)  # A GPU's.
    _compare(index, ops.unflatten_, [torch.zeros(2, dtype=dtype) for dtype in ops.FLOATS], nans)


def _draw(weights: Tensor, samples: int, replacement: bool, seed: Tensor) -> tuple[Tensor, ...]:
    """The status ends with the bad entry. That is compared as a float, since a NaN's bits vary."""
    status = seed.new_zeros(STATUS_WORDS)
    drawn = multinomial_deferred(weights, samples, replacement, False, seed, status)
    return drawn, status[:-1], status[-1:].view(torch.float64)


def _sample(index: int) -> None:
    for columns, *options in [(9, 2, True), (2000, 2, True), (50, 5, False), (2000, 5, False)]:
        weights = _noise(3, columns).abs().mul(4).ceil()
        weights[1, 4] = math.nan
        _compare(index, _draw, weights, *options, torch.tensor(5))


def _sparse_tables(index: int) -> None:
    device, ids = _module().Device(index), np.arange(30) * 10**15
    for number, settings in enumerate(_native.settings_of_every_kernel()):
        dim, results = _DIMS[number % 2], []
        options = (dim, number % 3 == 0, 0.5, number)
        for table in (_module().SparseTable(device, *options), _native.SparseTable(*options)):
            table.write(ids[:3], 0, _noise(3, dim).numpy())
            gradients = _noise(20, dim).numpy()
            gradients[7, 1] = math.inf
            pushed = [table.push(settings, ids[first : first + 20], gradients) for first in (0, 5)]
            results.append((pushed, table.read(ids, 0, False), table.dump(0, table.end)[2]))
        _assert_close(*results)


def _dense_tables(index: int) -> None:
    device, size = _module().Device(index), 1500
    bounds, active = np.array([0, 7, 40, size]), np.array([True, False, True])
    gradients = _noise(size - 33).numpy()
    gradients[100] = math.inf
    for settings in _native.settings_of_every_kernel():
        columns = _module().Columns(device, size)
        found, wanted = np.zeros((2, 2 + _native.MAX_SLOTS, size), np.float32)  # Last: ahead.
        wanted[0] = _noise(size).numpy()
        columns.write(0, 0, wanted[0])
        steps = np.zeros((2, 3), np.int64)
        for _ in range(2):
            _assert_close(
                columns.push(settings, bounds, steps[0], active, gradients, found[-1], 2),
                _native.push_dense(
                    settings, wanted[:-1], bounds, steps[1], active, gradients, wanted[-1], 2
                ),
            )
        for column, out in enumerate(found[:-1]):
            columns.read(column, 0, out)
        _assert_close((found, steps[0]), (wanted, steps[1]))


WORKER: dict[str, Check] = {
    "gathering rows, and its gradient": _gather,
    "pooling bags, and its gradient": _pool,
    "flattening, checking and rounding": _flatten,
    "sampling": _sample,
}
SERVER: dict[str, Check] = {
    "sparse tables, under every rule": _sparse_tables,
    "dense tables, under every rule": _dense_tables,
}
