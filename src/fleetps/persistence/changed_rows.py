"""Streams a model's rows from the servers: all of them at first, and later those that changed."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fleetps.client.client import Ticket
from fleetps.client.router import Router
from fleetps.errors import CheckpointError, TableReplacedError
from fleetps.protocol import messages as m
from fleetps.training.remote_rows import RemoteRows

log = logging.getLogger(__name__)

Cursors = dict[tuple[str, int], m.DeltaCursor]  # By table key and shard.

PIECE_FLOATS = 1 << 20
_MIN_OPEN, _MAX_OPEN = 3, 32  # Shards read on while the worker writes, within so many requests.
_LOG_INTERVAL_S = 5.0


class _Stream(NamedTuple):
    """One table on one shard."""

    table: RemoteRows
    shard: int
    request: m.ReadDelta
    began: m.DeltaCursor | None = None  # That of its first piece.


class ChangedRows:
    def __init__(
        self, router: Router, cursors: Cursors, keeps_log: bool, stop: threading.Event | None = None
    ) -> None:
        """With `stop`, it logs no progress, and raises once that is set."""
        self._stop = stop
        self.cursors, self._router, self._keeps_log = dict(cursors), router, keeps_log
        self._log_at = time.monotonic() + _LOG_INTERVAL_S

    def read(self, tables: Iterable[RemoteRows]) -> Iterator[tuple[RemoteRows, m.DeltaPiece]]:
        """Yields what changed after the cursors, and moves them on. With none, that is all rows.

        Raises `TableReplacedError` if a shard cannot tell.
        """
        router, shards = self._router, range(self._router.shard_count)
        due = deque(self._begin(table, shard) for table in tables for shard in shards)
        sent: deque[tuple[_Stream, Ticket[m.DeltaPiece]]] = deque()
        most_open = min(max(2 * len(shards), _MIN_OPEN), _MAX_OPEN)
        done: Counter[str] = Counter()  # The rows that have been read, by table.

        def send() -> None:
            while due and len(sent) < most_open:
                stream = due.popleft()
                sent.append((stream, router.client.submit({stream.shard: stream.request})))

        send()
        while sent:
            if self._stop and self._stop.is_set():
                raise CheckpointError("the export was given up.")
            stream, ticket = sent.popleft()
            (piece,) = router.wait(ticket)
            if rest := self._advance(stream, piece):
                due.appendleft(rest)
            send()
            if piece.ids.size or piece.removed.size:
                yield stream.table, piece
                done[stream.table.key] += piece.ids.size
                self._log(stream, done)

    def _begin(self, table: RemoteRows, shard: int) -> _Stream:
        since, max_rows = self.cursors.get((table.key, shard)), max(1, PIECE_FLOATS // table.dim)
        return _Stream(table, shard, m.ReadDelta(table.key, since, 0, max_rows, self._keeps_log))

    def _advance(self, stream: _Stream, piece: m.DeltaPiece) -> _Stream | None:
        """Returns the rest of the stream, if there is any."""
        table, shard, request, began = stream
        began, since = began or piece.cursor, request.since
        if piece.is_too_old or piece.cursor.version.epoch != began.version.epoch:
            raise TableReplacedError(f"{table.key} was loaded, moved or mostly replaced")
        if since:  # The log is read on from piece to piece, while the scan keeps its first step.
            since, began = (replace(c, logged=piece.cursor.logged) for c in (since, began))
        if piece.next is not None:
            return _Stream(table, shard, replace(request, since=since, first=piece.next), began)
        self.cursors[table.key, shard] = began
        return None

    def _log(self, stream: _Stream, done: Counter[str]) -> None:
        if self._stop or time.monotonic() < self._log_at:
            return
        if stream.request.since:
            log.warning("exporting a delta: %d rows so far", done.total())
        else:
            table = stream.table
            log.warning("exporting %s: %d of %d rows", table.key, done[table.key], table.num_rows())
        self._log_at = time.monotonic() + _LOG_INTERVAL_S
