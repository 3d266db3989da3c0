"""Cuts requests into one part for each shard, and sends each part only where it is needed."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fleetps import _native
from fleetps.client.client import Client, R, Ticket
from fleetps.protocol import messages as m
from fleetps.protocol.placement import COORDINATOR
from fleetps.protocol.specs import Floats, Ids, RuleSettings
from fleetps.transport.codec import Joined
from fleetps.util import buffers

_Part = TypeVar("_Part", m.DensePush, m.WriteDense, m.WriteRows)
_Rows = TypeVar("_Rows", m.RowPush, m.RowPull)
# A part whose ids or values lie in the order of the shards, and how many of them each shard gets.
Routed = tuple[_Part, Sequence[int]]
# The same for a part with several tables of one width. Each table has its own row of counts.
ByTable = tuple[_Rows, Sequence[Sequence[int]] | Ids]


class RoutedUpdate(NamedTuple):
    settings: list[RuleSettings]
    dense: Sequence[Routed[m.DensePush]]
    rows: Sequence[ByTable[m.RowPush]]
    pull: m.Pull  # Every shard is sent this whole.
    row_pulls: Sequence[ByTable[m.RowPull]]
    lookups: int
    stats: m.Stats | None


class Router:
    """Each optimizer has one, so that its tables share its strategy's time limit and dtype."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self.client, self.timeout_s = client, timeout_s
        self.is_rounded = False  # Whether lookups travel as bfloat16.
        self.shard_count = client.placement.shard_count

    def wait(self, ticket: Ticket[R]) -> list[R]:
        return self.client.wait(ticket, self.timeout_s)

    def call(self, parts: Mapping[int, m.Request[R]]) -> list[R]:
        return self.wait(self.client.submit(parts))

    def broadcast(self, request: m.Request[R]) -> list[R]:
        return self.call(self.to_all(request))

    def ask_coordinator(self, request: m.Request[R]) -> R:
        return self.call({COORDINATOR: request})[0]

    def to_all(self, request: m.Request[R]) -> dict[int, m.Request[R]]:
        return dict.fromkeys(range(self.shard_count), request)

    def write(self, request: m.WriteDense | m.WriteRows, counts: Sequence[int]) -> None:
        """Every shard gets its part, even an empty one, so that all count the edit."""
        self.call(dict(enumerate(_split(request, counts))))  # type: ignore[type-var]

    def renorm(self, request: m.RenormRows, counts: Sequence[int]) -> None:
        self.call(dict(enumerate(replace(request, ids=ids) for ids in _cut(request.ids, counts))))

    def send_lookup(
        self, rows: Sequence[ByTable[m.RowPull]], is_rounded: bool, may_bypass: bool = False
    ) -> Ticket[m.Pulled]:
        """A shard that has none of the ids is not asked."""
        lookups = {
            shard: m.Lookup(m.Pull([], pulls), may_bypass)
            for shard, pulls in enumerate(self._by_shard(rows, _split_tables))
            if any(pull.ids.size for pull in pulls)
        }
        self.client.make_room(self.timeout_s)
        return self.client.submit(lookups, is_rounded)

    def send_update(
        self,
        update: RoutedUpdate,
        stamps: Sequence[m.Stamp] | None,
        is_rounded: bool,
        needed: Collection[int] | None = None,
    ) -> Ticket[m.Pushed]:
        """With a stamp for each shard, the update is a step.

        Every shard that is `needed` gets the push, even if it has none of the ids, so that its
        step counts keep up. The others hear only of the steps that bring `stats`, for their status.
        """
        dense, rows = (
            self._by_shard(update.dense, _split),
            self._by_shard(update.rows, _split_tables),
        )
        parts: dict[int, m.Update] = {}
        for shard, row_pulls in enumerate(self._by_shard(update.row_pulls, _split_tables)):
            pull = m.Pull(update.pull.dense, row_pulls, update.pull.changes)
            push = m.Push(update.settings, dense[shard], rows[shard])
            if not stamps:
                parts[shard] = m.Update(pull, push)
            elif needed is None or shard in needed:
                parts[shard] = m.Step(pull, push, stamps[shard], update.lookups, update.stats)
            elif update.stats or any(each.ids.size for each in row_pulls):
                stamp = replace(stamps[shard], weight=0)
                parts[shard] = m.Step(m.Pull([], row_pulls), m.Push(), stamp, 0, update.stats)
        self.client.make_room(self.timeout_s)
        return self.client.submit(parts, is_rounded)

    def _by_shard(self, parts: Sequence[Any], split: Callable[..., list[Any]]) -> list[list[Any]]:
        if self.shard_count == 1:
            return [[part for part, _ in parts]]
        each = [split(part, counts) for part, counts in parts]
        return [[pieces[shard] for pieces in each] for shard in range(self.shard_count)]


def _split(part: _Part, counts: Sequence[int]) -> list[_Part]:
    """Cuts the part's `ids` and `values`, as far as it has those fields."""
    if isinstance(part, m.DensePush | m.WriteDense):
        return [replace(part, values=values) for values in _cut(part.values, counts)]
    pairs = zip(_cut(part.ids, counts), _cut(part.values, counts), strict=True)
    return [replace(part, ids=ids, values=values) for ids, values in pairs]


def _split_tables(part: _Rows, by_table: Sequence[Sequence[int]] | Ids) -> list[_Rows]:
    counts = np.asarray(by_table, np.int64)
    each: list[list[int]] = counts.T.tolist()
    totals, keys = list(map(sum, each)), part.keys
    pairs = zip(each, _cut(_transposed([part.ids], counts, 1), totals), strict=True)
    if isinstance(part, m.RowPull):
        return [replace(part, counts=n, ids=ids) for n, ids in pairs]
    arrays = cast(Joined, part.values).parts
    dim = sum(map(len, arrays)) // max(len(part.ids), 1)
    values = _cut(_transposed(arrays, counts, dim), [total * dim for total in totals])
    return [
        m.RowPush(keys, n, part.group, ids, rows, part.is_dense)
        for (n, ids), rows in zip(pairs, values, strict=True)
    ]


def join_by_table(parts: list[Floats], counts: Ids, shards: list[int], dim: int) -> Floats:
    """Makes a matrix, with each table's rows in turn, of what `shards` have answered to a pull."""
    if len(parts) == 1:
        return parts[0].reshape(-1, dim)
    return _transposed(parts, counts.T[shards], dim).reshape(-1, dim)


def _transposed(parts: list[Any], counts: Ids, width: int) -> NDArray[Any]:
    """Reorders stretches of rows, from the order of the rows of `counts` to that of its columns."""
    if len(parts) == 1 and len(counts) == 1:
        return cast(NDArray[Any], parts[0])
    out = buffers.empty(sum(map(len, parts)), parts[0].dtype if parts else np.float32)
    _native.transpose_stretches(parts, counts, width * out.itemsize, out)
    return out


def _cut(array: Any, counts: Sequence[int]) -> list[Any]:
    if isinstance(array, Joined):
        return array.split(counts)
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [array[start:stop] for start, stop in bounds]
