"""One shard's tables. Every change to them goes through `Shard.apply`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, overload

import msgspec

from fleetps import _native
from fleetps.errors import (
    CheckpointMismatchError,
    ConfigurationError,
    FleetError,
    ModelMismatchError,
    ServerUnavailableError,
    TableFullError,
)
from fleetps.protocol import messages as m
from fleetps.protocol.limits import MAX_MESSAGE_BYTES, MAX_TABLES
from fleetps.protocol.placement import ShardId, Span, Spans
from fleetps.protocol.specs import Floats, Ids, RuleSettings, TableSpec, native_settings
from fleetps.storage import mutations, sparse
from fleetps.storage.changes import ChangeTracker
from fleetps.storage.dense import Allocate, DenseTable, fresh_floats
from fleetps.storage.memory import TableMemory
from fleetps.storage.observers import Observers

_Pulled = TypeVar("_Pulled", bound=m.Pulled)

_ADD = _native.Settings(_native.Rule.add)


@dataclass(slots=True)
class Caller:
    """On whose behalf a shard reads or changes its tables."""

    worker: int = -1
    seq: int = 0
    # It may give memory that the worker uses again, so such a reply must be sent and not kept.
    allocate: Allocate = fresh_floats


_NOBODY = Caller()


class Shard:
    def __init__(self, id: ShardId, memory: TableMemory, is_in_cluster: bool = False) -> None:
        self.id, self.memory, self.is_in_cluster = id, memory, is_in_cluster
        self.dense: dict[str, DenseTable] = {}
        self.sparse: dict[str, _native.SparseTable] = {}
        self.specs: dict[str, TableSpec] = {}
        self.spans: Spans = {}
        self.trackers: dict[str, ChangeTracker] = {}
        self.counts = m.Counts()  # Replace it, and never mutate it, since replies keep it.
        self.source = ""  # The checkpoint whose declarations made the tables, if there is one.
        self.has_lost_tables = False  # A worker has missed them here, and no load has come since.
        self.positions: dict[int, bytes] = {}  # By worker. See `Stamp.position`.
        self.observers = Observers(self.sparse, self.specs)
        self._generation = os.urandom(8)
        self._epochs: dict[str, bytes] = {}  # See `TableVersion`. Dropping one begins the next.
        self.deferred: list[m.WriteRows] = []
        self._settings: tuple[list[RuleSettings], dict[int | None, _native.Settings]] = [], {}

    @property
    def table_count(self) -> int:
        return len(self.dense) + len(self.sparse)

    @property
    def nbytes(self) -> int:
        dense, sparse = self.dense.values(), self.sparse.values()
        return sum(table.nbytes for table in dense) + sum(table.nbytes for table in sparse)

    def place_in(self, span: Span | None) -> ShardId:
        """Which part this shard has of a table on that span."""
        return span.place_of(self.id.number) if span else self.id

    def forget_readers(self) -> None:
        """Nothing that follows its changes may go on later, as if it had missed none."""
        self.trackers, self._epochs, self._generation = {}, {}, os.urandom(8)
        for callback in self.observers.callbacks:
            self.observers.remove(callback)

    def close(self) -> None:
        """Gives the tables' memory back to the server, which no longer holds this shard."""
        for key in self.dense:
            self.memory.release_dense(key, self.id)
        self.dense.clear()
        self.sparse.clear()

    @overload
    def apply(self, mutation: mutations.ApplyPush, caller: Caller = ...) -> m.Pushed: ...
    @overload
    def apply(self, mutation: mutations.Mutation, caller: Caller = ...) -> m.Reply: ...
    def apply(self, mutation: mutations.Mutation, caller: Caller = _NOBODY) -> m.Reply:
        """Makes the change, and returns what to tell the caller. A push needs `check` first."""
        if not self.observers.callbacks:
            return self._APPLY[type(mutation)](self, mutation, caller) or m.Reply()
        try:
            reply = self._APPLY[type(mutation)](self, mutation, caller) or m.Reply()
        except TableFullError:
            self.observers.notify(mutation, has_failed=True)
            raise
        self.observers.notify(mutation, is_full=bool(getattr(reply, "full", None)))
        return reply

    def check(self, push: m.Push, pull: m.Pull) -> None:
        """Refuses an update whole, before any of it is applied."""
        if push and self.has_lost_tables:
            raise self.lost_tables_error()
        settings = self._native_settings(push)
        for dense in push.dense:
            self.dense[dense.key].check(dense.flags, dense.values)
            _require_finite(dense.values, dense.key)
        for rows in push.rows:
            if rows.values.size != self._count_floats(rows):
                raise ValueError(f"the gradients of {rows.keys[0]} are not one row for each id")
            for key, _, values in () if _native.all_finite(rows.values) else self.by_table(rows):
                _require_finite(values, key)
        parts: list[m.DensePush | m.RowPush] = [*push.dense, *push.rows]
        if unknown := {part.group for part in parts} - settings.keys():
            raise ValueError(f"there are no settings for the groups {unknown}")
        self.check_pull(pull)
        if spill := self.memory.spill:  # The disk reads while the push is applied.
            for wanted in pull.rows:
                spill.read_ahead(self._tables(wanted), wanted.counts, wanted.ids)

    def by_table(self, rows: m.RowPush) -> Iterator[tuple[str, Ids, Floats]]:
        """Yields each table's key, ids and values."""
        ids, values = rows.ids, rows.values
        for key, count in zip(rows.keys, rows.counts, strict=True):
            floats = count * self.sparse[key].dim
            yield key, ids[:count], values[:floats]
            ids, values = ids[count:], values[floats:]

    def check_pull(self, pull: m.Pull) -> None:
        if unknown := set(pull.dense) - self.dense.keys():
            raise KeyError(*unknown)
        _require_small(sum(map(self._count_floats, pull.rows)))

    def check_spec(self, key: str, spec: TableSpec) -> None:
        """A spec that has no rule yet agrees with any rule."""
        held = self.specs.get(key, spec)
        fields = [f for f in spec.__struct_fields__ if f != "rule" or (spec.rule and held.rule)]
        if differing := [field for field in fields if getattr(spec, field) != getattr(held, field)]:
            mine, theirs = (
                ", ".join(f"{field}={getattr(each, field)!r}" for field in differing)
                for each in (spec, held)
            )
            raise self.mismatch_error(
                f"{key} has {mine} on this worker, but {theirs} on the servers. ",
                "Build it the same way on every worker, or give it another name.",
            )

    def lost_tables_error(self) -> ServerUnavailableError:
        advice = "With --checkpoint-dir and --save-every, a server comes back from its own save."
        if self.is_in_cluster:
            return ServerUnavailableError(
                f"every copy of shard {self.id.number} is gone, so it has lost its tables. Stop "
                f"all servers, start them and the job again, and load a checkpoint. {advice}"
            )
        return ServerUnavailableError(
            "this server was restarted in the middle of a job, and has lost its tables. Start the "
            "job again and load a checkpoint, or restart the server once more to train from "
            f"nothing. {advice}"
        )

    def mismatch_error(self, message: str, advice: str) -> ModelMismatchError:
        if not self.source:
            return ModelMismatchError(message + advice)
        return CheckpointMismatchError(
            f"{message}The servers took their model from the checkpoint {self.source}. To load "
            "what matches another, load it after distributed_optimizer instead, with "
            "fleet.load_model(dirname, strict=False)."
        )

    def read(self, pull: m.Pull, caller: Caller, reply: _Pulled) -> _Pulled:
        """Fills `reply` in. Dense values that it has already are not read again."""
        for key in pull.dense:
            if key not in reply.dense:
                reply.dense[key] = self.dense[key].pull(caller.allocate)
        for rows in pull.rows:
            tables, how = self._tables(rows), (rows.column, rows.unknown_as_zeros, caller.allocate)
            reply.rows.append(
                tables[0].read_each(tables, rows.counts, rows.ids, *how, self.memory.threads)
            )
        for key, installed_seq in pull.changes:
            if caller.worker not in self.trackers[key]:  # It was lost for a while.
                self.track_changes(key, caller.worker, has_missed_some=True)
            ids = self.trackers[key].take(caller.worker, caller.seq, installed_seq)
            reply.changes[key] = ids, self.sparse[key].read(ids, 0, True)
        reply.updates = self.counts.updates
        return reply

    def read_changed(self, read: m.ReadChanged) -> m.Changed:
        table = self.sparse[read.key]
        _require_small(read.max_rows * table.dim)
        epoch = self._epochs.setdefault(read.key, os.urandom(8))
        now = m.TableVersion(epoch, table.step, self.counts.edits)
        return sparse.read_changed(table, now, read.since, read.first, read.max_rows)

    def scan(self, scan: m.Scan) -> m.Piece:
        table = self.sparse[scan.key]
        ids = table.scan(scan.first, scan.last)
        _require_small(ids.size * table.dim)
        return m.Piece(ids, table.read(ids, 0, True), scan.last < table.end, self._generation)

    def describe(self, key: str) -> m.Description:
        if key in self.dense:
            return m.Description(0, self.dense[key].steps.tolist())
        return m.Description(len(self.sparse[key]), [self.sparse[key].step])

    def track_changes(self, key: str, worker: int, has_missed_some: bool = False) -> None:
        table = self.sparse[key]
        unseen = table.scan(0, table.end) if has_missed_some else None
        self.trackers.setdefault(key, ChangeTracker()).track(worker, unseen)

    def report(self, key: str, overflowed: int | None, refused: int, reply: m.Pushed) -> None:
        """Notes what went wrong in a push. `refused` counts ids, or is -1 for the whole update."""
        if overflowed is not None:
            reply.overflows.append((key, overflowed))
        if refused < 0:
            reply.full = str(self.memory.full_error(f"the update of {key} does not fit"))
            self.observers.note_no_room(key)
        elif refused:
            reply.full = str(self._refusal(key, refused))

    def _push(self, mutation: mutations.ApplyPush, caller: Caller) -> m.Pushed:
        (push, pulls, lookahead, positions), reply = mutation, m.Pushed()
        self.positions.update(positions)
        while self.deferred:
            self.apply(mutations.MakeDeferredWrite(self.deferred[0]))
        if not push:
            return reply
        settings = self._native_settings(push)
        self.counts = msgspec.structs.replace(self.counts, updates=self.counts.updates + 1)
        for dense in push.dense:
            key, allocate = dense.key, caller.allocate if dense.key in pulls else None
            try:
                overflowed, pulled = self.dense[key].push(
                    settings[dense.group], dense.flags, dense.values, lookahead, allocate
                )
            except MemoryError:
                self.report(key, None, -1, reply)
                continue
            reply.overflows += [(key, position) for position in overflowed]
            if pulled:
                reply.dense[key] = pulled
        for rows in push.rows:
            rule = settings[rows.group]
            if rows.is_dense and rows.group is not None:
                rule = native_settings(push.settings[rows.group], is_dense=True)
            self._push_rows(rows, rule, reply)
        return reply

    def _push_rows(self, rows: m.RowPush, rule: _native.Settings, reply: m.Pushed) -> None:
        tables, threads = self._tables(rows), self.memory.threads
        problems = tables[0].push_each(tables, rows.counts, rows.ids, rule, rows.values, threads)
        for position, row, refused in problems:
            self.report(rows.keys[position], row, refused, reply)
        for key, ids, _ in self.by_table(rows) if self.trackers else ():
            if tracker := self.trackers.get(key):
                tracker.note(ids)

    def _tables(self, part: m.RowPush | m.RowPull) -> list[_native.SparseTable]:
        return list(map(self.sparse.__getitem__, part.keys))

    def _count_floats(self, part: m.RowPush | m.RowPull) -> int:
        """Also checks that the part's counts are those of its ids."""
        tables = self._tables(part)
        return tables[0].count_floats(tables, part.counts, part.ids)

    def _native_settings(self, push: m.Push) -> dict[int | None, _native.Settings]:
        """By parameter group. They are mostly those of the push before, so the last are kept."""
        if not push.settings:
            return {None: _ADD}
        if push.settings != self._settings[0]:
            groups = enumerate(map(native_settings, push.settings))
            self._settings = push.settings, dict([(None, _ADD), *groups])
        return self._settings[1]

    def _write_dense(self, write: m.WriteDense, _: Caller) -> None:
        try:
            table = self.dense[write.key]
            table.write(write.column, write.flags, write.values, initial=write.is_initial)
        except MemoryError:
            raise self._no_room_for_state(write.key) from None
        self._count_edit()

    def _write_rows(self, write: m.WriteRows, caller: Caller) -> None:
        _require_finite(write.values, write.key)
        if write.column == 0 and not self.sparse[write.key].can_hold(write.values.reshape(-1)):
            raise FleetError(
                f"a value for {write.key} is too large for its row_dtype, "
                f"{self.specs[write.key].row_dtype}. This shard applied none of them."
            )
        if write.is_deferred:
            if write.column or write.values.size != write.ids.size * self.sparse[write.key].dim:
                raise ValueError(f"the values for {write.key} are not one row of weights an id")
            self.deferred.append(m.WriteRows(write.key, 0, write.ids.copy(), write.values.copy()))
            return
        try:
            refused = self.sparse[write.key].write(write.ids, write.column, write.values)
        except MemoryError:
            raise self._no_room_for_state(write.key) from None
        self._count_edit()
        if tracker := self.trackers.get(write.key):
            tracker.note(write.ids, known_to=caller.worker)
        if refused:
            raise self._refusal(write.key, refused)

    def _set_position(self, change: mutations.SetPosition, _: Caller) -> None:
        self.positions[change.worker] = change.position

    def _make_deferred_write(self, make: mutations.MakeDeferredWrite, _: Caller) -> None:
        del self.deferred[0]
        self._write_rows(make.write, _NOBODY)

    def _renorm_rows(self, renorm: m.RenormRows, _: Caller) -> None:
        rows = self.sparse[renorm.key].read(renorm.ids, 0, True)
        scaled = sparse.renormed(rows, renorm.ids, renorm.max_norm, renorm.norm_type)
        self._write_rows(m.WriteRows(renorm.key, 0, *scaled), _NOBODY)

    def _reset_state(self, reset: m.ResetState, _: Caller) -> None:
        self.sparse[reset.key].reset_state()
        self._epochs.pop(reset.key, None)
        self._count_edit()

    def _set_steps(self, write: m.SetSteps, _: Caller) -> None:
        if write.key in self.dense:
            self.dense[write.key].steps[:] = write.steps
        else:
            (self.sparse[write.key].step,) = write.steps
            self._epochs.pop(write.key, None)
        self._count_edit()

    def _shrink(self, shrink: m.Shrink, _: Caller) -> m.Number:
        self._count_edit()
        rule = shrink.part, shrink.max_age, shrink.min_count
        return m.Number(sum(self.sparse[key].shrink(*rule) for key in shrink.keys))

    def _add_dense(self, add: mutations.AddDense, _: Caller) -> None:
        if add.key not in self.dense:
            self._check_new(add.key)
            self.dense[add.key] = self.memory.make_dense(add, self.id, self.place_in(add.span))
            self.spans |= {add.key: add.span} if add.span else {}

    def _add_sparse(self, add: mutations.AddSparse, _: Caller) -> None:
        key, spec, state_floats, span = add
        self.check_spec(key, spec)
        if key not in self.sparse:
            self._check_new(key)
            self.sparse[key] = self.memory.make_sparse(spec, self.id)
            self.spans |= {key: span} if span else {}
        if spec.rule or key not in self.specs:
            self.specs[key] = spec
        try:
            self.sparse[key].reserve(state_floats)
        except MemoryError:
            raise self._no_room_for_state(key) from None

    def _drop_table(self, drop: mutations.DropTable, caller: Caller) -> None:
        if drop.is_named:
            self.specs[drop.key] = msgspec.structs.replace(self.specs[drop.key], rule=None)
            self._reset_state(m.ResetState(drop.key), caller)
            return
        if self.dense.pop(drop.key, None):
            self.memory.release_dense(drop.key, self.id)
        for by_key in (self.sparse, self.specs, self.spans, self.trackers, self._epochs):
            by_key.pop(drop.key, None)
        self._count_edit()

    def _replace_sparse(self, replace: mutations.ReplaceSparse, _: Caller) -> None:
        key, self.specs[replace.key], table, span = replace
        self.spans |= {key: span} if span else {}
        self._generation = os.urandom(8)
        self._epochs.pop(key, None)
        self.deferred = [write for write in self.deferred if write.key != key]
        if table is None:
            self.sparse.pop(key, None)
            return
        self.sparse[key] = table
        if tracker := self.trackers.get(key):  # Geo workers must take every row again.
            tracker.note(table.scan(0, table.end))

    def _load_dense(self, load: mutations.LoadDense, _: Caller) -> None:
        self.dense[load.key].load(load.start, load.columns)

    def _finish_load(self, finish: mutations.FinishLoad, _: Caller) -> None:
        for key, position, steps in finish.steps:
            self.dense[key].mark_loaded(position, steps)
        self.counts, self.has_lost_tables = finish.counts, False
        self.positions = dict(finish.positions)

    _APPLY: ClassVar[dict[type, Callable[[Any, Any, Caller], m.Reply | None]]] = {
        mutations.ApplyPush: _push,
        mutations.SetPosition: _set_position,
        mutations.MakeDeferredWrite: _make_deferred_write,
        m.WriteDense: _write_dense,
        m.WriteRows: _write_rows,
        m.RenormRows: _renorm_rows,
        m.ResetState: _reset_state,
        m.SetSteps: _set_steps,
        m.Shrink: _shrink,
        mutations.AddDense: _add_dense,
        mutations.AddSparse: _add_sparse,
        mutations.DropTable: _drop_table,
        mutations.ReplaceSparse: _replace_sparse,
        mutations.LoadDense: _load_dense,
        mutations.FinishLoad: _finish_load,
    }

    def _count_edit(self) -> None:
        self.counts = msgspec.structs.replace(self.counts, edits=self.counts.edits + 1)

    def _check_new(self, key: str) -> None:
        if key in self.dense or key in self.sparse:
            raise ValueError(f"{key!r:.80} cannot be a new table's key")
        if self.table_count >= MAX_TABLES:
            raise ConfigurationError(
                f"{key} is one over the limit of {MAX_TABLES:,} tables. Let features share a "
                "table, with fleetps.hash_ids to keep their ids apart."
            )

    def _no_room_for_state(self, key: str) -> FleetError:
        return self.memory.full_error(f"the optimizer state of {key} does not fit")

    def _refusal(self, key: str, ids: int) -> FleetError:
        return self.memory.full_error(f"{key} has no room for {ids:,} new ids, which got no rows")


def _require_finite(values: Floats, key: str) -> None:
    if not _native.all_finite(values):
        raise FleetError(f"values for {key} are not finite float32. Nothing of it was applied.")


def _require_small(floats: int) -> None:
    if 4 * floats > MAX_MESSAGE_BYTES:
        raise FleetError(
            f"a pull asks for {4 * floats:,} bytes, and a message holds {MAX_MESSAGE_BYTES:,}. "
            "Look fewer ids up at once."
        )
