"""Turns the lookups of stock `nn.Embedding` and `nn.EmbeddingBag` modules into pulls.

A module's class is swapped for one that has `Rewritten` just above the stock class, so a
subclass's own `forward`, its hooks and `isinstance` all keep working.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fleetps.embedding import lookup
from fleetps.embedding.stock import StockTable
from fleetps.embedding.table import Table, as_ids
from fleetps.errors import ConfigurationError, FleetError
from fleetps.util.torch_compat import own_parameters, reduce_as, version_of

Stock = nn.Embedding | nn.EmbeddingBag


def check_rewritable(module: Stock, label: str) -> None:
    for is_set, option, advice in (
        (module.max_norm is not None, "max_norm", "Normalise the looked-up rows instead"),
        (module.scale_grad_by_freq, "scale_grad_by_freq", "Leave it out"),
        (getattr(module, "mode", None) == "max", "mode='max'", "Use 'sum' or 'mean'"),
        (module.weight.dim() != 2, "a weight that is no matrix", "Reshape it"),
    ):
        if is_set:
            raise ConfigurationError(
                f"the sparse embedding of {label} has {option}, which the servers cannot apply. "
                f"{advice}, or build it with sparse=False. The model is unchanged."
            )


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
        table = self._fleetps_table
        if own_parameters(self).get("weight") is not table.placeholder:
            raise FleetError(
                f"{table.label} was replaced after distributed_optimizer, so the servers no longer "
                "train this module. Copy values into it with load_state_dict(assign=False)."
            )
        table.check_unedited()
        return table, False

    def _ids(self, input: Tensor, stock_forward: Callable[[Tensor], Tensor]) -> Tensor:
        self._source()
        table = self._fleetps_table
        ids = as_ids(input, table.label)
        low, high = map(int, ids.aminmax()) if ids.numel() else (0, -1)
        if low < 0 or high >= table.size:
            detail = (
                f"id {low if low < 0 else high} is outside the {table.size} rows of {table.label}"
            )
            try:
                if input.is_cpu and table.placeholder.is_cpu:  # A GPU would assert, and be lost.
                    stock_forward(ids)
            except (IndexError, RuntimeError) as error:  # Which one depends on the module.
                raise type(error)(f"{error}: {detail}") from None
            raise IndexError(detail)
        return ids

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._fleetps_table.refresh()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        table = self._fleetps_table
        version = version_of(table.placeholder)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if version_of(table.placeholder) != version:
            table.upload()
        self._source()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, by deepcopy or pickle, is a stock module with the trained rows."""
        self._fleetps_table.refresh()
        state = {k: v for k, v in self.__getstate__().items() if not k.startswith("_fleetps_")}
        return reduce_as(self._fleetps_class, state)


class _Embedding(Rewritten, nn.Embedding):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        ids = self._ids(input, super().forward)
        found = self._fleetps_table.source.fetch(ids, False)
        # As in torch, the padding row reads as what it holds, and gets no gradient.
        return lookup.embed(self._fleetps_table, found, found.without(ids, self.padding_idx))


class _EmbeddingBag(Rewritten, nn.EmbeddingBag):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        stock = functools.partial(
            super().forward, offsets=offsets, per_sample_weights=per_sample_weights
        )
        return lookup.embed_bags(
            self._fleetps_table,
            self._ids(input, stock),
            offsets,
            per_sample_weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding=self.padding_idx,
            unknown_as_zeros=False,
        )
