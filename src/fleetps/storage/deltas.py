"""Reads what has changed in a shard's sparse tables since an export.

A row knows the step of its last push, so pushes need no bookkeeping. Removals and edits take no
step. Their ids go to a bounded log, which a table has only from its first delta on.
"""

from collections import deque

import numpy as np
from msgspec.structs import replace

from fleetps.protocol import messages as m
from fleetps.protocol.specs import Ids
from fleetps.storage import sparse
from fleetps.storage.mutations import DropTable, MakeDeferredWrite, ReplaceSparse
from fleetps.storage.observers import Applied
from fleetps.storage.shard import Shard

MIN_LOGGED_IDS = 1 << 16  # A log keeps this many ids, or else as many as its table has rows.
_MIN_PART_IDS = 1 << 10  # Smaller parts are joined, since each one is an object.
_NO_IDS = np.empty(0, np.int64)


class _IdLog:
    """It holds the ids from number `start` up to `end`, of all that were ever added."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self._parts: deque[Ids] = deque()

    def add(self, ids: Ids, limit: int) -> None:
        parts = self._parts
        last = parts.pop() if parts and len(parts[-1]) < _MIN_PART_IDS else _NO_IDS
        parts.append(np.concatenate([last, ids]))
        self.end += len(ids)
        while self.end - self.start > limit:
            self.start += len(parts.popleft())

    def read(self, first: int, count: int) -> Ids:
        found, end = [_NO_IDS], self.end
        for part in reversed(self._parts):
            if end <= first:
                break
            end -= len(part)
            found.append(part[max(0, first - end) : max(0, first + count - end)])
        return np.concatenate(found)


class DeltaReader:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._logs: dict[str, _IdLog] = {}

    def read(self, read: m.ReadDelta) -> m.DeltaPiece:
        shard, since, table = self._shard, read.since, self._shard.sparse[read.key]
        log = self._log_of(read.key, read.keeps_log)
        # The log has the edits, so the scan need not allow for them.
        version = replace(since.version, edits=shard.counts.edits) if since else None
        pushed = shard.read_changed(m.ReadChanged(read.key, version, read.first, read.max_rows))
        now = m.DeltaCursor(pushed.version, table.evicted, log.end if log else None)
        piece = m.DeltaPiece(pushed.ids, pushed.rows, _NO_IDS, pushed.next, now)
        if since is None:
            return piece
        if log is None or not _can_follow(since, now, log):
            return m.DeltaPiece(_NO_IDS, pushed.rows[:0], _NO_IDS, None, now, is_too_old=True)
        if since.logged is None or since.logged == log.end:
            return piece
        logged = log.read(since.logged, read.max_rows)
        now.logged, ids = since.logged + len(logged), np.unique(logged)
        has_row = sparse.contains(table, ids)
        piece.removed, edited = ids[~has_row], ids[has_row]
        edited = edited[~np.isin(edited, pushed.ids)]
        piece.ids = np.concatenate([pushed.ids, edited])
        piece.rows = np.concatenate([pushed.rows, table.read(edited, 0, True)])
        if now.logged < log.end and piece.next is None:
            piece.next = table.end
        return piece

    def _log_of(self, key: str, starts_it: bool) -> _IdLog | None:
        if self._note not in self._shard.observers.callbacks:
            self._logs.clear()
            if starts_it:
                self._shard.observers.add(self._note)
        return self._logs.setdefault(key, _IdLog()) if starts_it else self._logs.get(key)

    def _note(self, applied: Applied) -> None:
        mutation, noted = applied.mutation, list(applied.removed.items())
        if isinstance(mutation, MakeDeferredWrite):
            mutation = mutation.write
        if isinstance(mutation, m.WriteRows | m.RenormRows):
            noted.append((mutation.key, mutation.ids))
        elif isinstance(mutation, DropTable | ReplaceSparse):  # The table's next epoch begins.
            self._logs.pop(mutation.key, None)
        for key, ids in noted:
            if log := self._logs.get(key):
                log.add(ids, max(MIN_LOGGED_IDS, len(self._shard.sparse[key])))


def _can_follow(since: m.DeltaCursor, now: m.DeltaCursor, log: _IdLog) -> bool:
    if since.version.epoch != now.version.epoch:
        return False
    if since.logged is None:  # There was no log then, so there must have been nothing to log.
        return (since.evicted, since.version.edits) == (now.evicted, now.version.edits)
    return log.start <= since.logged <= log.end
