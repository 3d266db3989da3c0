"""Messages as ZeroMQ frames: a versioned msgpack header, then raw array frames.

A message may hold numpy arrays, which arrive flat. A small array travels inside the header, because
a frame costs more than copying it. A large one has frames of its own, and the header says which.
Between processes of one machine, arrays lie in a block of shared memory instead.
"""

import struct
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgpack
import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from fleetps import _native
from fleetps.errors import FleetError
from fleetps.protocol.limits import MAX_MESSAGE_BYTES
from fleetps.protocol.messages import ToWorker
from fleetps.protocol.replication import AnyToServer
from fleetps.protocol.specs import Bytes, Floats
from fleetps.util import buffers

Frame = bytes | memoryview
_Incoming = TypeVar("_Incoming")

VERSION = 4  # csrc/dataplane/frames.cpp has it too.
MAX_FRAME_BYTES = 64 << 20
MAX_FRAMES = 1 << 17
MAX_ITEMS = 1 << 20  # In one list or map of a header.
# ZeroMQ closes the connection over a larger frame, and tells nobody. Below it, an error goes back.
MAX_RECEIVED_FRAME_BYTES = 4 * MAX_FRAME_BYTES

_MAGIC = b"FPS"
_PREFIX = _MAGIC + bytes([VERSION])
_MAX_INLINE_ARRAY_BYTES = 32 << 10
_MIN_MEAN_PART_BYTES = 256 << 10
# A larger array is cut into frames of this size, whose memory ZeroMQ uses again. Its heartbeat
# hears only whole frames, so on a slow link a large one would end the connection every time.
_CUT_BYTES = _MAX_INLINE_BYTES = 4 << 20
# A dtype's position here is its msgpack extension type.
_DTYPES = (np.dtype("<f4"), np.dtype("<i8"), np.dtype("<f8"), np.dtype("u1"), np.dtype("<u2"))
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_FLOAT32, _BFLOAT16 = 0, 4
# These are added to the extension type of an array that has frames, or lies in a block.
_FRAMED, _SHARED = 16, 32
_FRAME_RANGE = struct.Struct("<II")  # An array's first frame, and the one after its last.
_BLOCK_RANGE = struct.Struct("=QQ")  # An array's first byte in the block, and its size.


class MalformedMessageError(FleetError):
    """The frames are not a message of this version, or are past its limits."""


class Joined:
    """Flat float32 arrays that arrive as one. In a message it may stand for `Floats`."""

    dtype = _DTYPES[_FLOAT32]

    def __init__(self, parts: list[Floats]) -> None:
        self.parts = parts

    def split(self, sizes: Sequence[int]) -> list["Joined"]:
        shares, rest = [], self.parts[::-1]
        for size in sizes:
            parts = []
            while rest and len(rest[-1]) <= size:
                parts.append(rest.pop())
                size -= len(parts[-1])
            if size:
                parts.append(rest[-1][:size])
                rest[-1] = rest[-1][size:]
            shares.append(Joined(parts))
        return shares


def encode(message: AnyToServer | ToWorker, arena: _native.Arena | None = None) -> list[Frame]:
    """The message's frames. They share memory with its large arrays, unless `arena` takes those."""
    frames: list[Frame] = [b""]
    inline_bytes, is_rounded = 0, getattr(message, "is_rounded", False)

    def pack_array(array: Any) -> Ext:
        nonlocal inline_bytes
        code = _CODES[array.dtype]
        values: Any = array.parts if type(array) is Joined else array
        if is_rounded and code == _FLOAT32:
            code, values = _BFLOAT16, _native.narrow(values)
        if arena and (stretch := arena.put(values)):
            return Ext(code + _SHARED, stretch)
        pieces = _pieces(values) if type(values) is list else [values]
        if len(pieces) == 1 and (nbytes := pieces[0].nbytes) <= _MAX_INLINE_ARRAY_BYTES:
            inline_bytes += nbytes
            if inline_bytes <= _MAX_INLINE_BYTES or not nbytes:
                return Ext(code, pieces[0].tobytes())
        first = len(frames)
        for piece in pieces:
            frames.extend(cut(piece))
        return Ext(code + _FRAMED, _FRAME_RANGE.pack(first, len(frames)))

    frames[0] = _PREFIX + msgspec.msgpack.encode(message, enc_hook=pack_array)
    _check_size(frames, arena.used if arena else 0)
    return frames


def cut(array: NDArray[Any]) -> list[Frame]:
    """The frames of a large array, which share its memory."""
    data = np.ascontiguousarray(array).data.cast("B")
    return [data[at : at + _CUT_BYTES] for at in range(0, len(data), _CUT_BYTES)]


def _pieces(parts: list[Floats]) -> list[Floats]:
    """Joins the parts, unless they would be cut into frames anyway and are worth one each."""
    nbytes = sum(part.nbytes for part in parts)
    if len(parts) == 1 or nbytes > max(_CUT_BYTES, len(parts) * _MIN_MEAN_PART_BYTES):
        return [part for part in parts if part.size] or parts
    return [buffers.joined(parts, np.float32)]


class Decoder(Generic[_Incoming]):
    """Reads and validates messages of the given type. One thread at a time may use it."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind, ext_hook=self._array, dec_hook=_typed).decode
        self._frames: Sequence[Frame] = ()
        self._block: Bytes | None = None
        # Each frame and byte may be used once, so a small header cannot stand for a huge message.
        self._next_frame = self._unused_bytes = 0

    def decode(self, frames: Sequence[Frame], block: Bytes | None = None) -> _Incoming:
        """The message in `frames` and `block`. Its arrays are aligned and writable."""
        _check_size(frames)
        _check_version(bytes(frames[0][: len(_PREFIX)]))
        header, self._frames, self._block = frames[0][len(_PREFIX) :], frames, block
        self._next_frame, self._unused_bytes = 1, 0 if block is None else len(block)
        try:
            if len(header) > MAX_ITEMS:  # msgspec has no limit on the size of a list.
                limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS}
                msgpack.unpackb(header, ext_hook=lambda code, data: None, **limits)
            message: _Incoming = self._decode(header)
        except (RecursionError, msgpack.StackError):
            raise MalformedMessageError("a message is nested too deeply.") from None
        except (msgspec.DecodeError, ValueError, TypeError, LookupError, struct.error) as error:
            raise damaged_error(error) from error
        finally:
            self._frames, self._block = (), None
        return message

    def _array(self, code: int, data: Frame) -> NDArray[Any]:
        array: NDArray[Any]
        if code >= _SHARED:
            start, nbytes = _BLOCK_RANGE.unpack(data)
            self._unused_bytes -= nbytes
            if self._block is None or self._unused_bytes < 0 or start > len(self._block):
                raise ValueError("an array refers to more than its block holds")
            dtype = _DTYPES[code := code - _SHARED]
            array = np.frombuffer(self._block, dtype, nbytes // dtype.itemsize, start)
            if start % dtype.itemsize:
                raise ValueError("an array is not aligned in its block")
        else:
            if code >= _FRAMED:
                (first, last), frames = _FRAME_RANGE.unpack(data), self._frames
                if not self._next_frame == first < last <= len(frames):
                    raise ValueError(f"an array is in frames {first} to {last} of {len(frames)}")
                self._next_frame, code = last, code - _FRAMED
                data = frames[first] if last - first == 1 else _join(frames[first:last])
            array = np.frombuffer(data, _DTYPES[code])
            if not (array.flags.aligned and array.flags.writeable):
                array = array.copy()
        return _native.widen(array) if code == _BFLOAT16 else array


def _typed(kind: Any, array: Any) -> Any:
    """Holds a value against an array type of `fleetps.protocol.specs`."""
    (scalar,) = kind.__args__[1].__args__
    if type(array) is not np.ndarray or (array.dtype.type is not scalar and scalar is not Any):
        raise TypeError(f"expected an array of {scalar}")
    return array


def _check_version(prefix: bytes) -> None:
    if prefix == _PREFIX:
        return
    if prefix[:-1] != _MAGIC:
        raise MalformedMessageError("a message is not from fleetps. Check the endpoint's port.")
    raise MalformedMessageError(
        f"a message has wire version {prefix[-1]}, and this side reads version {VERSION}. "
        "Install the same release of fleetps on workers and servers."
    )


def damaged_error(cause: Exception) -> MalformedMessageError:
    return MalformedMessageError(f"a message is damaged: {cause!r:.200}")


def _check_size(frames: Sequence[Frame], in_block: int = 0) -> None:
    sizes = list(map(len, frames))
    nbytes = sum(sizes) + in_block
    if len(sizes) > MAX_FRAMES or max(sizes) > MAX_FRAME_BYTES or nbytes > MAX_MESSAGE_BYTES:
        raise MalformedMessageError(
            f"a message has {nbytes:,} bytes in {len(sizes):,} frames, the largest of "
            f"{max(sizes):,}. The limits are {MAX_MESSAGE_BYTES:,} bytes, {MAX_FRAMES:,} frames "
            f"and {MAX_FRAME_BYTES:,} bytes a frame. Use more servers, or smaller batches."
        )


def _join(pieces: Sequence[Frame]) -> memoryview:
    return buffers.joined([np.frombuffer(piece, np.uint8) for piece in pieces], np.uint8).data
