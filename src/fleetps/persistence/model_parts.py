"""Sorts a model into what an export holds: named tables, stock tables and the other weights."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fleetps import _native
from fleetps.embedding import rewrite
from fleetps.embedding.named import table_modules
from fleetps.embedding.stock import StockTable
from fleetps.errors import ConfigurationError
from fleetps.formats import row_dtypes
from fleetps.formats.delta import Change
from fleetps.formats.row_dtypes import RowDtype
from fleetps.protocol.messages import DeltaPiece
from fleetps.protocol.specs import Floats, Numbers
from fleetps.serving.keys import weights_of
from fleetps.serving.mapped_table import MappedRows
from fleetps.training import discovery
from fleetps.training.job import Job
from fleetps.training.remote_rows import RemoteRows

_INDEX_BYTES = 16  # For each row, a table's file has an id and a position.


class Stock(NamedTuple):
    keys: list[str]  # A tied weight has several.
    rows: int
    dtype: torch.dtype
    label: str


class ModelParts:
    """Make it, and call `read_weights`, under the worker's `operation_lock`."""

    def __init__(self, job: Job, model: nn.Module, row_dtype: RowDtype) -> None:
        self._job, self._model, self.row_dtype = job, model, row_dtype
        self.named = {module.name: module._table for module in table_modules(self._model)}
        # A table that was itself loaded from an export is on no server. Only a load changes it.
        sources = (table.source for table in self.named.values())
        loaded = [weakref.ref(each.rows) for each in sources if isinstance(each, MappedRows)]
        self._names = {
            table.source: name
            for name, table in self.named.items()
            if isinstance(table.source, RemoteRows) and table.source.attach()
        }
        on_servers = {
            id(table.placeholder): (remote, table)
            for plan in job.plans
            for remote, table in plan.remote_rows.items()
            if isinstance(table, StockTable)
        }
        self.stock: dict[RemoteRows, Stock] = {}
        forms = {}
        for key, weight in self._weights().items():
            forms[key] = weight.dtype, weight.shape
            if id(weight) in on_servers:
                remote, table = on_servers[id(weight)]
                stock = Stock([], table.size, weight.dtype, table.label)
                self.stock.setdefault(remote, stock).keys.append(key)
        self.remote = [*self._names, *self.stock]
        tables = [(r.key, self._names.get(r) or self.stock[r].keys) for r in self.remote]
        # A delta can follow only an export that agrees with it in all of this.
        self.form = forms, list(self.named), tables, loaded, row_dtype, job.adopted_loads

    def change(self, table: RemoteRows, piece: DeltaPiece) -> Change:
        rows, stock = piece.rows.reshape(-1, table.dim), self.stock.get(table)
        if stock and stock.dtype is not torch.float32:
            rows = torch.from_numpy(rows).to(stock.dtype).float().numpy()
        values = self.encode(rows, stock.label if stock else table.key)
        name = stock.keys if stock else self._names[table]
        return Change(name, table.dim, piece.removed, piece.ids, values)

    def encode(self, rows: Floats, label: str) -> Numbers:
        return row_dtypes.encode(rows, self.row_dtype, label)

    def table_bytes(self) -> int:
        """About what the named tables would take in an export now."""
        forms = {table: row_dtypes.stored_form(table.dim, self.row_dtype) for table in self._names}
        return sum(
            table.num_rows() * (np.dtype(item).itemsize * width + _INDEX_BYTES)
            for table, (item, width) in forms.items()
        )

    def read_weights(self) -> dict[str, Tensor]:
        """Copies all but the stock tables. The worker's own values may differ from the servers'."""
        on_servers = {
            id(parameter): values.to(parameter.dtype)
            for plan in self._job.plans
            for group in plan.dense
            for parameter, values in zip(
                group.parameters, group.unflatten(group.read(0)), strict=True
            )
        }
        stock_keys = {key for stock in self.stock.values() for key in stock.keys}
        return {
            key: on_servers[id(weight)] if id(weight) in on_servers else weight.detach().clone()
            for key, weight in self._weights().items()
            if key not in stock_keys
        }

    def _weights(self) -> dict[str, Tensor]:
        with rewrite.without_rows():
            return {key: weight for key, (_, weight) in weights_of(self._model).items()}


def hash_of(weight: Tensor) -> int | None:
    """A tensor that no file can hold gets None, and its error when it is written."""
    if weight.is_meta or weight.is_quantized or weight.is_nested:
        return None
    values = torch.empty(weight.shape, dtype=weight.dtype, device="cpu").copy_(weight)
    as_bytes = values.view(-1).view(torch.uint8).numpy() if values.numel() else np.zeros(1, "u1")
    return int(_native.hash_rows(as_bytes[None])[0])


def find_model(job: Job, given: nn.Module | None, earlier: nn.Module | None) -> nn.Module:
    """The search visits every object, which is too slow for each delta. `earlier` spares it."""
    if given is not None:
        if not isinstance(given, nn.Module):
            raise ConfigurationError(f"model is a {type(given).__name__}. Pass a module.")
        return given
    trained = {id(p) for plan in job.plans for p in plan.parameters()}
    if not (earlier is None or discovery.models) and trained <= set(map(id, earlier.parameters())):
        return earlier
    found = list(discovery.models) or [
        root
        for root in discovery.Survey().roots
        if trained and trained <= set(map(id, root.parameters()))
    ]
    if len(found) != 1:
        names = ", ".join(type(each).__name__ for each in found)
        cause = f"there are several ({names})" if found else "no module holds all that is trained"
        raise ConfigurationError(
            f"save_inference_model cannot tell which model to save: {cause}. Pass model=."
        )
    return found[0]
