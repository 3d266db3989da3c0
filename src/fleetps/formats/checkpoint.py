"""A checkpoint's manifest and safetensors files. docs/checkpoints.md describes the format.

The format calls a shard a "server", and counts loads as the "era".
"""

import json
import zlib
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from msgspec import Meta, Struct, field

from fleetps import _native
from fleetps.formats import folder
from fleetps.protocol.limits import MAX_SHARDS
from fleetps.protocol.placement import Span, Spans
from fleetps.protocol.specs import (
    Count,
    GlobalStep,
    Numbers,
    ParameterSpec,
    StepCount,
    TableSpec,
    dense_sizes,
)
from fleetps.util.locations import Location, write_durably

Tensors = dict[str, Numbers]
PieceKind = Literal["dense", "rows", "waiting", "worker"]

FLOAT_BYTES = 4  # A checkpoint holds float32, however a server keeps its rows.
ID_BYTES = 16  # An id, with the step of its last update and its count of updates.
_DTYPE_NAMES = {"int64": "I64", "uint32": "U32", "float32": "F32"}


class PieceFile(folder.File, kw_only=True):
    kind: PieceKind
    table: str
    server: Count
    start: Count  # For a dense piece, the position of its first weight in the table.
    count: Count


class SavedDense(Struct):
    steps: list[StepCount]
    columns: Count


class SavedSparse(Struct):
    spec: TableSpec
    step: Count
    width: Count
    rows: Count
    waiting: Count


class SavedWorker(Struct):
    worker: Count
    incarnation: Annotated[str, Meta(pattern=r"^([0-9a-f]{2}){0,32}\Z")]
    seq: Count  # The process's requests up to this one are in the tables.
    running: bool


class SavedLoad(Struct, frozen=True):
    run: str
    id: str


class Checkpoint(folder.Manifest, kw_only=True):
    run: str
    servers: Annotated[int, Meta(ge=1, le=MAX_SHARDS)]
    only: Count | None = None  # A server's own save holds this shard alone.
    origin: str | None = None  # The `--restore` of the server that made an own save.
    updates: Count
    edits: Count
    era: Count
    loaded: str
    global_steps: dict[str, GlobalStep]
    declarations: dict[str, list[ParameterSpec]]
    dense: dict[str, SavedDense]
    sparse: dict[str, SavedSparse]
    files: list[PieceFile]
    workers: list[SavedWorker]
    loads: list[SavedLoad]
    positions: dict[int, bytes] = field(default_factory=dict)  # By worker: its place in its data.
    spans: Spans = field(default_factory=dict)

    def format_version(self) -> int:
        return 2 if self.spans else 1

    def span_of(self, key: str) -> Span:
        return self.spans.get(key) or Span.whole(self.servers)

    def parameters(self) -> list[ParameterSpec]:
        return [parameter for listed in self.declarations.values() for parameter in listed]

    def check(self) -> None:
        if (self.only or 0) >= self.servers:
            raise ValueError("its number of servers is out of range")
        for span in self.spans.values():
            span.check(self.servers)
        sizes, dense, sparse = dense_sizes(self.parameters()), self.dense, self.sparse
        if {key: len(sizes[key]) for key in sizes} != {key: len(dense[key].steps) for key in dense}:
            raise ValueError("its dense tables are not those that it declares")
        if any(p.kind != "dense" and p.table not in sparse for p in self.parameters()):
            raise ValueError("it declares a sparse table that it lacks")
        expected = {("dense", key): sum(sizes[key]) for key in dense}
        for key, table in sparse.items():
            expected |= {("rows", key): table.rows, ("waiting", key): table.waiting}
        found = dict.fromkeys(expected, 0)
        for file in (file for file in self.files if file.kind != "worker"):
            if (file.kind, file.table) not in found:
                raise ValueError(f"it lists the file {file.name!r:.80}, which cannot be its own")
            found[file.kind, file.table] += file.count
        for (kind, key), count in expected.items():
            if found[kind, key] != count and (self.only is None or kind != "dense"):
                raise ValueError(f"its files do not add up to {key}")


CHECKPOINT = folder.Format("fleetps checkpoint", 2, Checkpoint)


def piece_file(
    shard: int, number: int, kind: PieceKind, table: str, start: int = 0, count: int = 0
) -> PieceFile:
    """An entry that lacks its size and checksum, until `write_piece` fills them in."""
    name = f"server{shard}-{number:05d}.safetensors"  # A table's name never becomes a path.
    return PieceFile(
        name=name, bytes=0, crc32=0, kind=kind, table=table, server=shard, start=start, count=count
    )


def write_piece(data: Location, file: PieceFile, content: Tensors | memoryview) -> PieceFile:
    encoded = _encode(content) if isinstance(content, dict) else content
    write_durably(data / file.name, encoded)
    file.bytes, file.crc32 = len(encoded), zlib.crc32(encoded)
    return file


def _encode(tensors: Tensors) -> memoryview:
    """Gives a safetensors file. That library's own call holds the GIL, and stalls the server."""
    header, at = {}, 0
    for name, tensor in tensors.items():
        span = [at, at := at + tensor.nbytes]
        kind = _DTYPE_NAMES[tensor.dtype.name]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
    return np.concatenate([head, *(t.reshape(-1).view(np.uint8) for t in tensors.values())]).data


def read_piece(data: Location, file: PieceFile, dim: int) -> Tensors:
    """Checks a piece so far that loading it cannot fail. `dim` is the width of its rows."""
    path, count = data / file.name, file.count
    try:
        tensors = safetensors.numpy.load(folder.read_file(data, file))
    except (safetensors.SafetensorError, KeyError) as error:
        raise folder.damaged(path, f"is not safetensors ({error})") from None
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    values = tensors.get("values", np.empty((0, 0), np.float32))
    # Only the file says how much optimizer state there is.
    width, max_columns = values.size // max(count, 1), 1 + _native.MAX_SLOTS
    expected: dict[str, Any] = {"ids": (np.int64, (count,)), "usage": (np.uint32, (count, 2))}
    if file.kind == "dense":
        expected = {"values": (np.float32, (np.clip(width, 1, max_columns), count))}
    elif file.kind == "rows":
        expected["values"] = np.float32, (count, np.clip(width, dim, max_columns * dim))
    if found != expected:
        raise folder.damaged(path, "does not hold the tensors that the manifest lists")
    if not _native.all_finite(values):
        raise folder.damaged(path, "holds a value that is not finite")
    return tensors


def read_worker_state(root: Location, saved: Checkpoint) -> dict[str, Numbers]:
    data = folder.data_folder(root, saved.id)
    files = (file for file in saved.files if file.kind == "worker")
    return {file.table: np.frombuffer(folder.read_file(data, file), np.uint8) for file in files}
