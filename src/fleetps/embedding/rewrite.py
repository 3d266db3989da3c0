"""Turns the lookups of stock `nn.Embedding` and `nn.EmbeddingBag` modules into pulls.

A module's class is swapped for one that has `Rewritten` just above the stock class, so a
subclass's own `forward`, its hooks and `isinstance` all keep working.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fleetps.dense import loads
from fleetps.embedding import lookup, weight
from fleetps.embedding.stock import StockTable
from fleetps.embedding.table import Table
from fleetps.errors import FleetError
from fleetps.util.torch_compat import (
    is_captured,
    own_parameters,
    reduce_as,
    version_of,
    without_subclasses,
)

Stock = nn.Embedding | nn.EmbeddingBag

_lists_rows = contextvars.ContextVar("lists_rows", default=True)


@contextlib.contextmanager
def without_rows() -> Iterator[None]:
    """In the block, `state_dict()` lists a stock table's weight and does not refresh it."""
    token = _lists_rows.set(False)
    try:
        yield
    finally:
        _lists_rows.reset(token)


def unsupported_option(module: Stock) -> tuple[str, str] | None:
    """Names an option that needs a dense gradient in torch too, and says what to do about it."""
    if module.scale_grad_by_freq:
        return "scale_grad_by_freq", "Leave it out"
    if getattr(module, "mode", None) == "max":
        return "mode='max'", "Use 'sum' or 'mean'"
    return None if module.weight.dim() == 2 else ("a weight that is no matrix", "Reshape it")


def rewrite(module: Stock, table: StockTable) -> None:
    original: type = type(module)
    module.__dict__.update(_fleetps_table=table, _fleetps_class=original)
    module.__class__ = _rewritten_class(original)


def restore(module: Stock) -> None:
    module.__class__ = module.__dict__.pop("_fleetps_class")
    del module.__dict__["_fleetps_table"]


@functools.cache
def _rewritten_class(original: type) -> type:
    ours = _Embedding if issubclass(original, nn.Embedding) else _EmbeddingBag
    bases = (ours,) if original in (nn.Embedding, nn.EmbeddingBag) else (original, ours)
    return type(original.__name__, bases, {})


class Rewritten(nn.Module):
    _fleetps_table: StockTable
    _fleetps_class: type

    def _source(self) -> tuple[Table, bool]:
        """Returns the table, and whether an unknown id reads as zeros. Here none is unknown."""
        return self._fleetps_table, False

    def _pulls_rows(self, input: object) -> bool:
        """False while another tensor stands in for the weight, as under `functional_call`."""
        table = self._fleetps_table
        is_own = own_parameters(self).get("weight") is table.placeholder
        return is_own and weight.is_plain_call(table) and not isinstance(input, Proxy)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not is_captured():
            self._fleetps_table.note_access(not (self.training and torch.is_grad_enabled()))
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not (table := self._fleetps_table).placeholder:
            raise FleetError(
                f"{table.label} cannot be replaced after distributed_optimizer, since the servers "
                "would go on training the old one. Copy values into it, as "
                "load_state_dict(assign=False) does."
            )
        super().register_parameter(name, param)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not _lists_rows.get():
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        (table := self._fleetps_table).verify()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        loads.refresh_for(destination, [table])
        table.refresh()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A load sets every row, even one whose value this worker has already."""
        table = self._fleetps_table
        if isinstance(given := args[0].get(args[1] + "weight"), Tensor):
            given.detach()  # If that is a view of a table, this refreshes it.
        with without_subclasses():
            version = version_of(table.placeholder)
            super()._load_from_state_dict(*args, **kwargs)
            if version_of(table.placeholder) != version:
                table.note_load()

    def __prepare_scriptable__(self) -> NoReturn:
        raise weight.tracing_error(self._fleetps_table.label)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, by deepcopy or pickle, is a stock module with the trained rows."""
        state = {k: v for k, v in self.__getstate__().items() if not k.startswith("_fleetps_")}
        return reduce_as(self._fleetps_class, state)


class _Embedding(Rewritten, nn.Embedding):
    @lookup.uncompiled
    def forward(self, input: Tensor) -> Tensor:
        if not self._pulls_rows(input):
            return super().forward(input)
        table, options = self._fleetps_table, (self.padding_idx, self.max_norm, self.norm_type)
        return lookup.through_jagged(input, table.embed, *options, super().forward)


class _EmbeddingBag(Rewritten, nn.EmbeddingBag):
    @lookup.uncompiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not self._pulls_rows(input):
            return super().forward(input, offsets, per_sample_weights)
        options = self.mode, self.include_last_offset, self.padding_idx
        input, bags = lookup.Bags(offsets, per_sample_weights, *options).unnest(input)
        stock = functools.partial(
            super().forward, offsets=bags.offsets, per_sample_weights=bags.weights
        )
        return self._fleetps_table.embed_bags(input, bags, self.max_norm, self.norm_type, stock)
