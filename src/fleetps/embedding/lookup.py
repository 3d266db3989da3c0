"""Embedding and bag lookups over fetched rows, as autograd functions."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fleetps import ops
from fleetps.embedding.gradient import Part, across_streams, gathered_part
from fleetps.embedding.joint_batch import Expected
from fleetps.embedding.source import Findable, Found, RowSource
from fleetps.embedding.table import Table
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.util.torch_compat import jagged_like

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


class Bags(NamedTuple):
    """The arguments of `nn.EmbeddingBag` that say how ids are pooled."""

    offsets: Tensor | None
    weights: Tensor | None
    mode: str
    include_last_offset: bool
    padding: int | None

    def unnest(self, ids: Tensor) -> tuple[Tensor, "Bags"]:
        """Jagged ids bring their own offsets. Any others are returned as they are."""
        if not _is_jagged(ids) or ids.dim() != 2 or cast(Any, ids).lengths() is not None:
            return ids, self
        weights = self.weights
        weights = weights.values() if weights is not None and _is_jagged(weights) else weights
        offsets = cast(Any, ids).offsets()
        return ids.values(), self._replace(
            offsets=offsets, weights=weights, include_last_offset=True
        )


def uncompiled(forward: _Forward) -> _Forward:
    """`torch.compile` breaks its graph around a lookup. Where it may not, it gives this reason."""
    reason = "a fleetps table pulls its rows from the servers. Leave its lookups out of the graph"
    return cast(_Forward, torch.compiler.disable(forward, reason=reason))


def through_jagged(ids: Tensor, look_up: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Returns `look_up(ids, *arguments)`, and jagged rows for jagged ids."""
    if not _is_jagged(ids):
        return look_up(ids, *arguments)
    return jagged_like(ids, look_up(ids.values(), *arguments))


def _is_jagged(ids: object) -> bool:
    return type(ids) is not Tensor and isinstance(ids, Tensor) and ids.layout is torch.jagged


def embed(
    table: Table, located: Findable, ids: Tensor, padding: int | None, reads_padding: bool
) -> Tensor:
    """The padding gets no gradient. Unless the table `reads_padding`, it gives zeros."""
    is_plain = padding is None or not (is_padding := ids == padding).any()
    table.source.plain_table = table.reference if is_plain else None
    if is_plain and type(located) is Expected:
        out = located.batch.take_gathered(located.table, located.lookup)
        wants_gradient = table.placeholder.requires_grad and torch.is_grad_enabled()
        if out is not None and out.requires_grad == wants_gradient:
            return _as_output(table, out if ids.dim() == 1 else out.view(*ids.shape, table.dim))
    found = located.alone(ids)
    trained = found if is_plain else found.without(is_padding)
    read = found if reads_padding else trained
    return _watched(table, _Gather.apply(table.placeholder, table, read, trained))


def embed_bags(
    table: Table, source: RowSource, ids: Tensor, bags: Bags, unknown_as_zeros: bool
) -> Tensor:
    offsets, weights, mode, include_last_offset, padding = bags
    if weights is not None and (mode != "sum" or weights.shape != ids.shape):
        raise ValueError(
            f"per_sample_weights for {table.label} need mode='sum' and the ids' shape "
            f"{list(ids.shape)}, but the mode is {mode!r} and their shape {list(weights.shape)}."
        )
    bounds = _bounds(table, ids, offsets, include_last_offset)
    used = int(bounds[-1])
    ids = ids.reshape(-1)[:used]
    if weights is not None:
        weights = _beside(table.placeholder, weights.reshape(-1)[:used].float())
    found, source.plain_table = source.fetch(ids, unknown_as_zeros).alone(ids), None
    if padding is not None and (is_padding := ids == padding).any():
        found = found.without(is_padding)
    pooled = _Pool.apply(table.placeholder, weights, table, found, bounds, mode == "mean")
    return _watched(table, pooled)


def _beside(placeholder: Tensor, weights: Tensor) -> Tensor:
    if weights.is_cpu and not weights.requires_grad:
        return transfer.to_device(weights, placeholder.device)
    return weights.to(placeholder.device)


def _watched(table: Table, out: Tensor) -> Tensor:
    if out.grad_fn is not None:
        table.gradient.watch(out.grad_fn.next_functions[0][0])
    return _as_output(table, out)


def _as_output(table: Table, out: Tensor) -> Tensor:
    """Casts `out` from float32, in which all sums are made."""
    if not torch.is_grad_enabled():
        Table.evaluations[0] += 1
    dtype = table.placeholder.dtype
    return out if dtype is torch.float32 else out.to(dtype)


def _bounds(table: Table, ids: Tensor, offsets: Tensor | None, has_last: bool) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    if ids.dim() == 2 and offsets is None:
        return torch.arange(len(ids) + 1, device="cpu") * ids.shape[1]
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1 or offsets.is_floating_point():
        raise ValueError(
            f"the ids for {table.label} have shape {list(ids.shape)}. Pass 2-D ids with no "
            "offsets, or 1-D ids with 1-D integer offsets."
        )
    bounds = transfer.to_host(offsets).to(torch.int64, copy=True)
    if not has_last:
        bounds = torch.cat([bounds, bounds.new_full((1,), len(ids))])
    if not len(bounds) or bounds[0] != 0 or bounds[-1] > len(ids) or (bounds.diff() < 0).any():
        raise ValueError(
            f"the offsets for {table.label} must start at 0, never fall, and not pass the number "
            f"of ids, {len(ids)}. They are {offsets}."
        )
    return bounds


def _remember(ctx: Any, table: Table, found: Found, *more: Tensor | None) -> None:
    # Saved tensors are freed by backward, while attributes would live as long as the loss.
    ids, counts = found.batch.routed
    ctx.save_for_backward(ids, found.positions, *more)
    ctx.table, ctx.counts = table, counts if found.covers_batch else None


def _inputs(placeholder: Tensor, found: Found) -> tuple[Tensor, Tensor]:
    """Returns the fetched rows and the positions in them, on the module's device."""
    device = placeholder.device
    return found.batch.rows_on(device), transfer.to_device(found.positions, device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, table: Table, read: Found, trained: Found) -> Tensor:
        rows, positions = _inputs(placeholder, read)
        is_reusable = positions is not read.positions and trained.positions is read.positions
        _remember(ctx, table, trained, positions if is_reusable else None)
        return ops.gather(rows, positions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, positions, uploaded = ctx.saved_tensors
        part = gathered_part(ids, ctx.counts, positions, gradient, uploaded)
        return ctx.table.gradient.deliver(part, gradient), None, None, None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        weights: Tensor | None,
        table: Table,
        found: Found,
        bounds: Tensor,
        mean: bool,
    ) -> Tensor:
        (rows, positions), ctx.mean = _inputs(placeholder, found), mean
        bounds = transfer.to_device(bounds, rows.device)
        uploaded = None if positions is found.positions else positions
        _remember(
            ctx, table, found, uploaded, bounds, weights, rows if ctx.needs_input_grad[1] else None
        )
        return ops.pool(rows, positions, bounds, weights, mean)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, positions, uploaded, bounds, weights, rows = ctx.saved_tensors
        mean, of_table, of_weights, gradient = ctx.mean, None, None, gradient.detach()

        def add(sums: Tensor, at: Tensor) -> None:
            ops.add_pooled_(sums, gradient, at, bounds, weights, mean)

        if ctx.needs_input_grad[0]:
            on_gpu = across_streams(gradient, uploaded, bounds, weights)
            part = Part(ids, positions, ctx.counts, add, on_gpu, uploaded)
            of_table = ctx.table.gradient.deliver(part)
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled():
                raise FleetError(
                    f"per_sample_weights of {ctx.table.label} have no second derivative. Leave out "
                    "create_graph, or look the rows up unpooled and weight them yourself."
                )
            of_members = gradient.repeat_interleave(bounds.diff(), 0, output_size=len(positions))
            members = ops.gather(rows, positions if uploaded is None else uploaded)
            of_weights = (members * of_members).sum(1)
        return of_table, of_weights, None, None, None, None
