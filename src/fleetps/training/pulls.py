"""Pulls of rows from the servers: what a worker's lookups share, and one batch on its way."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fleetps.client.client import Ticket
from fleetps.client.router import ByTable, Router, join_by_table
from fleetps.embedding.joint_batch import Expected, JointBatch
from fleetps.embedding.source import Found, TrainedRows
from fleetps.protocol import messages as m

log = logging.getLogger(__name__)

PullKey = tuple["PulledRows", bool]  # A source, and whether its unknown ids read as zeros.
Located = Found | Expected


class Window(Protocol):
    """`fleetps.training.prefetch_window.PrefetchWindow` describes these."""

    def find(self, key: PullKey, ids: Tensor) -> Located | None: ...
    def note_missed(self, key: PullKey, ids: Tensor) -> None: ...
    def forget(self) -> None: ...
    def pulls_for_step(
        self, router: Router, unanswered: list[int], keep: int
    ) -> "list[PendingRows]": ...


@dataclass(eq=False)
class Reads:
    """What all of a worker's lookups share."""

    # It serves a lookup that no window has prefetched, and is told whether that may pass a push.
    fetch: "Callable[[Reads, PullKey, Tensor, bool], Located]"
    windows: list[Window] = field(default_factory=list)  # Iterate over a copy of it.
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


class PulledRows(TrainedRows):
    """What a pull needs of `fleetps.training.remote_rows.RemoteRows`."""

    key: str
    min_seq: int  # Rows that an earlier request pulled lack a push that was answered.

    @property
    def access(self) -> Access:
        raise NotImplementedError


@dataclass(slots=True)
class _Sending:
    ticket: Ticket[m.Pulled]
    position: int  # Among the row pulls of that request.
    rows: Tensor | None = None


class PendingRows(JointBatch):
    """The pull of one batch, for tables of one optimizer. It is sent again if it gets too old."""

    sources: list[PulledRows]  # type: ignore[assignment]

    def __init__(
        self, lookups: dict[PulledRows, list[Tensor]], unknown_as_zeros: bool, may_bypass: bool
    ) -> None:
        """If it `may_bypass`, it may miss the pushes that are not yet answered."""
        self.router, self._reads = next(iter(lookups)).access
        super().__init__(lookups)  # type: ignore[arg-type]
        self.is_training = torch.is_grad_enabled() and not unknown_as_zeros
        self.may_bypass, keys = may_bypass, [source.key for source in lookups]
        self.request: ByTable[m.RowPull] = (
            m.RowPull(keys, self.layout.row_counts, self.unique.array, unknown_as_zeros),
            self.unique.counts,
        )
        self.seq = -1  # That of the request which last carried it.
        self._sending: _Sending | None = None  # It is replaced whole, since any thread may send.

    def is_fresh(self, table: int | None = None) -> bool:
        """Whether it was sent after every answered push of this worker to that table, or to any."""
        if table is None:
            return all(map(self.is_fresh, range(len(self.sources))))
        return self.seq >= self.sources[table].min_seq and self.seq >= self._reads.min_seq

    def rows(self, table: int) -> Tensor:
        if not self.is_fresh(table):
            self._reads.on_demand += self.may_bypass
            send_pulls([self])
        sending = self._sending
        assert sending is not None
        if sending.rows is None:
            replies, source = self.router.wait(sending.ticket), self.sources[table]
            parts = [reply.rows[sending.position] for reply in replies]
            rows = join_by_table(parts, self.unique.counts, sending.ticket.shards, source.dim)
            sending.rows = torch.from_numpy(rows)
            if not self.is_training and any(r.updates > self._reads.max_updates for r in replies):
                self._reads.warn_of_mix(source.key)
        return sending.rows


class Pulls:
    """The pulls for one batch's lookups. Tables that are alike share one."""

    def __init__(self, lookups: dict[PullKey, list[Tensor]], may_bypass: bool = False) -> None:
        groups: dict[tuple[object, ...], dict[PulledRows, list[Tensor]]] = defaultdict(dict)
        for (source, as_zeros), ids in lookups.items():
            router = source.access.router
            groups[as_zeros, router, source.dim, source.plain_table is None][source] = ids
        self.all: list[PendingRows] = []
        self.places: dict[PullKey, tuple[PendingRows, int]] = {}  # With the table's number there.
        for kind, group in groups.items():
            self.all.append(pull := PendingRows(group, as_zeros := bool(kind[0]), may_bypass))
            self.places |= {(source, as_zeros): (pull, n) for n, source in enumerate(group)}

    def count_ids(self) -> dict[PullKey, int]:
        counts = [count for pull in self.all for count in pull.count_ids()]
        return dict(zip(self.places, counts, strict=False))

    def clear(self) -> None:
        self.all, self.places = [], {}


def send_pulls(pulls: Sequence[PendingRows]) -> None:
    """Sends the pulls in one request of their own."""
    requests, is_rounded = [p.request for p in pulls], all(p.router.is_rounded for p in pulls)
    note_sent(pulls, pulls[0].router.send_lookup(requests, is_rounded, pulls[0].may_bypass))


def note_sent(pulls: Iterable[PendingRows], ticket: Ticket[m.Pulled]) -> None:
    for position, pull in enumerate(pulls):
        pull._sending, pull.seq = _Sending(ticket, position), ticket.seq
