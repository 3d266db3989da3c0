"""Gathering and pooling pulled rows, and summing their gradients. Position -1 is padding.

A position past the rows is an error on the CPU. To say so a GPU would have to be waited for, so
there it is padding too.
"""

from typing import Any

import torch
from torch import Tensor

from fleetps import _native
from fleetps.ops import cuda, fallback
from fleetps.ops.library import direct, on_cuda, op, plain
from fleetps.util.torch_compat import is_zero_tensor

_BAGS = "Tensor positions, Tensor offsets, Tensor? weights, bool mean"


def _matrix(rows: Tensor) -> tuple[int, int, int]:
    return rows.data_ptr(), rows.shape[0], rows.shape[1]


class _Bags:
    """Checked arguments. Bag `b` is `positions[offsets[b]:offsets[b + 1]]`."""

    def __init__(self, positions: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
        self.positions = plain(positions, "positions", torch.int32, 1)
        self.offsets = plain(offsets, "offsets", torch.int64, 1)
        self.weights = None if weights is None else plain(weights, "weights", torch.float32, 1)
        self.count = len(offsets) - 1
        if self.count < 0 or (weights is not None and weights.shape != positions.shape):
            raise ValueError("bags need a closing offset, and one weight for each position or none")

    def addresses(self) -> tuple[int, int, int, int, int]:
        weights = 0 if self.weights is None else self.weights.data_ptr()
        positions, offsets = self.positions, self.offsets
        return positions.data_ptr(), positions.numel(), offsets.data_ptr(), self.count, weights


def _addable(sums: Tensor, gradients: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`gradients` with each row contiguous. Rows may lie apart, as in a slice of a wider one."""
    if plain(sums, "sums", torch.float32, 2) is not sums:
        raise ValueError("sums must be contiguous")
    if gradients.dtype != torch.float32 or gradients.shape != (*shape, sums.shape[1]):
        raise ValueError(f"gradients must be float32 {[*shape, sums.shape[1]]}")
    torch.autograd.graph.increment_version(sums)
    if is_zero_tensor(gradients) or gradients.is_neg():  # Autograd keeps such values lazily.
        return sums.new_empty(gradients.shape).copy_(gradients)
    return gradients if gradients.stride(-1) == 1 else gradients.contiguous()


@direct
@op(
    "gather(Tensor rows, Tensor positions) -> Tensor",
    lambda rows, positions: rows.new_empty((*positions.shape, rows.shape[1])),
)
def gather(rows: Tensor, positions: Tensor) -> Tensor:
    """`rows[positions]`, with zeros for padding."""
    rows = plain(rows, "rows", torch.float32, 2)
    positions = plain(positions, "positions", torch.int32)
    out = rows.new_empty((*positions.shape, rows.shape[1]))
    _native.gather(*_matrix(rows), positions.data_ptr(), positions.numel(), out.data_ptr())
    return out


@direct
@op(
    f"pool(Tensor rows, {_BAGS}) -> Tensor",
    lambda rows, positions, offsets, *_: rows.new_empty((offsets.shape[0] - 1, rows.shape[1])),
)
def pool(
    rows: Tensor, positions: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool
) -> Tensor:
    """Each bag's weighted sum or mean; zeros for an empty bag."""
    rows, bags = plain(rows, "rows", torch.float32, 2), _Bags(positions, offsets, weights)
    out = rows.new_empty((bags.count, rows.shape[1]))
    _native.pool(*_matrix(rows), *bags.addresses(), mean, out.data_ptr())
    return out


@direct
@op("add_gathered_(Tensor(a!) sums, Tensor gradients, Tensor positions) -> ()", lambda *_: None)
def add_gathered_(sums: Tensor, gradients: Tensor, positions: Tensor) -> None:
    """Adds the gradient of `gather`'s rows to `sums`."""
    positions = plain(positions, "positions", torch.int32)
    gradients = _addable(sums, gradients, positions.shape)
    if positions.numel() == 0:
        return
    if gradients.dim() != 3:
        gradients = gradients.reshape(1, -1, sums.shape[1])
    outer, inner, _ = gradients.shape
    _native.add_gathered(
        *_matrix(sums), positions.data_ptr(),
        gradients.data_ptr(), outer, inner, gradients.stride(0), gradients.stride(1),
    )  # fmt: skip


@direct
@op(f"add_pooled_(Tensor(a!) sums, Tensor gradients, {_BAGS}) -> ()", lambda *_: None)
def add_pooled_(
    sums: Tensor,
    gradients: Tensor,
    positions: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    mean: bool,
) -> None:
    """Adds the gradient of `pool`'s rows to `sums`."""
    bags = _Bags(positions, offsets, weights)
    gradients = _addable(sums, gradients, (bags.count,))
    _native.add_pooled(
        *_matrix(sums), *bags.addresses(), mean, gradients.data_ptr(), gradients.stride(0)
    )


def _scratch(kernels: Any, rows: Tensor, positions: Tensor, bags: int) -> Tensor:
    return rows.new_empty(kernels.sum_scratch_bytes(positions.numel(), bags, rows.shape[1]) // 4)


@on_cuda("gather")
def _gather_on_gpu(rows: Tensor, positions: Tensor) -> Tensor:
    rows = plain(rows, "rows", torch.float32, 2)
    positions = plain(positions, "positions", torch.int32)
    if (kernels := cuda.find_kernels(device := cuda.device_of(rows, positions))) is None:
        return fallback.gather(rows, positions)
    out = rows.new_empty((*positions.shape, rows.shape[1]))
    cuda.launch(
        kernels.gather, device,
        *_matrix(rows), positions.data_ptr(), positions.numel(), out.data_ptr(),
    )  # fmt: skip
    return out


@on_cuda("pool")
def _pool_on_gpu(
    rows: Tensor, positions: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool
) -> Tensor:
    rows, bags = plain(rows, "rows", torch.float32, 2), _Bags(positions, offsets, weights)
    device = cuda.device_of(rows, positions, offsets, weights)
    if (kernels := cuda.find_kernels(device)) is None:
        return fallback.pool(rows, positions, bags.offsets, weights, mean)
    out = rows.new_empty((bags.count, rows.shape[1]))
    scratch = _scratch(kernels, rows, positions, bags.count)
    cuda.launch(
        kernels.pool, device,
        *_matrix(rows), *bags.addresses(), mean, scratch.data_ptr(), out.data_ptr(),
    )  # fmt: skip
    return out


@on_cuda("add_gathered_")
def _add_gathered_on_gpu(sums: Tensor, gradients: Tensor, positions: Tensor) -> None:
    positions = plain(positions, "positions", torch.int32)
    gradients = _addable(sums, gradients, positions.shape)
    if (kernels := cuda.find_kernels(device := cuda.device_of(sums, gradients, positions))) is None:
        return fallback.add_gathered_(sums, gradients, positions)
    if gradients.dim() != 3:
        gradients = gradients.reshape(1, positions.numel(), sums.shape[1])
    (outer, inner, _), scratch = gradients.shape, _scratch(kernels, sums, positions, 0)
    ordered, order = positions.view(-1).sort(stable=True)
    cuda.launch(
        kernels.add_gathered, device,
        *_matrix(sums), ordered.data_ptr(), order.data_ptr(), gradients.data_ptr(),
        outer, inner, gradients.stride(0), gradients.stride(1), scratch.data_ptr(),
    )  # fmt: skip


@on_cuda("add_pooled_")
def _add_pooled_on_gpu(
    sums: Tensor,
    gradients: Tensor,
    positions: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    mean: bool,
) -> None:
    bags = _Bags(positions, offsets, weights)
    gradients = _addable(sums, gradients, (bags.count,))
    device = cuda.device_of(sums, gradients, positions, offsets, weights)
    if (kernels := cuda.find_kernels(device)) is None:
        return fallback.add_pooled_(sums, gradients, positions, bags.offsets, weights, mean)
    scratch = _scratch(kernels, sums, positions, bags.count)
    ordered, order = bags.positions.sort(stable=True)
    cuda.launch(
        kernels.add_pooled, device,
        *_matrix(sums), *bags.addresses(), mean, ordered.data_ptr(), order.data_ptr(),
        gradients.data_ptr(), gradients.stride(0), scratch.data_ptr(),
    )  # fmt: skip
