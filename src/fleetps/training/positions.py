"""A worker's position in its data, as its pushes carry it and checkpoints keep it.

It is msgpack. Every later release must read it, so fields may be added but not changed.
"""

import zlib
from typing import Any

import msgpack
import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from fleetps.errors import CheckpointError, ConfigurationError
from fleetps.protocol.specs import Count
from fleetps.util.torch_compat import tree_leaves

MAX_STATE_BYTES = 1 << 20  # A loader's state travels with every step.

_TUPLE, _TENSOR, _ARRAY, _INTEGER = range(4)  # These are msgpack's extension codes.


class Start(Struct, omit_defaults=True):
    """How a pass began, so that it can be begun again in the same order."""

    files: int | None = None  # A `SlotDataset`'s checksum of its files' names and sizes.
    first_batch: int | None = None  # A checksum, for a loader that has no state.
    generators: list[bytes | None] = []  # The states of those that it drew from, compressed.
    settings: dict[str, int] = {}  # What else settles the order of an iterable dataset's batches.


class Position(Struct, omit_defaults=True):
    workers: Count
    era: Count = 0  # It grows whenever the number of workers changes.
    first_pass: Count = 0  # The one at which this era began.
    passes: Count = 0  # So many are over.
    batches: Count = 0  # The tables have seen so many of the next pass.
    origin: Start | None = None  # That of pass 0, by which other data is told from the same.
    start: Start | None = None  # That of the next pass, unless that is pass 0.
    state: bytes | None = None  # The loader's, after those batches.


encode = msgspec.msgpack.Encoder().encode


def find(saved: dict[int, bytes], worker: int, workers: int, files: int | None) -> Position:
    """Where this worker goes on, given what all have recorded. The others may have gone on."""
    try:
        every = {w: msgspec.msgpack.decode(data, type=Position) for w, data in saved.items()}
    except msgspec.DecodeError as error:
        raise CheckpointError(
            f"the workers' positions in their data cannot be read ({error}). Upgrade fleetps, or "
            "loop over the loader without fleet.resumable."
        ) from None
    if not every:
        return Position(workers)
    era = max(position.era for position in every.values())
    latest = {w: position for w, position in every.items() if position.era == era}
    other = next(iter(latest.values()))
    if other.workers == workers:
        return latest.get(worker) or Position(workers, era, other.first_pass, other.first_pass)
    known = {position.origin.files for position in latest.values() if position.origin}
    if files is not None and known and not known & {files, None}:
        return Position(workers, era + 1)
    reached = {(position.passes, position.batches) for position in latest.values()}
    if len(latest) == other.workers and reached == {(other.passes, 0)}:
        return Position(workers, era + 1, other.passes, other.passes)
    raise ConfigurationError(
        f"the tables were trained by {other.workers} workers, who are in the middle of a pass over "
        f"their data, and this job has {workers}. Their shares differ, so batches would be trained "
        f"twice or never. Finish the pass with {other.workers} workers, or loop over the loader "
        "without fleet.resumable."
    )


def checksum(batch: object) -> int:
    """It covers the tensors, arrays, numbers and text in a batch's lists, tuples and dicts."""
    crc32 = 0
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            crc32 = zlib.crc32(_bytes_of(leaf), crc32)
        elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            crc32 = zlib.crc32(leaf.tobytes(), crc32)
        elif isinstance(leaf, int | float | str | bytes):
            crc32 = zlib.crc32(repr(leaf).encode(), crc32)
    return crc32


def pack_state(state: object) -> bytes:
    """Raises `TypeError` or `ValueError` if it holds an object that needs a pickle, or is large."""
    data: bytes = msgpack.packb(state, default=_packed, strict_types=True)
    if len(data) > MAX_STATE_BYTES:
        raise ValueError(f"it takes {len(data):,} bytes, and the limit is {MAX_STATE_BYTES:,}")
    return data


def unpack_state(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpacked, strict_map_key=False)


def _packed(value: object) -> object:
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, pack_state(list(value)))
    if isinstance(value, Tensor):
        form = str(value.dtype).removeprefix("torch."), list(value.shape)
        return msgpack.ExtType(_TENSOR, pack_state([*form, _bytes_of(value)]))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSU":
        is_scalar = isinstance(value, np.generic)
        fields = [value.dtype.str, list(value.shape), value.tobytes(), is_scalar]
        return msgpack.ExtType(_ARRAY, pack_state(fields))
    if type(value) is int:  # NumPy's generators have states of 128 bits.
        return msgpack.ExtType(_INTEGER, hex(value).encode())
    if isinstance(value, dict):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _unpacked(code: int, data: bytes) -> object:
    if code == _INTEGER:
        return int(data, 16)
    fields = unpack_state(data)
    if code == _TUPLE:
        return tuple(fields)
    dtype, shape, content, *is_scalar = fields
    if code == _ARRAY:
        array = np.frombuffer(content, dtype).reshape(shape).copy()
        return array[()] if any(is_scalar) else array
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
    return tensor


def _bytes_of(tensor: Tensor) -> bytes:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return values.view(-1).view(torch.uint8).numpy().tobytes()
