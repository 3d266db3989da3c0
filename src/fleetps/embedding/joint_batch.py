"""The rows for a batch's lookups in several tables of one width, which are fetched together."""

import abc
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetps import ops
from fleetps.embedding.joint_gather import JointGather, Layout
from fleetps.embedding.source import Found, RoutedIds, RowSource
from fleetps.embedding.table import Table
from fleetps.ops import transfer

# A model may look the same ids up again, as DeepFM does. Each repeat gathers for all of the tables.
_MAX_GATHERS = 4


class JointBatch(abc.ABC):
    """Its matrix of rows has those of each table in turn."""

    def __init__(self, lookups: dict[RowSource, list[Tensor]]) -> None:
        self.sources = list(lookups)
        self.unique = ops.UniqueByTable(lookups.values(), [source.span for source in lookups])
        self.layout = Layout(self.unique)
        self._uploaded: tuple[Tensor, torch.device, transfer.CrossStream] | None = None
        self._gathers: list[JointGather] = []

    @abc.abstractmethod
    def rows(self, table: int) -> Tensor:
        """Returns all of the rows, fresh enough for a lookup in that table."""

    def rows_on(self, table: int, device: torch.device) -> Tensor:
        """All lookups share one copy on a GPU."""
        rows, uploaded = self.rows(table), self._uploaded
        if device.type == "cpu":
            return rows
        if uploaded is None or uploaded[0] is not rows or uploaded[1] != device:
            copy = transfer.CrossStream(transfer.to_device(rows, device))
            self._uploaded = uploaded = rows, device, copy
        return uploaded[2].take()[0]

    def count_ids(self) -> list[int]:
        """Returns how many ids it expects each table to be asked for."""
        sizes = iter(self.unique.sizes)
        return [sum(itertools.islice(sizes, count)) for count in self.unique.lookup_counts]

    def find(self, table: int, ids: Tensor) -> "Found | Expected | None":
        """Returns None unless it has all of the ids."""
        if (lookup := self.unique.match(table, ids)) >= 0:
            return Expected(self, table, lookup)
        positions = self.unique.locate(table, ids)
        return None if positions is None else Found(_OneTable(self, table), positions, False)

    def take_gathered(self, table: int, lookup: int) -> Tensor | None:
        """Returns that lookup's rows, unless it must gather them by itself."""
        if len(self.unique.sizes) == 1 or not JointGather.is_possible():
            return None
        rows = self.rows(table)
        for gather in self._gathers:
            if (out := gather.take(lookup, rows)) is not None:
                return out
        if len(self._gathers) >= _MAX_GATHERS or (tables := self._tables()) is None:
            return None
        on_device = self.rows_on(table, tables[0].placeholder.device)
        self._gathers.append(gather := JointGather(self.layout, tables, rows, on_device))
        return gather.take(lookup, rows)

    def _tables(self) -> list[Table] | None:
        tables: list[Any] = [source.plain_table and source.plain_table() for source in self.sources]
        return tables if all(tables) and JointGather.accepts(tables) else None


class Expected(NamedTuple):
    """A lookup that has just the ids of one that its batch was made for."""

    batch: JointBatch
    table: int
    lookup: int

    def alone(self, ids: Tensor) -> Found:
        batch, table, lookup = self
        positions = batch.layout.own_positions(table, lookup, ids.shape)
        return Found(_OneTable(batch, table), positions, batch.unique.lookup_counts[table] == 1)


class _OneTable(NamedTuple):
    batch: JointBatch
    table: int

    @property
    def routed(self) -> RoutedIds:
        return self.batch.layout.routed[self.table]

    def rows_on(self, device: torch.device) -> Tensor:
        rows, starts = self.batch.rows_on(self.table, device), self.batch.layout.row_starts
        return rows if len(starts) == 2 else rows[starts[self.table] : starts[self.table + 1]]
