"""Rows that live on the servers: pulling a batch of them, ahead of time or on demand."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetps import ops
from fleetps.client.client import Ticket
from fleetps.client.router import Routed, Router
from fleetps.dense.flat import join_rows
from fleetps.embedding.guesser import IdGuesser, Round
from fleetps.embedding.source import Found, RoutedIds, RowBatch, TrainedRows, Versions
from fleetps.errors import FleetError
from fleetps.protocol import messages as m
from fleetps.protocol.specs import TableSpec
from fleetps.util.torch_compat import backward_id

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Reads:
    """What all of a worker's lookups share."""

    # It serves a lookup that no window has prefetched, and is told whether that may pass a push.
    fetch: "Callable[[Reads, PullKey, Tensor, bool], Found]"
    windows: "list[PrefetchWindow]" = field(default_factory=list)  # Iterate over a copy of it.
    min_seq: int = 0  # Rows that an earlier request pulled are too old to use.
    on_demand: int = 0  # How many requests for rows have been made by training lookups.
    lookups: int = 0
    ahead: int = 0  # So many of the lookups have needed no request of their own.
    pushes: int = 0  # It grows whenever a push is sent or answered.
    recomputes: bool = False  # Whether backward has looked rows up, as checkpointing does.
    # Rows with more updates than this are far ahead of the worker's dense weights.
    max_updates: float = math.inf
    has_warned_of_mix: bool = False

    def warn_of_mix(self, key: str) -> None:
        if not self.has_warned_of_mix:
            self.has_warned_of_mix = True
            log.warning(
                "this worker reads the latest rows of %s, but its dense weights are from before "
                "many steps of other workers. Call fleet.refresh() before evaluating.", key,
            )  # fmt: skip


class Access(NamedTuple):
    """A table's way to its job."""

    router: Router
    reads: Reads


class RemoteRows(TrainedRows):
    def __init__(self, key: str, spec: TableSpec, connect: Callable[[], Access | None]) -> None:
        """`connect` is called at the first use. It gives None in a script that is a server."""
        super().__init__(spec.dim)
        self.key, self.spec, self._connect = key, spec, connect
        self.attached: Access | None = None  # An optimizer replaces it with its own.
        self.min_seq = 0  # Rows that an earlier request pulled lack a push that was answered.

    def attach(self) -> Access | None:
        """Tells the servers of the table, unless they know it already."""
        if self.attached is None and (access := self._connect()):
            access.router.broadcast(m.OpenTable(self.key, self.spec))
            self.attached = self.attached or access
        return self.attached

    @property
    def access(self) -> Access:
        if access := self.attached or self.attach():
            return access
        raise only_for_workers_error()

    @property
    def shard_count(self) -> int:
        access = self.attached or self.attach()
        return access.router.shard_count if access else 1

    def fetch(self, ids: Tensor, unknown_as_zeros: bool) -> Found:
        """Uses a prefetched pull that has all of `ids`, or else makes one."""
        if (access := self.attached or self.attach()) is None:
            return super().fetch(ids, unknown_as_zeros)
        reads, key = access.reads, (self, unknown_as_zeros)
        reads.lookups += 1
        for window in (windows := reads.windows[:]):
            if found := window.find(key, ids):
                reads.ahead += 1
                return found
        for window in windows:
            window.note_missed(key, ids)
        reads.recomputes |= backward_id() != -1
        # A stale read is allowed only in training. Activation checkpointing forbids it, because its
        # second forward pass must see the same rows as the first.
        may_bypass = torch.is_grad_enabled() and not (unknown_as_zeros or reads.recomputes)
        return reads.fetch(reads, key, ids, may_bypass)

    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        if (access := self.attach()) is None:
            out.zero_()
            return
        size, router = self.piece_rows, access.router
        for piece, target in zip(ids.split(size), out.split(size), strict=True):
            unique = ops.Unique(piece, router.shard_count)
            pull = m.RowPull(self.key, unique.array, True, column), unique.counts
            replies = router.wait(router.send_lookup([pull], is_rounded=False))
            rows = join_rows([reply.rows[0] for reply in replies], self.dim)
            target.copy_(ops.gather(rows, unique.positions))

    def read_changed(self, versions: Versions) -> Iterator[tuple[Tensor, Tensor]]:
        router = self.access.router
        since = dict(enumerate(versions))
        starts, reached = dict.fromkeys(range(router.shard_count), 0), dict[int, m.TableVersion]()
        while starts:
            reads = {
                s: m.ReadChanged(self.key, since.get(s), n, self.piece_rows)
                for s, n in starts.items()
            }
            pieces = dict(zip(reads, router.call(reads), strict=True))
            for shard, piece in pieces.items():
                reached.setdefault(shard, piece.version)
                if len(piece.ids):
                    yield torch.from_numpy(piece.ids), join_rows([piece.rows], self.dim)
            starts = {s: piece.next for s, piece in pieces.items() if piece.next is not None}
        versions[:] = reached.values()

    def edit(self, ids: Tensor, rows: Tensor, is_deferred: bool) -> None:
        self.write(ids, 0, rows, is_deferred)

    def renorm(self, ids: Tensor, max_norm: float, norm_type: float) -> None:
        router = self.access.router
        unique = ops.Unique(ids, router.shard_count)
        request = m.RenormRows(self.key, unique.array, float(max_norm), float(norm_type))
        router.renorm(request, unique.counts)
        self.min_seq = router.client.seq

    def reset_state(self) -> None:
        self.access.router.broadcast(m.ResetState(self.key))

    def write(self, ids: Tensor, column: int, values: Tensor, is_deferred: bool = False) -> None:
        if (access := self.attach()) is None:
            return
        size = self.piece_rows
        for piece, rows in zip(ids.split(size), values.split(size), strict=True):
            (routed, counts), ordered = self.route(piece, rows)
            access.router.write(
                m.WriteRows(self.key, column, routed.numpy(), ordered.numpy(), is_deferred), counts
            )
        self.min_seq = access.router.client.seq

    def route(self, ids: Tensor, rows: Tensor) -> tuple[RoutedIds, Tensor]:
        """Puts distinct `ids`, and their rows, in the order of the shards."""
        unique = ops.Unique(ids, self.shard_count)
        ordered = rows.new_empty(rows.shape).index_copy_(0, unique.positions.long(), rows)
        return RoutedIds(unique.ids, unique.counts), ordered

    def num_rows(self) -> int:
        return sum(reply.rows for reply in self.access.router.broadcast(m.Describe(self.key)))

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        router, size, first = self.access.router, min(max_rows, self.piece_rows), 0
        has_more, generations = True, dict[int, bytes]()
        while has_more:
            pieces = router.broadcast(m.Scan(self.key, first, first := first + size))
            for shard, piece in enumerate(pieces):
                if generations.setdefault(shard, piece.generation) != piece.generation:
                    raise FleetError(
                        f"{self.key} was loaded, or its server restarted, while its rows were "
                        "being exported, so some would be missed. Start the export again."
                    )
            for piece in pieces:
                if len(piece.ids):
                    yield torch.from_numpy(piece.ids), join_rows([piece.rows], self.dim)
            has_more = any(piece.has_more for piece in pieces)

    def steps(self) -> list[int]:
        return self.access.router.ask_coordinator(m.Describe(self.key)).steps

    def set_steps(self, steps: list[int]) -> None:
        self.access.router.broadcast(m.SetSteps(self.key, steps))


@dataclass(slots=True)
class _Sending:
    ticket: Ticket[m.Pulled]
    position: int  # Among the row pulls of that request.
    rows: Tensor | None = None


class PendingRows(RowBatch):
    """The pull of one batch. It is sent again if its rows have become too old."""

    source: RemoteRows

    def __init__(self, source: RemoteRows, ids: Tensor, unknown_as_zeros: bool) -> None:
        super().__init__(source, ids)
        self.is_training = torch.is_grad_enabled() and not unknown_as_zeros
        self.may_bypass = False  # Whether it may miss the pushes that are not yet answered.
        self.request: Routed[m.RowPull] = (
            m.RowPull(source.key, self.unique.array, unknown_as_zeros),
            self.unique.counts,
        )
        self._sending: _Sending | None = None  # It is replaced whole, since any thread may send.

    @property
    def seq(self) -> int:
        """That of the request which last carried it, or -1."""
        return self._sending.ticket.seq if self._sending else -1

    @property
    def is_fresh(self) -> bool:
        """Whether it was sent after every push that this worker has seen answered."""
        return self.seq >= max(self.source.min_seq, self.source.access.reads.min_seq)

    def whole(self, ids: Tensor) -> Found:
        """The place of a lookup of just the ids that this was made for."""
        positions = self.unique.positions
        is_shaped = positions.shape == ids.shape
        return Found(self, positions if is_shaped else positions.view(ids.shape), True)

    def find(self, ids: Tensor) -> Found | None:
        """Returns None unless it has all of the ids."""
        if self.unique.is_of(ids):
            return self.whole(ids)
        positions = self.unique.locate(ids)
        return Found(self, positions, False) if not ids.numel() or positions.min() >= 0 else None

    def rows(self) -> Tensor:
        router, reads = self.source.access
        if not self.is_fresh:
            reads.on_demand += self.may_bypass
            send_pulls([self])
        sending = self._sending
        assert sending is not None
        if sending.rows is None:
            replies = router.wait(sending.ticket)
            sending.rows = join_rows([r.rows[sending.position] for r in replies], self.source.dim)
            if not self.is_training and any(r.updates > reads.max_updates for r in replies):
                reads.warn_of_mix(self.source.key)
        return sending.rows


def send_pulls(pulls: Sequence[PendingRows]) -> None:
    """Sends the pulls in one request of their own."""
    routers, requests = [p.source.access.router for p in pulls], [p.request for p in pulls]
    is_rounded = all(router.is_rounded for router in routers)
    note_sent(pulls, routers[0].send_lookup(requests, is_rounded, pulls[0].may_bypass))


def note_sent(pulls: Sequence[PendingRows], ticket: Ticket[m.Pulled]) -> None:
    for position, pull in enumerate(pulls):
        pull._sending = _Sending(ticket, position)


PullKey = tuple[RemoteRows, bool]  # A source, and whether its unknown ids read as zeros.
Pulls = dict[PullKey, PendingRows]


class PrefetchWindow:
    """The pulls of the current batch and of the next few. A step carries those of its tables.

    One thread advances it, while a step of any thread may read it. So readers take snapshots.
    """

    def __init__(self, learns: bool) -> None:
        """Unless it `learns` the ids, it is told them."""
        self.guesser = IdGuesser[PullKey]() if learns else None
        self._round: Round[PullKey] | None = None
        self.current: Pulls = {}
        self.queue: deque[tuple[Any, Pulls]] = deque()
        self._stepped: set[object] = set()  # These sources have stepped on the current batch.

    def find(self, key: PullKey, ids: Tensor) -> Found | None:
        found = pull.find(ids) if (pull := self.current.get(key)) else None
        if found and (lookups := self._round):
            lookups.note_served(key, ids)
        return found

    def note_missed(self, key: PullKey, ids: Tensor) -> None:
        if lookups := self._round:
            lookups.note_missed(key, ids)

    def forget(self) -> None:
        """Must be called when a table leaves the servers, since its pulls would still be sent."""
        self.guesser, self._round = self.guesser and IdGuesser(), None
        for pulls in [self.current, *(pulls for _, pulls in list(self.queue))]:
            pulls.clear()

    def pulls_for_step(
        self, sources: Collection[object], unanswered: list[int], keep: int
    ) -> list[PendingRows]:
        """The pulls that must go with a push, to be fresh when their batch comes.

        `unanswered` has the seq of each earlier push in flight, and `keep` pushes may stay so.
        """
        self._stepped.update(sources)
        seqs, wanted = [*unanswered, math.inf], []
        # By the batch `ahead` steps after the next, the pushes up to `answered` are answered.
        for ahead, (_, pulls) in enumerate(list(self.queue)[: keep + 1]):
            answered = len(unanswered) + ahead - keep
            oldest = seqs[answered] if answered >= 0 else 0
            wanted += [p for p in pulls.values() if p.source in sources and p.seq < oldest]
        return wanted

    def advance(self) -> Any:
        """Moves to the next batch, and sends the pulls that no step has taken along."""
        batch, self.current = self.queue.popleft()
        if self.guesser:
            guessed = {key: pull.unique.positions.numel() for key, pull in self.current.items()}
            self._round = self.guesser.begin(batch, guessed)
        stepped, self._stepped = self._stepped, set()
        due = [pull for pull in self.current.values() if not pull.is_fresh]
        if self.queue:
            due += [
                p for p in self.queue[0][1].values() if p.source not in stepped and not p.is_fresh
            ]
        if due:
            send_pulls(due)
        return batch


def only_for_workers_error() -> FleetError:
    return FleetError("this call is for workers. Put it under `if fleet.is_worker():`.")
