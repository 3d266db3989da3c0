"""A table whose rows lie in an exported file. Users' pickles name `MappedTable` by this path."""

import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fleetps.embedding.source import RowSource, exported_error
from fleetps.embedding.table import Table
from fleetps.formats.export import TableFile
from fleetps.formats.row_dtypes import decode
from fleetps.serving.overlay import ServedRows

log = logging.getLogger(__name__)

# It warns if that share of so many ids in a row is unknown. Each lookup counts an id once.
_WINDOW_IDS, _NEARLY_ALL = 1000, 0.95


class UnknownIds:
    def __init__(self, label: str) -> None:
        self._label, self._lock = label, threading.Lock()
        self.looked_up = self.unknown = 0
        self._window_start: tuple[int, int] | None = 0, 0  # It is None once it has warned.

    def count(self, looked_up: int, unknown: int, may_warn: bool) -> None:
        with self._lock:
            self.looked_up, self.unknown = self.looked_up + looked_up, self.unknown + unknown
            if (start := self._window_start) is None:
                return
            looked_up, unknown = self.looked_up - start[0], self.unknown - start[1]
            if looked_up < _WINDOW_IDS and may_warn:
                return
            warns = may_warn and unknown >= _NEARLY_ALL * looked_up
            self._window_start = None if warns else (self.looked_up, self.unknown)
        if warns:
            log.warning(
                "%d of the last %d ids that were looked up in %s have no row, and read as zeros. "
                "Check that ids are made here as they were in training: the same hash, slot names "
                "and types. The module's contains(ids) says which ids have rows.",
                unknown, looked_up, self._label,
            )  # fmt: skip


class MappedRows(RowSource):
    is_exported = True

    def __init__(self, label: str, rows: ServedRows, paddings: tuple[int, ...]) -> None:
        super().__init__(rows.file.dim)
        self.rows = rows  # A live model replaces it, so each call reads it once.
        self.paddings, self.unknown_ids, self._label = paddings, UnknownIds(label), label

    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        rows, array = self.rows, ids.numpy()
        known = rows.read(array, out.numpy())
        counted = len(array) - sum(padding in array for padding in self.paddings)
        self.unknown_ids.count(counted, max(0, counted - known), may_warn=not rows.is_blank)

    def contains(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.rows.contains(ids.numpy()))

    def write(self, ids: Tensor, column: int, values: Tensor) -> None:
        raise exported_error(self._label)

    def num_rows(self) -> int:
        return self.rows.count

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = self.rows.scan(max_rows)
        return ((torch.from_numpy(ids), torch.from_numpy(decode(rows))) for ids, rows in pieces)

    def describe_use(self) -> str:
        counts = self.unknown_ids
        return f", unknown_ids={counts.unknown} of {counts.looked_up}"


class MappedTable(Table):
    source: MappedRows

    def __init__(
        self, key: str, rows: ServedRows | TableFile, like: Tensor, paddings: tuple[int, ...] = ()
    ) -> None:
        """`paddings` has the padding ids of the table's modules, which do not count as unknown."""
        with torch.inference_mode(False):
            placeholder = nn.Parameter(like.detach().clone(), requires_grad=False)
        rows = rows if isinstance(rows, ServedRows) else ServedRows(rows)
        super().__init__(key, key, MappedRows(key, rows, paddings), placeholder)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        return MappedTable, (self.key, source.rows, self.placeholder.detach(), source.paddings)
