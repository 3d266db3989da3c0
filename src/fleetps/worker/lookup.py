"""Embedding and bag lookups over pulled rows, as autograd functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetps import ops
from fleetps.errors import FleetError
from fleetps.worker.pull import Pull
from fleetps.worker.row_gradient import Part
from fleetps.worker.table import Table


class Found(NamedTuple):
    """Where a lookup's ids lie in a pull."""

    pull: Pull
    positions: Tensor
    covers_pull: bool  # Every pulled id is among them, so the gradient needs no second routing.

    def without(self, ids: Tensor, padding: int | None) -> "Found":
        if padding is None or not (is_padding := ids == padding).any():
            return self
        return Found(self.pull, self.positions.masked_fill(is_padding, -1), False)


def find(table: Table, ids: Tensor, unknown_as_zeros: bool) -> Found:
    """Uses a prefetched pull that has all of `ids`, or else makes one."""
    for window in table.job.windows:
        if (pull := window.current.get((table, unknown_as_zeros))) is None:
            continue
        unique = pull.unique
        if pull.ids.numel() == ids.numel() and ops.equal_prefix([ids], pull.ids):
            same_shape = unique.positions.shape == ids.shape
            return Found(
                pull, unique.positions if same_shape else unique.positions.view(ids.shape), True
            )
        positions = ops.locate(unique.slots, unique.ids, ids)
        if ids.numel() == 0 or positions.min() >= 0:
            return Found(pull, positions, False)
    pull = Pull(table, ids, unknown_as_zeros)
    return Found(pull, pull.unique.positions, True)


def embed(read: Found, trained: Found) -> Tensor:
    """The rows of `read`. Their gradient goes to those of `trained`, which may lack padding."""
    table = read.pull.table
    return _watched(table, _Gather.apply(table.placeholder, read, trained))


def embed_bags(
    table: Table,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    *,
    mode: str,
    include_last_offset: bool,
    padding: int | None,
    unknown_as_zeros: bool,
) -> Tensor:
    """Takes its arguments as `nn.EmbeddingBag` does."""
    if weights is not None and (mode != "sum" or weights.shape != ids.shape):
        raise ValueError(
            f"per_sample_weights for {table.label} need mode='sum' and the ids' shape "
            f"{list(ids.shape)}, but the mode is {mode!r} and their shape {list(weights.shape)}."
        )
    bounds = _bounds(table, ids, offsets, include_last_offset)
    used = int(bounds[-1])
    ids = ids.reshape(-1)[:used]
    weights = None if weights is None else weights.reshape(-1)[:used].float()
    found = find(table, ids, unknown_as_zeros).without(ids, padding)
    return _watched(table, _Pool.apply(table.placeholder, weights, found, bounds, mode == "mean"))


def _watched(table: Table, out: Tensor) -> Tensor:
    if out.grad_fn is not None:
        table.gradient.watch(out.grad_fn.next_functions[0][0])
    return out


def _bounds(table: Table, ids: Tensor, offsets: Tensor | None, has_last: bool) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    if ids.dim() == 2 and offsets is None:
        return torch.arange(len(ids) + 1) * ids.shape[1]
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1 or offsets.is_floating_point():
        raise ValueError(
            f"the ids for {table.label} have shape {list(ids.shape)}. Pass 2-D ids with no "
            "offsets, or 1-D ids with 1-D integer offsets."
        )
    bounds = offsets.to(torch.int64, copy=True)
    if not has_last:
        bounds = torch.cat([bounds, bounds.new_full((1,), len(ids))])
    if not len(bounds) or bounds[0] != 0 or bounds[-1] > len(ids) or (bounds.diff() < 0).any():
        raise ValueError(
            f"the offsets for {table.label} must start at 0, never fall, and not pass the number "
            f"of ids, {len(ids)}. They are {offsets}."
        )
    return bounds


def _remember(ctx: Any, found: Found, *more: Tensor | None) -> None:
    # Saved tensors are freed by backward, while attributes would live as long as the loss.
    ctx.save_for_backward(found.pull.unique.ids, found.positions, *more)
    ctx.table = found.pull.table
    ctx.counts = found.pull.unique.counts if found.covers_pull else None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, read: Found, trained: Found) -> Tensor:
        _remember(ctx, trained)
        return ops.gather(read.pull.rows(), read.positions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ids, positions = ctx.saved_tensors
        gradient = gradient.detach() if gradient.requires_grad else gradient
        ctx.table.gradient.stash(
            Part(ids, positions, ctx.counts, lambda sums, at: ops.add_gathered_(sums, gradient, at))
        )
        return None, None, None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        weights: Tensor | None,
        found: Found,
        bounds: Tensor,
        mean: bool,
    ) -> Tensor:
        rows, ctx.mean = found.pull.rows(), mean
        _remember(ctx, found, bounds, weights, rows if ctx.needs_input_grad[1] else None)
        return ops.pool(rows, found.positions, bounds, weights, mean)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None, None, None]:
        ids, positions, bounds, weights, rows = ctx.saved_tensors
        mean, of_weights, gradient = ctx.mean, None, gradient.detach()

        def add(sums: Tensor, at: Tensor) -> None:
            ops.add_pooled_(sums, gradient, at, bounds, weights, mean)

        if ctx.needs_input_grad[0]:
            ctx.table.gradient.stash(Part(ids, positions, ctx.counts, add))
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled():
                raise FleetError(
                    f"per_sample_weights of {ctx.table.label} have no second derivative. Leave out "
                    "create_graph, or look the rows up unpooled and weight them yourself."
                )
            of_members = gradient.repeat_interleave(bounds.diff(), dim=0)
            of_weights = (ops.gather(rows, positions) * of_members).sum(1)
        return None, of_weights, None, None, None
