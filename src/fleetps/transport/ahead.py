"""Frames that leave before their message does, as large gradients do while backward still runs.

The message then has a tag in their place. A frame counts only if the message would have had the
very same bytes. A server that lacks one drops the message, and the worker sends it again whole.
"""

import struct
from dataclasses import dataclass, field

import numpy as np
import zmq

from fleetps import _native
from fleetps.protocol.limits import MAX_MESSAGE_BYTES
from fleetps.protocol.specs import Floats
from fleetps.transport import codec
from fleetps.transport.codec import Frame

_EARLY, _LATE = b"FPA", b"FPB"  # The magic of a frame that is sent ahead, and of its message.
_EARLY_TAG = struct.Struct("<3sQI")  # With the step, as the worker counts them, and a number.
_LATE_TAG = struct.Struct("<3sQI")  # With the step, and how many `_PLACE`s follow.
_PLACE = struct.Struct("<II")  # A frame's position in the message, and its number.
_KEPT_SWEEPS = 60  # A server sweeps about once a second.


class SentAhead:
    """A worker's side, for one server."""

    def __init__(self) -> None:
        self.sent_bytes = self.used_bytes = 0
        self._step = self._number = 0
        self._has_stepped = False
        # Each frame's number and copy, by the address and size of the memory that it came from.
        self._copies: dict[tuple[int, int], tuple[int, zmq.Frame]] = {}

    def tag(self, values: Floats) -> list[tuple[bytes, zmq.Frame]]:
        """Copies the frames that a message will make of `values`, and gives each its tag."""
        if self._has_stepped:
            self.forget()
        tagged = []
        for frame in codec.cut(values):
            self._number, copy = self._number + 1, zmq.Frame(frame, copy=True)
            self._copies[_place_of(frame)] = self._number, copy
            tagged.append((_EARLY_TAG.pack(_EARLY, self._step, self._number), copy))
        self.sent_bytes += values.nbytes
        return tagged

    def forget(self) -> None:
        self._step, self._number, self._has_stepped, self._copies = self._step + 1, 0, False, {}

    def match(self, frames: list[Frame]) -> dict[int, tuple[int, zmq.Frame]]:
        """Returns the number and the copy of each frame that was sent ahead, by its position."""
        found = {}
        for position, frame in enumerate(frames[1:] if self._copies else (), 1):
            self._has_stepped = True
            sent = self._copies.pop(_place_of(frame), None)
            if sent and _native.same_bytes(frame, sent[1].buffer):
                found[position], self.used_bytes = sent, self.used_bytes + len(frame)
        return found

    def without(self, frames: list[Frame], numbers: dict[int, int]) -> list[Frame]:
        """Leaves out the frames at those positions, and says which they are."""
        tag = _LATE_TAG.pack(_LATE, self._step, len(numbers))
        tag += b"".join(_PLACE.pack(*place) for place in numbers.items())
        return [tag, *(b"" if at in numbers else frame for at, frame in enumerate(frames))]


def _place_of(frame: Frame) -> tuple[int, int]:
    return np.frombuffer(frame, np.uint8).ctypes.data, len(frame)


@dataclass
class _Held:
    step: int
    frames: dict[int, Frame] = field(default_factory=dict)  # By number.
    nbytes: int = 0
    idle_sweeps: int = 0


class ReceivedAhead:
    """A server's side. For each worker it holds one step's frames, and at most a message's size."""

    def __init__(self) -> None:
        self._held: dict[bytes, _Held] = {}  # By peer.

    def complete(self, peer: bytes, frames: list[Frame]) -> list[Frame] | None:
        """Returns a whole message's frames, or None if there is nothing to serve."""
        magic = frames[0][: len(_EARLY)]
        try:
            if magic == _EARLY:
                tag, frame = frames
                _, step, number = _EARLY_TAG.unpack(tag)
                self._hold(peer, step, number, frame)
                return None
            return self._fill_in(peer, frames[0], frames[1:]) if magic == _LATE else frames
        except (ValueError, IndexError, struct.error) as error:
            raise codec.damaged_error(error) from error

    def sweep(self) -> None:
        for peer, held in list(self._held.items()):
            held.idle_sweeps += 1
            if held.idle_sweeps > _KEPT_SWEEPS:
                del self._held[peer]

    def _hold(self, peer: bytes, step: int, number: int, frame: Frame) -> None:
        if (held := self._held.get(peer)) is None or held.step != step:
            held = self._held[peer] = _Held(step)
        held.nbytes, held.idle_sweeps = held.nbytes + len(frame), 0
        if held.nbytes <= MAX_MESSAGE_BYTES and len(held.frames) < codec.MAX_FRAMES:
            held.frames[number] = frame

    def _fill_in(self, peer: bytes, tag: Frame, frames: list[Frame]) -> list[Frame] | None:
        _, step, count = _LATE_TAG.unpack_from(tag)
        if not frames or len(places := tag[_LATE_TAG.size :]) != count * _PLACE.size:
            raise ValueError("its tag is cut off")
        if (held := self._held.get(peer)) is None or held.step != step:
            return None
        for position, number in _PLACE.iter_unpack(places):
            if (frame := held.frames.pop(number, None)) is None:
                return None
            frames[position] = frame
        return frames
