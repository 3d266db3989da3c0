"""Makes a stock table's `.weight` the table: a read gives the trained rows, and an edit counts.

torch shows every call on these tensors to `__torch_function__`. Lookups through the module, and a
step, make no such call, so a model that leaves its weight alone pays nothing.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fleetps.embedding import lookup
from fleetps.embedding.placeholder import TableParameter
from fleetps.embedding.stock import StockTable
from fleetps.errors import FleetError
from fleetps.util import signals, torch_compat
from fleetps.util.torch_compat import version_of, without_subclasses

# These properties give the values. Any other only describes the tensor.
_VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real"}
_DESCRIPTIONS = {
    "__len__", "__hash__", "__dir__", "dim", "ndimension", "size", "numel", "nelement", "stride",
    "storage_offset", "element_size", "get_device", "is_contiguous", "is_floating_point",
    "is_complex", "is_inference", "is_pinned", "is_shared", "is_neg", "is_conj", "has_names",
    "requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook",
    "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "empty_like", "zeros_like",
    "ones_like", "full_like", "rand_like", "randn_like", "grad", "backward",
}  # fmt: skip
# These take only the shape, dtype or device of their second argument.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# What these return can change the values without torch's knowledge.
_EXPORTS = {"numpy", "__array__", "__dlpack__"}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_call(cls: type, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, name = kwargs or {}, getattr(call, "__name__", "")
    if name in ("__get__", "__set__"):
        is_about_values = getattr(call.__self__, "__name__", "") in _VIEW_PROPERTIES
    else:
        is_a_pattern = name in _LIKE_ANOTHER and type(args[0]) is Tensor
        is_about_values = name not in _DESCRIPTIONS and not is_a_pattern
    for given in args[:2]:
        if table := _table_of(given):
            table.is_access_open = False
    if not is_about_values:
        with without_subclasses():
            return call(*args, **kwargs)
    if call in _LOOKUPS and (rows := _LOOKUPS[call](*args, **kwargs)) is not None:
        return rows
    ours = [(t, table) for t in _tensors([*args, *kwargs.values()]) if (table := _table_of(t))]
    with without_subclasses():
        for _, table in ours:
            _before_read(table)
        if any(not issubclass(kind, _OURS) and kind is not Tensor for kind in types):
            return NotImplemented  # The other subclass takes the call, on the refreshed rows.
        before = [_version(tensor) for tensor, _ in ours]
        result = call(*args, **kwargs)
        for (tensor, table), version in zip(ours, before, strict=True):
            if _version(tensor) != version or name in _EXPORTS or name == "__set__":
                table.note_edit()
            for made in _tensors([result]):
                if type(made) is Tensor and torch_compat.share_memory(made, tensor):
                    _make_view(made, table)
    return result


class TableWeight(TableParameter):
    __torch_function__: Any = classmethod(_on_call)

    def _ordinary(self) -> nn.Parameter:
        if table := _table_of(self):
            table.refresh()
        return super()._ordinary()


class WeightView(Tensor):
    """A tensor over the weight's memory, such as its `.data`, which a script may keep for long."""

    __torch_function__: Any = classmethod(_on_call)
    _fleetps_weight: Tensor  # A fresh optimizer gives the same weight another table.

    def _ordinary(self) -> Tensor:
        if table := _table_of(self):
            table.refresh()
        with without_subclasses():
            if isinstance(self, nn.Parameter):
                return nn.Parameter(self.detach(), self.requires_grad)
            return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._ordinary(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self._ordinary(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())


_OURS = TableWeight, WeightView

# A lookup hides its own calls from `_on_call`, but must not hide those of a signal handler.
signals.around_handler = torch_compat.with_subclasses


def _make_view(tensor: Tensor, table: StockTable) -> None:
    vars(tensor)["_fleetps_weight"] = table.placeholder
    tensor.__class__ = WeightView


def is_plain_call(table: StockTable) -> bool:
    """False under `torch.func` or `torch.export`, which need torch's own lookup on the weight."""
    if torch.jit.is_tracing():
        raise tracing_error(table.label)
    return not torch_compat.is_transforming()


def tracing_error(label: str) -> FleetError:
    return FleetError(
        f"TorchScript would read the worker's copy of {label} and never fetch the trained rows. "
        "Script or trace a copy.deepcopy() of the model, or only its dense parts."
    )


def _table_of(tensor: Tensor) -> StockTable | None:
    """There is none once the job has ended, and the weight is an ordinary parameter again."""
    weight = tensor._fleetps_weight if isinstance(tensor, WeightView) else tensor
    table = weight._fleetps_table() if isinstance(weight, TableWeight) else None
    return cast(StockTable, table) if table and isinstance(table.placeholder, TableWeight) else None


def _before_read(table: StockTable) -> None:
    if torch.jit.is_tracing():
        raise tracing_error(table.label)
    with torch_compat.without_transforms():
        table.note_read()
        table.gradient.watch_parameter()


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _version(tensor: Tensor) -> object:
    """A tensor from inference mode counts no versions, so any call may have changed it."""
    return object() if tensor.is_inference() else version_of(tensor)


def _pulls_rows(weight: Tensor, is_sparse: bool, scales: bool) -> StockTable | None:
    """Returns the table if a pull gives what torch's lookup would, in its gradient too."""
    table = _table_of(weight)
    if table is None or weight is not table.placeholder or scales or not is_plain_call(table):
        return None
    return table if is_sparse or not (table.is_sparse and torch.is_grad_enabled()) else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if (table := _pulls_rows(weight, sparse, scale_grad_by_freq)) is None:
        return None
    if padding_idx is not None and not -table.size <= padding_idx < table.size:
        return None
    padding = None if padding_idx is None else padding_idx % table.size
    stock = functools.partial(functional.embedding, weight=weight)
    return lookup.through_jagged(input, table.embed, padding, max_norm, norm_type, stock)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    if (table := _pulls_rows(weight, sparse, scale_grad_by_freq)) is None:
        return None
    is_inside = padding_idx is None or -table.size <= padding_idx < table.size
    if mode not in ("sum", "mean") or not is_inside:
        return None
    padding = None if padding_idx is None else padding_idx % table.size
    bags = lookup.Bags(offsets, per_sample_weights, mode, include_last_offset, padding)
    input, bags = bags.unnest(input)
    stock = functools.partial(functional.embedding_bag, weight=weight, offsets=bags.offsets)
    return table.embed_bags(input, bags, max_norm, norm_type, stock)


_LOOKUPS: dict[object, Callable[..., Tensor | None]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
}
