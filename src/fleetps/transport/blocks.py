"""Packs messages into frames, and their arrays into shared blocks wherever both sides have those.

A request's block is used again once no array of its reply is alive. A request that must be sent
again goes as plain frames, and its block is given up, because the first copy may yet be answered.
"""

import logging
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fleetps import _native
from fleetps.protocol.messages import Envelope, Exchange, Ping, Response, ToServer, ToWorker
from fleetps.protocol.replication import AnyToServer
from fleetps.protocol.specs import Bytes
from fleetps.transport import codec, shared_memory
from fleetps.transport.codec import Decoder, Frame

log = logging.getLogger(__name__)

_WORTH_SHARING_BYTES = 32 << 10
_IDLE_REQUESTS = 256  # A block that this many requests have not needed is given back.
_MAX_BLOCKS = 16  # Each takes a descriptor, and a graph that is kept can hold one for each lookup.
_FIRST_PAUSE = 16  # Messages between two offers. It doubles until a block has brought a reply.


class _Block:
    def __init__(self, nbytes: int) -> None:
        fd, self.address, self.memory = shared_memory.create(nbytes)
        weakref.finalize(self, os.close, fd).atexit = False  # The last requests go at exit.
        self.lease: weakref.ref[Bytes] = weakref.ref(self.memory[:])
        self.used_at = self.request_bytes = 0


@dataclass(slots=True)
class Packed:
    frames: Sequence[Frame]
    address: bytes = b""
    lease: Bytes | None = None  # The block stays in use while this array or a view of it lives.
    owner: "WorkerBlocks | None" = None  # The block is one of these.
    shortened: Sequence[Frame] | None = None  # Its first sending leaves out what was sent ahead.


class WorkerBlocks:
    """A worker's side, for one server."""

    def __init__(self, may_share: bool) -> None:
        self._may_share, self._shares = may_share, False
        self._decoder = Decoder[ToWorker](ToWorker)
        self._offer: _Block | None = None
        self._blocks: dict[bytes, _Block] = {}
        self._nbytes = 0  # A block has this size, which holds the largest recent message each way.
        self._needed = 0  # The same measure, over the requests since it was last reset.
        self._count = 0
        self.sent_bytes = self.received_bytes = 0
        self._offer_in, self._pause = 0, _FIRST_PAUSE

    @property
    def shares(self) -> bool:
        return self._shares

    def pack(self, message: ToServer) -> Packed:
        """The frames share memory with the message's arrays, unless those went into a block."""
        if self._blocks and not self._shares:
            self._blocks = {a: b for a, b in self._blocks.items() if b.lease() is not None}
        is_exchange = type(message) is Envelope and isinstance(message.request, Exchange)
        if not (self._shares and is_exchange and (block := self._free_block())):
            self.sent_bytes += self._measure(frames := codec.encode(message))
            return Packed(frames)
        lease = np.frombuffer(block.memory.data, np.uint8)
        block.lease, arena = weakref.ref(lease), _native.Arena(lease, 0)
        frames = codec.encode(message, arena)
        frames[0] = shared_memory.tag(block.address, arena.used) + frames[0]
        block.request_bytes = arena.used
        self.sent_bytes += self._measure(frames, arena.used)
        return Packed(frames, block.address, lease, self)

    def unpack(self, frames: list[Frame]) -> ToWorker:
        """The echo of an offer, or a reply in a block that was given up, counts as a `Ping`."""
        if (tag := shared_memory.split_tag(frames)) is None:
            self.received_bytes += self._measure(frames)
            return self._decoder.decode(frames)
        address, used = tag
        block = self._blocks.get(address)
        if block is None or (lease := block.lease()) is None:
            self._shares |= self._offer is not None and address == self._offer.address
            return Ping()
        self._offer_in, self._pause = 0, _FIRST_PAUSE
        self.received_bytes += self._measure(frames, used) - block.request_bytes
        return self._decoder.decode(frames, lease)

    def offer(self) -> bytes | None:
        """A frame that asks the server whether it can share, when it is time to ask.

        An offer may be lost, and a server may echo one and then fail to open a larger block, which
        costs a resend. So the worker asks again, ever more rarely.
        """
        if self._shares or not (self._may_share and self._nbytes):
            return None
        self._offer_in -= 1
        if self._offer_in > 0:
            return None
        self._offer_in, self._pause = self._pause, 2 * self._pause
        self._offer = self._offer or self._new_block(1)
        return shared_memory.tag(self._offer.address) if self._offer else None

    def unshared(self, packed: Packed) -> Packed:
        """The same request as plain frames. The server may be a new one, so it gets a new offer."""
        self._shares = False
        self._blocks.pop(packed.address, None)
        shared_memory.split_tag(frames := list(packed.frames))
        return Packed(codec.encode(Decoder[Envelope](Envelope).decode(frames, packed.lease)))

    def _measure(self, frames: list[Frame], in_block: int = 0) -> int:
        """Returns a message's size, and has later blocks made large enough for it."""
        nbytes = sum(map(len, frames))
        self._needed = max(self._needed, 2 << (nbytes + in_block).bit_length())
        if nbytes > _WORTH_SHARING_BYTES:
            self._nbytes = max(self._nbytes, self._needed)
        return nbytes + in_block

    def _free_block(self) -> _Block | None:
        self._count += 1
        if self._count % _IDLE_REQUESTS == 0:
            self._nbytes, self._needed = min(self._nbytes, self._needed), 0
        found = None
        for block in [block for block in self._blocks.values() if block.lease() is None]:
            fits = self._nbytes <= len(block.memory) <= 4 * self._nbytes
            if not fits or self._count - block.used_at > _IDLE_REQUESTS:
                del self._blocks[block.address]
            elif found is None:
                found = block
        if found is None and len(self._blocks) < _MAX_BLOCKS:
            found = self._new_block(self._nbytes)
        if found:
            self._blocks[found.address], found.used_at = found, self._count
        return found

    def _new_block(self, nbytes: int) -> _Block | None:
        try:
            return _Block(nbytes)
        except OSError as error:
            log.warning("shares no more memory with a server, and so is slower: %s", error)
            self._may_share = self._shares = False
            self._offer = None
            return None


class _OpenRequest(NamedTuple):
    address: bytes
    arena: _native.Arena  # Its reply's arrays go here.
    frames: list[Frame]  # As they arrived.


class ServerBlocks:
    """A server's side, for all of its workers."""

    def __init__(self) -> None:
        self._may_share = shared_memory.is_on()
        self._decoder = Decoder[AnyToServer](AnyToServer)
        self._blocks: dict[bytes, Bytes] = {}  # By address.
        # The unanswered requests that lie in a block, by their peer, shard and seq.
        self._open: dict[tuple[bytes, int, int | None], _OpenRequest] = {}

    def unpack(
        self, peer: bytes, frames: list[Frame]
    ) -> tuple[AnyToServer, _native.Arena | None] | bytes | None:
        """Returns a message and the arena for its reply, or else the echo of an offer.

        If the block cannot be opened it returns None, as if the message had been lost.
        """
        tagged_header = frames[0]
        if (tag := shared_memory.split_tag(frames)) is None:
            message = self._decoder.decode(frames)
            if self._open and type(message) is Envelope:  # It may have been sent again.
                self._open.pop((peer, message.shard, message.seq), None)
            return message, None
        address, used = tag
        if (block := self._blocks.get(address)) is None:
            if not self._may_share or (block := shared_memory.attach(address)) is None:
                return None
            self._blocks[address] = block
        if not frames[0]:
            return shared_memory.tag(address, used)
        if type(message := self._decoder.decode(frames, block)) is not Envelope:
            raise codec.damaged_error(ValueError("only a request may lie in a block"))
        try:
            arena = _native.Arena(block, used)
        except ValueError as error:
            raise codec.damaged_error(error) from error
        arrived = [tagged_header, *frames[1:]]
        self._open[peer, message.shard, message.seq] = _OpenRequest(address, arena, arrived)
        return message, None if message.is_rounded else arena

    def pack(self, peer: bytes, message: ToWorker) -> list[Frame]:
        key = (peer, message.shard, message.seq) if type(message) is Response else None
        if not (found := key and self._open.pop(key, None)):
            return codec.encode(message)
        address, arena, _ = found
        frames = codec.encode(message, arena)
        frames[0] = shared_memory.tag(address, arena.used) + frames[0]
        return frames

    def lend(self, plane: _native.DataPlane) -> None:
        for address, block in self._blocks.items():
            plane.add_block(address, block)

    def frames_of(self, peer: bytes, shard: int, seq: int) -> list[Frame] | None:
        """Returns an unanswered request as it arrived, if it lies in a block."""
        found = self._open.get((peer, shard, seq))
        return found.frames if found else None

    def forget(self, peer: bytes, shard: int, seq: int) -> None:
        self._open.pop((peer, shard, seq), None)

    def sweep(self) -> None:
        """Lets go of the blocks that their workers have given up, or died with."""
        self._blocks = {a: block for a, block in self._blocks.items() if shared_memory.is_open(a)}
        self._open = {key: each for key, each in self._open.items() if each.address in self._blocks}
