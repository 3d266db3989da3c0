"""Which shard holds a value, and which server holds a shard.

A job has a fixed number of shards, and each table lies on a span of them: mostly all. A row belongs
to one of those by a hash of its id (`shard_of` in csrc/hash.h). A parameter group's dense weights
lie end to end, and are cut evenly over the span.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from fleetps.protocol.limits import MAX_SERVERS, MAX_SHARDS
from fleetps.protocol.specs import Count, Ids, ParameterSpec

COORDINATOR = 0  # The shard that makes the decisions in `fleetps.coordinator`.
# Sending and updating this many weights takes a server about as long as one more message does.
WEIGHTS_A_SHARD = 1 << 14
# With fewer shards there is little to skip, and cutting every table keeps their loads equal.
_MIN_SHARDS_FOR_SPANS = 4

ServerIndex = Annotated[int, Meta(ge=0, lt=MAX_SERVERS)]


class ShardId(NamedTuple):
    """Shard `number` of a job that has `total` shards."""

    number: int
    total: int


class Span(NamedTuple):
    """The shards that have a table: `size` of the job's `total`, from number `first` on."""

    first: int
    size: int
    total: int

    @classmethod
    def whole(cls, total: int) -> "Span":
        return cls(0, total, total)

    @property
    def shards(self) -> range:
        return range(self.first, self.first + self.size)

    def place_of(self, shard: int) -> ShardId:
        """The shard's number among these. For any other it is `size`, which holds nothing."""
        return ShardId(shard - self.first if shard in self.shards else self.size, self.size)

    def check(self, total: int) -> None:
        if not (self.total == total and 0 <= self.first < self.first + self.size <= total):
            raise ValueError(f"a table cannot lie on the shards {tuple(self)} of {total}")


Spans = dict[str, Span]  # By table key. A table that is not listed lies on all shards.


def choose_spans(parameters: Sequence[ParameterSpec], total: int) -> Spans:
    """Gives a declaration's small tables few shards each, one after the other.

    They start at the coordinator, which every step goes to. A named table may grow to any size.
    """
    weights = Counter[str]()
    for parameter in parameters:
        if parameter.kind != "named" and total >= _MIN_SHARDS_FOR_SPANS:
            weights[parameter.table] += math.prod(parameter.shape)
    spans, first = {}, COORDINATOR
    for key, count in weights.items():
        if (size := max(1, -(-count // WEIGHTS_A_SHARD))) < total:
            first = COORDINATOR if first == total else min(first, total - size)
            spans[key], first = Span(first, size, total), first + size
    return spans


class Placement(Struct, frozen=True, array_like=True):
    """The server that owns each shard. Servers refuse a request that another epoch routed."""

    owners: Annotated[tuple[ServerIndex, ...], Meta(min_length=1, max_length=MAX_SHARDS)]
    epoch: Count = 0

    @classmethod
    def one_shard_each(cls, server_count: int) -> "Placement":
        return cls(tuple(range(server_count)))

    @property
    def shard_count(self) -> int:
        return len(self.owners)

    @property
    def server_count(self) -> int:
        return max(self.owners) + 1

    def shards_of(self, server: int) -> list[ShardId]:
        owned = (number for number, owner in enumerate(self.owners) if owner == server)
        return [ShardId(number, self.shard_count) for number in owned]


class DenseLayout:
    """One shard's part of a dense table. `bounds` and runs count from the start of that part.

    `flags` has one byte for each parameter of the table, which is 1 if the parameter takes part.
    """

    def __init__(self, sizes: Sequence[int], shard: ShardId) -> None:
        offsets = np.cumsum([0, *sizes], dtype=np.int64)
        weights = int(offsets[-1])
        self.start = weights * shard.number // shard.total
        self.stop = min(weights * (shard.number + 1) // shard.total, weights)
        self.bounds: Ids = offsets.clip(self.start, self.stop) - self.start
        self._cached: tuple[bytes | None, list[slice], int] = None, [], 0

    def runs(self, flags: bytes) -> list[slice]:
        """The stretches that the flagged parameters cover, with neighbours joined."""
        return self._measure(flags)[1]

    def size(self, flags: bytes) -> int:
        return self._measure(flags)[2]

    def _measure(self, flags: bytes) -> tuple[bytes | None, list[slice], int]:
        if flags != (cached := self._cached)[0]:  # Flags seldom change from step to step.
            edges = np.flatnonzero(np.diff(np.frombuffer(b"\0" + flags + b"\0", np.bool_)))
            pairs = self.bounds[edges].reshape(-1, 2).tolist()
            runs = [slice(start, stop) for start, stop in pairs if start < stop]
            cached = self._cached = flags, runs, sum(stop - start for start, stop in pairs)
        return cached
