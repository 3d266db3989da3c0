"""A table whose rows lie in an exported file. Users' pickles name `MappedTable` by this path."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fleetps.embedding.source import RowSource, exported_error
from fleetps.embedding.table import Table
from fleetps.formats.export import TableFile


class MappedRows(RowSource):
    is_exported = True

    def __init__(self, label: str, file: TableFile) -> None:
        super().__init__(file.values.shape[1])
        self._label, self._file = label, file

    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        self._file.read(ids.numpy(), out.numpy())

    def write(self, ids: Tensor, column: int, values: Tensor) -> None:
        raise exported_error(self._label)

    def num_rows(self) -> int:
        return len(self._file.ids)

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        file = self._file
        for first in range(0, len(file.ids), max_rows):
            ids, positions = (each[first : first + max_rows] for each in (file.ids, file.positions))
            yield torch.tensor(ids), torch.from_numpy(file.values[positions])


class MappedTable(Table):
    def __init__(self, key: str, file: TableFile, like: Tensor) -> None:
        with torch.inference_mode(False):
            placeholder = nn.Parameter(like.detach().clone(), requires_grad=False)
        super().__init__(key, key, MappedRows(key, file), placeholder)
        self._file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedTable, (self.key, self._file, self.placeholder.detach())
