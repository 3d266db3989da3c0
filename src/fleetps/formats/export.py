"""An exported model's manifest and table files. docs/serving.md describes the format.

A table is a safetensors file that is written as a stream, and read where it lies. safetensors's own
calls can do neither: they take whole tensors, and give copies or a writable map.
"""

import functools
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from fleetps import _native
from fleetps.formats.folder import File, Format, Manifest, damaged
from fleetps.formats.id_sorter import IdSorter
from fleetps.formats.row_dtypes import RowDtype, stored_form
from fleetps.protocol.specs import Count, Ids, Numbers

WEIGHTS = "weights.safetensors"

_HEADER_BYTES = 512  # The header is padded to this, with its length, so the tensors are aligned.
_COUNTED_AT_ONCE = 1 << 20
_SYNCED_BYTES = 32 << 20  # A delta's fsync would wait behind more unwritten pages than these.
_TYPE_NAMES = {"float32": "F32", "float16": "F16", "uint8": "U8"}


class ExportedTable(Struct):
    file: str
    dim: Annotated[int, Meta(ge=1, le=_native.MAX_DIM)]
    rows: Count


class ExportManifest(Manifest, kw_only=True, omit_defaults=True):
    tables: dict[str, ExportedTable]
    files: list[File]
    serial: Count = 0  # With a number of deltas added, it numbers the folder's versions.
    needs_deltas: Count = 0  # The tables are one consistent cut only with this many deltas.
    row_dtype: RowDtype = "float32"
    encoded: tuple[str, ...] = ()  # The keys of the weights that are stored as rows of `row_dtype`.

    def check(self) -> None:
        if {file.name for file in self.files} != {WEIGHTS, *(t.file for t in self.tables.values())}:
            raise ValueError("its files are not those of its tables")

    def format_version(self) -> int:
        return 1 if self.row_dtype == "float32" else 2


EXPORT = Format("fleetps model", 2, ExportManifest)


def _layout(rows: int, dim: int, row_dtype: RowDtype) -> tuple[bytes, int, int]:
    """The header, and where `values` ends and `ids` starts after it. `positions` follows `ids`."""
    item, width = stored_form(dim, row_dtype)
    end = np.dtype(item).itemsize * rows * width
    padded = -(-end // 8) * 8
    spans = {
        "values": (_TYPE_NAMES[item], [rows, width], 0, end),
        "padding": ("U8", [padded - end], end, padded),
        "ids": ("I64", [rows], padded, padded + 8 * rows),
        "positions": ("I64", [rows], padded + 8 * rows, padded + 16 * rows),
    }
    header = {n: {"dtype": t, "shape": s, "data_offsets": at} for n, (t, s, *at) in spans.items()}
    text = json.dumps(header).ljust(_HEADER_BYTES - 8).encode()
    return len(text).to_bytes(8, "little") + text, end, padded


def write_table(
    path: Path, dim: int, row_dtype: RowDtype, pieces: Iterable[tuple[Ids, Numbers]]
) -> int:
    """Takes ids with their encoded rows, and returns their number. Its memory is bounded."""
    with path.open("xb") as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
        sorter, unsynced = IdSorter(scratch), 0

        def write(array: Numbers) -> None:
            nonlocal unsynced
            if (unsynced := unsynced + file.write(array.data)) >= _SYNCED_BYTES:
                os.fdatasync(file.fileno())
                unsynced = 0

        file.seek(_HEADER_BYTES)
        for ids, values in pieces:
            sorter.add(ids)
            write(values)
        header, _, at = _layout(rows := sorter.count, dim, row_dtype)
        for ids, positions in sorter.in_order():
            for start, part in ((at, ids), (at + 8 * rows, positions)):
                file.seek(_HEADER_BYTES + start)
                write(part)
            at += ids.nbytes
        file.seek(0)
        file.write(header)
    return rows


class TableFile:
    __module__ = "fleetps.serving.table_file"  # Users' pickles name it by this path.

    def __init__(self, path: Path, rows: int, dim: int, row_dtype: RowDtype = "float32") -> None:
        self.path, self.dim, self.row_dtype = path, dim, row_dtype
        (header, end, ids_at), (item, width) = (
            _layout(rows, dim, row_dtype),
            stored_form(dim, row_dtype),
        )
        try:
            mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)
        except (OSError, ValueError) as error:
            raise damaged(path, f"cannot be mapped ({error})") from None
        data = mapped[_HEADER_BYTES:]
        if mapped[:_HEADER_BYTES].tobytes() != header or len(data) != ids_at + 16 * rows:
            raise damaged(path, "does not hold the table that the manifest lists")
        self.values: Numbers = data[:end].view(item).reshape(rows, width)
        # The ids are in rising order. One occurs twice if its row moved on the server during the
        # export, and then the last counts. `positions` has each id's row in `values`.
        self.ids: Ids = data[ids_at:].view(np.int64)[:rows]
        self.positions: Ids = data[ids_at:].view(np.int64)[rows:]

    def is_last(self, first: int, count: int) -> NDArray[np.bool_]:
        """For so many entries of `ids` from `first` on, whether the next one is another id."""
        ids = self.ids[first : first + count + 1]
        return np.append(ids[:-1] != ids[1:], True)[:count]

    @functools.cached_property
    def distinct_ids(self) -> int:
        firsts = range(0, len(self.ids), _COUNTED_AT_ONCE)
        return sum(int(self.is_last(first, _COUNTED_AT_ONCE).sum()) for first in firsts)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has only the path."""
        return TableFile, (self.path, len(self.ids), self.dim, self.row_dtype)

    def __deepcopy__(self, memo: object) -> "TableFile":
        return self
