"""A table whose rows live on the servers."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fleetps import ops
from fleetps.dense.flat import join_rows
from fleetps.embedding.source import Findable, RoutedIds, Versions
from fleetps.errors import FleetError, TableReplacedError
from fleetps.protocol import messages as m
from fleetps.protocol.placement import Span
from fleetps.protocol.specs import TableSpec
from fleetps.training.pulls import Access, PulledRows
from fleetps.util.torch_compat import backward_id

_IDS_ASKED_AT_ONCE = 1 << 18


class RemoteRows(PulledRows):
    def __init__(self, key: str, spec: TableSpec, connect: Callable[[], Access | None]) -> None:
        """`connect` is called at the first use. It gives None in a script that is a server."""
        super().__init__(spec.dim)
        self.key, self.spec, self._connect = key, spec, connect
        self.attached: Access | None = None  # An optimizer replaces it with its own.
        self.declared_span: Span | None = None  # A table has all shards until it is declared.
        self.min_seq = 0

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
    def span(self) -> Span:
        if self.declared_span:
            return self.declared_span
        access = self.attached or self.attach()
        return Span.whole(access.router.shard_count if access else 1)

    def fetch(self, ids: Tensor, unknown_as_zeros: bool) -> Findable:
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
            unique = ops.Unique(piece, self.span)
            pull = m.RowPull([self.key], [len(unique.array)], unique.array, True, column)
            replies = router.wait(router.send_lookup([(pull, [unique.counts])], is_rounded=False))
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
            starts = {s: piece.next for s, piece in pieces.items() if piece.next is not None}
            for shard, piece in pieces.items():
                if reached.setdefault(shard, piece.version).epoch != piece.version.epoch:
                    reached[shard], starts[shard] = piece.version, 0  # Its rows were renumbered.
                if len(piece.ids):
                    yield torch.from_numpy(piece.ids), join_rows([piece.rows], self.dim)
        versions[:] = reached.values()

    def edit(self, ids: Tensor, rows: Tensor, is_deferred: bool) -> None:
        self.write(ids, 0, rows, is_deferred)

    def renorm(self, ids: Tensor, max_norm: float, norm_type: float) -> None:
        router = self.access.router
        unique = ops.Unique(ids, self.span)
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
        unique = ops.Unique(ids, self.span)
        ordered = rows.new_empty(rows.shape).index_copy_(0, unique.positions.long(), rows)
        return RoutedIds(unique.ids, unique.counts), ordered

    def num_rows(self) -> int:
        return sum(reply.rows for reply in self.access.router.broadcast(m.Describe(self.key)))

    def contains(self, ids: Tensor) -> Tensor:
        router, found = self.access.router, []
        for piece in ids.split(_IDS_ASKED_AT_ONCE):
            unique = ops.Unique(piece, self.span)
            parts = enumerate(unique.ids.split(unique.counts))
            replies = router.call({s: m.Contains(self.key, part.numpy()) for s, part in parts})
            flags = np.frombuffer(b"".join(reply.flags for reply in replies), np.bool_)
            found.append(torch.from_numpy(flags[unique.positions.numpy()]))
        return torch.cat(found)

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        router, size, first = self.access.router, min(max_rows, self.piece_rows), 0
        has_more, generations = True, dict[int, bytes]()
        while has_more:
            pieces = router.broadcast(m.Scan(self.key, first, first := first + size))
            for shard, piece in enumerate(pieces):
                if generations.setdefault(shard, piece.generation) != piece.generation:
                    raise TableReplacedError(
                        f"{self.key} was loaded, or its server restarted or replaced, while its "
                        "rows were being exported, so some would be missed. Start the export again."
                    )
            for piece in (piece for piece in pieces if len(piece.ids)):
                ids, rows = torch.from_numpy(piece.ids), join_rows([piece.rows], self.dim)
                # A block on disk may hold more rows than were asked for.
                yield from zip(ids.split(size), rows.split(size), strict=True)
            has_more = any(piece.has_more for piece in pieces)

    def steps(self) -> list[int]:
        return self.access.router.call({self.span.first: m.Describe(self.key)})[0].steps

    def set_steps(self, steps: list[int]) -> None:
        self.access.router.broadcast(m.SetSteps(self.key, steps))


def only_for_workers_error() -> FleetError:
    return FleetError("this call is for workers. Put it under `if fleet.is_worker():`.")
