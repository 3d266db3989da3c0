"""An exported model's manifest and table files. docs/serving.md describes the format.

A table is a safetensors file that is written as a stream, and read where it lies. safetensors's own
calls can do neither: they take whole tensors, and give copies or a writable map.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from fleetps import _native
from fleetps.formats.folder import File, Format, Manifest, damaged
from fleetps.protocol.specs import Count, Floats, Ids

WEIGHTS = "weights.safetensors"

_HEADER_BYTES = 512  # The header is padded to this, with its length, so the tensors are aligned.


class ExportedTable(Struct):
    file: str
    dim: Annotated[int, Meta(ge=1, le=_native.MAX_DIM)]
    rows: Count


class ExportManifest(Manifest, kw_only=True):
    tables: dict[str, ExportedTable]
    files: list[File]

    def check(self) -> None:
        if {file.name for file in self.files} != {WEIGHTS, *(t.file for t in self.tables.values())}:
            raise ValueError("its files are not those of its tables")


EXPORT = Format("fleetps model", 1, ExportManifest)


def _layout(rows: int, dim: int) -> tuple[bytes, int, int]:
    """The header, and where `ids` and `positions` start after it. `values` starts at once."""
    padded = -(-4 * rows * dim // 8) * 8
    spans = {
        "values": ("F32", [rows, dim], 0, 4 * rows * dim),
        "padding": ("U8", [padded - 4 * rows * dim], 4 * rows * dim, padded),
        "ids": ("I64", [rows], padded, padded + 8 * rows),
        "positions": ("I64", [rows], padded + 8 * rows, padded + 16 * rows),
    }
    header = {n: {"dtype": t, "shape": s, "data_offsets": at} for n, (t, s, *at) in spans.items()}
    text = json.dumps(header).ljust(_HEADER_BYTES - 8).encode()
    return len(text).to_bytes(8, "little") + text, padded, padded + 8 * rows


def write_table(path: Path, dim: int, pieces: Iterable[tuple[Ids, Floats]]) -> int:
    """Returns the number of rows. Only their ids are ever in memory together."""
    seen = [np.empty(0, np.int64)]
    with path.open("xb") as file:
        file.seek(_HEADER_BYTES)
        for ids, values in pieces:
            seen.append(ids.copy())
            file.write(values.data)
        order = (ids := np.concatenate(seen)).argsort(kind="stable")
        header, ids_at, _ = _layout(len(ids), dim)
        file.seek(_HEADER_BYTES + ids_at)
        file.write(ids[order].data)
        file.write(order.data)
        file.seek(0)
        file.write(header)
    return len(ids)


class TableFile:
    __module__ = "fleetps.serving.table_file"  # Users' pickles name it by this path.

    def __init__(self, path: Path, rows: int, dim: int) -> None:
        self.path, (header, ids_at, positions_at) = path, _layout(rows, dim)
        try:
            mapped = np.memmap(path, np.uint8, "r").view(np.ndarray)
        except (OSError, ValueError) as error:
            raise damaged(path, f"cannot be mapped ({error})") from None
        data = mapped[_HEADER_BYTES:]
        if mapped[:_HEADER_BYTES].tobytes() != header or len(data) != positions_at + 8 * rows:
            raise damaged(path, "does not hold the table that the manifest lists")
        self.values = data[: 4 * rows * dim].view(np.float32).reshape(rows, dim)
        self.ids = data[ids_at:positions_at].view(np.int64)  # In rising order.
        self.positions = data[positions_at:].view(np.int64)  # Each id's row in `values`.

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has only the path."""
        return TableFile, (self.path, *self.values.shape)

    def __deepcopy__(self, memo: object) -> "TableFile":
        return self

    def read(self, ids: Ids, out: Floats) -> None:
        """An unknown id reads as zeros."""
        out[:] = 0
        if len(self.ids):
            order = ids.argsort()  # Searches in order share their first steps, and pages.
            # An id occurs twice if it was evicted and came back during the export. The last counts.
            at = self.ids.searchsorted(ids[order], "right") - 1
            is_known = self.ids[at] == ids[order]
            out[order[is_known]] = self.values[self.positions[at[is_known]]]
