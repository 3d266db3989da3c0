"""The deltas that follow an export, in its data folder. docs/serving.md describes the format.

A delta is a stream of msgpack records, each after its length, and then a checksum. It counts once
the head, a small manifest that is replaced in one step, includes it.
"""

import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from fleetps.errors import CheckpointError
from fleetps.formats.export import ExportManifest
from fleetps.formats.folder import Format, Manifest, data_folder
from fleetps.formats.row_dtypes import stored_form
from fleetps.protocol.specs import Count, Ids, Numbers
from fleetps.util.locations import Location, sync, write_durably

_HEAD = "deltas.json"


class Head(Manifest, kw_only=True):
    """Its `id` is that of the base."""

    deltas: Count


DELTAS = Format("fleetps delta", 1, Head)


class _Start(Struct, tag="start"):
    base: str
    number: Count
    saved_at: float


class _Rows(Struct, tag="rows"):
    table: str | list[str]
    dim: Count
    removed: memoryview
    ids: memoryview
    values: memoryview


class _Weights(Struct, tag="weights"):
    safetensors: memoryview


_ENCODER, _DECODER = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(_Start | _Rows | _Weights)


class Change(NamedTuple):
    """Some ids of a table as they were at one moment. A later change of an id replaces it."""

    table: (
        str | list[str]
    )  # A table's name, or the `state_dict` keys of a stock embedding's weight.
    dim: int
    removed: Ids
    ids: Ids
    values: Numbers  # The rows of `ids`, in the base's `row_dtype`.


class Delta(NamedTuple):
    path: Location
    nbytes: int
    saved_at: float
    changes: list[Change]
    weights: memoryview  # A safetensors file with the other weights that have changed.


def delta_path(folder: Location, base_id: str, number: int) -> Location:
    return data_folder(folder, base_id) / f"delta-{number:06}.bin"


class DeltaWriter:
    def __init__(self, file: IO[bytes], base_id: str, number: int) -> None:
        self._file, self._crc32, self._buffer = file, 0, bytearray()
        self.nbytes = self.changes = 0
        self._write(_Start(base_id, number, time.time()))

    def add(self, change: Change) -> None:
        arrays = (each.reshape(-1).view(np.uint8).data for each in change[2:])
        self._write(_Rows(change.table, change.dim, *arrays))
        self.changes += 1

    def finish(self, weights: bytes) -> None:
        self._write(_Weights(memoryview(weights)))
        self.nbytes += self._file.write(self._crc32.to_bytes(4, "little"))

    def _write(self, record: Struct) -> None:
        _ENCODER.encode_into(record, buffer := self._buffer, 8)
        buffer[:8] = (len(buffer) - 8).to_bytes(8, "little")
        self._crc32 = zlib.crc32(buffer, self._crc32)
        self.nbytes += self._file.write(buffer)


def commit(folder: Location, base_id: str, deltas: int) -> None:
    """Has readers take the first so many deltas, whose files are durable already."""
    data = data_folder(folder, base_id)
    encoded = DELTAS.encode(Head(id=base_id, saved_at=time.time(), deltas=deltas))
    if not isinstance(data, Path):
        return write_durably(data / _HEAD, encoded)
    (fresh := data / f"{_HEAD}.new").unlink(missing_ok=True)
    write_durably(fresh, encoded)
    fresh.replace(data / _HEAD)
    sync(data)


def count(folder: Location, base: ExportManifest) -> int:
    """How many deltas follow the base."""
    path = data_folder(folder, base.id) / _HEAD
    # The second of the base's own deltas is written only after the head.
    if not (path.exists() or delta_path(folder, base.id, base.needs_deltas + 2).exists()):
        return base.needs_deltas
    head = DELTAS.decode(_read_bytes(path), path)
    if head.id != base.id:
        raise damaged_delta(path, "belongs to another export")
    return max(head.deltas, base.needs_deltas)


def read(folder: Location, base: ExportManifest, number: int) -> Delta:
    data = memoryview(_read_bytes(path := delta_path(folder, base.id, number)))
    if len(data) <= 4 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise damaged_delta(path, "is cut or altered: its checksum does not match")
    try:
        start, *rows, weights = _records(data[:-4])
        if not (isinstance(start, _Start) and isinstance(weights, _Weights)):
            raise ValueError("it lacks its first or its last record")
        if (start.base, start.number) != (base.id, number):
            raise ValueError(f"it is delta {start.number} of the export {start.base!r:.40}")
        changes = [_change(record, base) for record in rows]
    except (ValueError, msgspec.DecodeError) as error:
        raise damaged_delta(path, f"does not follow this export ({error})") from None
    return Delta(path, len(data), start.saved_at, changes, weights.safetensors)


def damaged_delta(path: Location, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{path} {cause}. Restore that file, or have the trainer export once without delta=True."
    )


def _read_bytes(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise damaged_delta(path, "is missing") from None


def _records(data: memoryview) -> Iterator[Struct]:
    while len(data):
        end = 8 + int.from_bytes(data[:8], "little")
        yield _DECODER.decode(data[8:end])
        data = data[end:]


def _change(record: Struct, base: ExportManifest) -> Change:
    if not isinstance(record, _Rows):
        raise ValueError("its records are out of order")
    if isinstance(name := record.table, str) and (
        name not in base.tables or base.tables[name].dim != record.dim
    ):
        raise ValueError(f"the export has no table {name!r:.80} with rows of {record.dim}")
    item, width = stored_form(record.dim, base.row_dtype)
    removed, ids = (np.frombuffer(each, np.int64) for each in (record.removed, record.ids))
    values = np.frombuffer(record.values, item).reshape(len(ids), width)
    return Change(name, record.dim, removed, ids, values)
