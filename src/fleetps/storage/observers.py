"""Tells a shard's backups and deltas of each change, and of what the tables decided in it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fleetps import _native
from fleetps.protocol import messages as m
from fleetps.protocol.specs import Ids, TableSpec
from fleetps.storage.mutations import (
    AddSparse,
    ApplyPush,
    MakeDeferredWrite,
    Mutation,
    ReplaceSparse,
)


class Applied(NamedTuple):
    """The mutation's arrays may lie in memory that is used again, so copy what you keep."""

    mutation: Mutation
    # Both are by table key. The removed ids were evicted or shrunk, and some had no row yet.
    removed: dict[str, Ids]
    refused: dict[str, Ids | None]  # The ids that found no room, or None if the update found none.


class Observers:
    """A callback runs on the shard's thread, right after the change, and must change nothing."""

    def __init__(self, tables: dict[str, _native.SparseTable], specs: dict[str, TableSpec]) -> None:
        self.callbacks: list[Callable[[Applied], None]] = []
        self._tables, self._specs = tables, specs
        self._without_room: list[str] = []

    def add(self, callback: Callable[[Applied], None]) -> None:
        self.callbacks = [*self.callbacks, callback]
        for table in self._tables.values():
            table.keeps_journal = True

    def remove(self, callback: Callable[[Applied], None]) -> None:
        self.callbacks = [each for each in self.callbacks if each != callback]
        for table in () if self.callbacks else self._tables.values():
            table.keeps_journal = False

    def note_no_room(self, key: str) -> None:
        if self.callbacks:
            self._without_room.append(key)

    def notify(self, mutation: Mutation, is_full: bool = False, has_failed: bool = False) -> None:
        """A mutation that `has_failed` has changed nothing, unless it refused only some ids."""
        if isinstance(mutation, AddSparse | ReplaceSparse) and mutation.key in self._tables:
            self._tables[mutation.key].keeps_journal = True
        self._notify(mutation, self._may_have_decided(mutation, is_full), has_failed)

    def catch_up(self) -> None:
        """Tells of the ids that the data plane's pushes have evicted or refused, all at once."""
        if self.callbacks:
            self._notify(ApplyPush(m.Push()), self._tables, has_failed=False)

    def _notify(self, mutation: Mutation, keys: Iterable[str], has_failed: bool) -> None:
        applied, self._without_room = Applied(mutation, {}, dict.fromkeys(self._without_room)), []
        for key in keys:
            removed, refused = self._tables[key].take_journal()
            applied.removed.update({key: removed} if removed.size else {})
            applied.refused.update({key: refused} if refused.size else {})
        for callback in self.callbacks if applied.refused or not has_failed else ():
            callback(applied)

    def _may_have_decided(self, mutation: Mutation, is_full: bool) -> Iterable[str]:
        if isinstance(mutation, ApplyPush):
            pushed = (key for rows in mutation.push.rows for key in rows.keys)
            return (key for key in pushed if is_full or self._specs[key].max_rows is not None)
        if isinstance(mutation, MakeDeferredWrite):
            return [mutation.write.key]
        if isinstance(mutation, m.WriteRows | m.RenormRows):
            return [mutation.key]
        return mutation.keys if isinstance(mutation, m.Shrink) else ()
