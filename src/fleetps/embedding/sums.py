"""A table's gradient as a script sees it: a tensor that knows which id each of its rows is for.

Clipping, scaling and the like run on the rows that the step touched, and so cost next to nothing.
For any other operation a stock table's gradient is first spread over all rows, so that the result
is torch's. A `SparseEmbedding` has no such form, so there a row cannot be chosen by its position.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from fleetps import ops
from fleetps.embedding.source import RoutedIds
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.ops.ids import Span
from fleetps.util import torch_compat
from fleetps.util.torch_compat import tree_leaves, tree_map_only

aten = torch.ops.aten

_ALIASES = {aten.detach, aten.alias, aten.detach_}
_COPIES = {aten.clone, aten.zeros_like, torch_compat.to_copy_op}
_SCALINGS = {aten.mul, aten.mul_, aten.div, aten.div_}
_TOTALS = {aten.sum, aten.any, aten.linalg_vector_norm}  # Rows of zeros add nothing to these.
_EXTREMES = {aten.max, aten.min, aten.amax, aten.amin}
_ROW_CHOICES = {
    aten.select, aten.slice, aten.index_select, aten.index_fill, aten.index_fill_, aten.index_add,
    aten.index_add_, aten.index_copy, aten.index_copy_,
}  # fmt: skip


@dataclass(slots=True, eq=False)
class RowSums:
    """The sum of the gradients of each id. The tensors of one gradient all share this object."""

    label: str
    size: int | None  # The number of rows in a stock table.
    span: Span
    routed: RoutedIds  # The ids that the lookups touched.
    values: Tensor  # A row for each of those ids, or for every id if `is_spread`.
    is_whole: bool  # Whether the script sees it with the shape of the whole table.
    warn_of_cost: Callable[[str], None]
    is_spread: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.size if self.is_whole and self.size is not None else len(self.values)
        return rows, *self.values.shape[1:]

    def device_ids(self) -> Tensor:
        return transfer.to_device(self.routed.ids, self.values.device)

    def whole(self) -> Tensor:
        """Returns a row for every id. Unless `is_spread`, that is a copy."""
        if self.is_spread:
            return self.values
        if self.size is None:
            raise FleetError(
                f"the .grad of {self.label} has a row for each distinct id of the step, in no "
                "order, so a row cannot be chosen by its position. To keep some ids from training, "
                "detach their looked-up rows."
            )
        self.warn_of_cost("an operation on its .grad needs all of the rows")
        rows = self.values.new_zeros(self.size, *self.values.shape[1:])
        return rows.index_copy_(0, self.device_ids(), self.values)

    def spread(self) -> Tensor:
        self.values, self.is_spread, self.is_whole = self.whole(), True, True
        return self.values

    def gather(self) -> tuple[RoutedIds, Tensor]:
        """Returns the ids that were touched or whose rows a script has set, and their rows."""
        if not self.is_spread:
            return self.routed, self.values
        nonzero = transfer.to_host(self.values.any(1)).nonzero()[:, 0]
        unique = ops.Unique(torch.cat([self.routed.ids, nonzero]), self.span)
        rows = self.values.index_select(0, transfer.to_device(unique.ids, self.values.device))
        return RoutedIds(unique.ids, unique.counts), rows

    def become(self, other: "RowSums") -> None:
        self.routed, self.values = other.routed, other.values
        self.is_whole, self.is_spread = other.is_whole, other.is_spread

    def clear(self) -> None:
        """As with torch's sparse gradients, the ids go too, and their rows get no update."""
        self.routed = RoutedIds(self.routed.ids[:0], [0] * len(self.routed.counts))
        self.values, self.is_spread = self.values.new_empty(0, self.values.shape[1]), False


class GradientTensor(Tensor):
    """What `.grad` gives. It has no memory of its own, and passes each operation to `sums`."""

    sums: RowSums
    __torch_function__ = torch_compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, sums: RowSums) -> "GradientTensor":
        tensor = torch_compat.make_wrapper(cls, sums.shape, sums.values)
        tensor.sums = sums
        return cast(GradientTensor, tensor)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = kwargs or {}, op.overloadpacket
        if packet in _ALIASES:
            return GradientTensor(args[0].sums)
        if packet is aten.zero_:
            args[0].sums.clear()
            return args[0]
        if packet in torch_compat.LIST_OPS and _takes_rows_of_each(op, args, kwargs):
            return _run_on_each(op, args, kwargs)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        return _run(op, args, kwargs, operands)

    def __getitem__(self, index: Any) -> Tensor:
        return self._indexed(index)[_plain(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._indexed(index)[_plain(index)] = _plain(value)

    def _indexed(self, index: Any) -> Tensor:
        """A mask that was made from the gradient itself fits its rows. A number means an id."""
        first: Any = next(iter(index), ...) if isinstance(index, tuple) else index
        is_mask = isinstance(first, Tensor) and first.dtype is torch.bool and first.dim() > 0
        takes_all = first is ... or first is None or (type(first) is slice and first == slice(None))
        fits = len(first) == len(self.sums.values) if is_mask else takes_all
        return self.sums.values if fits and not self.sums.is_whole else self.sums.spread()

    @property
    def data(self) -> Tensor:
        return GradientTensor(self.sums)

    @data.setter
    def data(self, values: Tensor) -> None:
        self.sums.become(as_sums(values, self.sums))

    # A script that was written for torch's sparse gradients may call these.

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.sums.values if self.sums.size is None else self.sums.whole()

    def coalesce(self) -> Tensor:
        return as_sparse(self.sums).coalesce()

    def _indices(self) -> Tensor:
        return transfer.to_device(self.sums.gather()[0].ids, self.device)[None]

    def _values(self) -> Tensor:
        return self.sums.gather()[1]

    def _nnz(self) -> int:
        return len(self._values())

    # These need real memory.

    def numpy(self, *, force: bool = False) -> Any:
        return _plain(self).numpy(force=force)

    def tolist(self) -> Any:
        return _plain(self).tolist()

    def data_ptr(self) -> Any:
        return _plain(self).data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.sums.whole() if self.sums.is_whole else self.sums.values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


torch_compat.allow_in_list_ops(GradientTensor)


def as_sums(given: Tensor, like: RowSums) -> RowSums:
    """Takes a tensor that a script has computed from the gradient `like`."""
    if isinstance(given, GradientTensor):
        return given.sums
    if like.size is not None and given.shape == (like.size, like.values.shape[1]):
        return replace(like, values=given.detach().to_dense(), is_whole=True, is_spread=True)
    if given.shape == like.shape and not given.is_sparse:
        return replace(like, values=given.detach())
    raise FleetError(
        f"the .grad of {like.label} has shape {list(like.shape)}, and was given a tensor of shape "
        f"{list(given.shape)}. Compute the new gradient from the one that it replaces."
    )


def as_sparse(sums: RowSums) -> Tensor:
    if sums.size is None:
        raise FleetError(
            f"the .grad of {sums.label} is a dense tensor with a row for each distinct id of the "
            "step, and has no sparse form. Use it as it is."
        )
    routed, rows = sums.gather()
    ids = transfer.to_device(routed.ids, rows.device)
    return torch.sparse_coo_tensor(
        ids[None], rows, (sums.size, rows.shape[1]), check_invariants=False
    )


def _plain(value: Any) -> Any:
    """Puts ordinary tensors, of the shape that the script sees, in place of gradients."""
    return tree_map_only(
        GradientTensor, lambda g: g.sums.spread() if g.sums.is_whole else g.sums.values, value
    )


def _rows_or_zero(gradient: GradientTensor) -> Tensor:
    """A row of zeros stands for the untouched rows, so an empty batch has a largest entry too."""
    values = gradient.sums.values
    return values if len(values) else values.new_zeros(1, *values.shape[1:])


def _takes_rows_of_each(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether an operation on a list of tensors leaves rows of zeros as they are."""
    kind, other = torch_compat.LIST_OPS[op.overloadpacket], args[1] if len(args) > 1 else 2
    if kind in ("zero", "unscale"):
        return True
    if isinstance(other, Tensor):
        return kind == "scale" and other.numel() == 1
    if not isinstance(other, int | float):
        return False
    return kind == "scale" or (other <= 0 if kind == "clamp_min" else other >= 0)


def _run_on_each(op: Any, args: Any, kwargs: Any) -> Any:
    tensors = args[0]
    if torch_compat.LIST_OPS[op.overloadpacket] == "zero":
        for tensor in tensors:
            tensor.zero_()
        return None
    rows = [_rows_or_zero(t) if isinstance(t, GradientTensor) else t for t in tensors]
    return op(rows, *args[1:], **kwargs)


def _run(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    ours = [tensor for tensor in operands if isinstance(tensor, GradientTensor)]
    sums, packet = ours[0].sums, op.overloadpacket
    written = [t for t in torch_compat.written_by(op, args, kwargs) if isinstance(t, Tensor)]
    others = [t for t in operands if not isinstance(t, GradientTensor) and t.numel() != 1]
    are_alike = all(_have_the_same_rows(each.sums, sums) for each in ours)
    if len(operands) == 1 and _is_total(op, args, sums):
        return op(_rows_or_zero(ours[0]), *args[1:], **kwargs)
    if sums.is_whole:
        stays_compact = are_alike and not others and _keeps_zeros(op, args, kwargs, operands)
    else:
        meets_table = any(sums.size is not None and t.shape[-2:-1] == (sums.size,) for t in others)
        chooses_rows = packet in _ROW_CHOICES and _chooses_rows(op, args)
        stays_compact = are_alike and not meets_table and not chooses_rows
    if not are_alike and sums.size is None:
        raise FleetError(
            f"two gradients of {sums.label} are for different ids, and cannot be combined. Let "
            "backward() add them up, or weight the losses."
        )

    def unwrap(gradient: GradientTensor) -> Tensor:
        if stays_compact:
            return gradient.sums.values
        is_aliased = op.is_view or any(gradient is tensor for tensor in written)
        return gradient.sums.spread() if is_aliased else gradient.sums.whole()

    plain_args, plain_kwargs = tree_map_only(GradientTensor, unwrap, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if written:
        return written[0] if isinstance(result, Tensor) else result
    is_rowwise = torch.Tag.pointwise in op.tags or packet in _COPIES
    if not (is_rowwise and isinstance(result, Tensor) and result.layout is torch.strided):
        return result
    if stays_compact and result.shape == sums.values.shape:
        return GradientTensor(replace(sums, values=result))
    if packet in _SCALINGS and len(ours) == 1 and result.shape == (sums.size, sums.shape[1]):
        # In torch a masked sparse gradient is still sparse, and leaves the other rows alone.
        return GradientTensor(as_sums(result, sums)) if not result.requires_grad else result
    return result


def _have_the_same_rows(a: RowSums, b: RowSums) -> bool:
    if a.is_spread or b.is_spread:
        return a.is_spread and b.is_spread
    return a.routed.ids is b.routed.ids or torch.equal(a.routed.ids, b.routed.ids)


def _is_total(op: Any, args: Any, sums: RowSums) -> bool:
    """Whether it reduces all dimensions, and needs none of the rows that were not touched."""
    packet, (first, second) = op.overloadpacket, (*args[1:], None, None)[:2]
    if packet not in _TOTALS and (packet not in _EXTREMES or sums.is_whole):
        return False
    order, dims = (first, second) if packet is aten.linalg_vector_norm else (None, first)
    takes_all = dims is None or (isinstance(dims, list) and len(dims) != 1)
    return takes_all and (order or 0) >= 0


def _keeps_zeros(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> bool:
    """Whether it works entry by entry, and would leave the untouched rows zero."""
    packet = op.overloadpacket
    if packet in _COPIES or (packet in _SCALINGS and sum(t.dim() == 2 for t in operands) == 1):
        return isinstance(args[0], GradientTensor) or packet is aten.mul
    numbers = [tensor for tensor in operands if not isinstance(tensor, GradientTensor)]
    if torch.Tag.pointwise not in op.tags or not all(tensor.is_cpu for tensor in numbers):
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or "out" in kwargs:
        return False
    zeros, named = tree_map_only(
        Tensor,
        lambda t: t.clone() if t.numel() == 1 and t.is_cpu else torch.zeros(1, 1, dtype=t.dtype),
        (args, kwargs),
    )
    return isinstance(result := op(*zeros, **named), Tensor) and not result.any()


def _chooses_rows(op: Any, args: Any) -> bool:
    dim, start, end, step = (*args[1:], None, None, None, None)[:4]
    if op.overloadpacket is aten.slice and not start and (end is None or end >= 2**62):
        return step not in (None, 1) and not (dim or 0) % 2
    return not (dim or 0) % 2
