"""Reads a checkpoint into a shard: first every check, and then the change."""

import functools
import itertools
from collections import defaultdict
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError, TableFullError
from fleetps.formats import checkpoint, folder
from fleetps.formats.checkpoint import Checkpoint, PieceFile, Tensors
from fleetps.protocol.messages import Counts, LoadPlan, WorkerState
from fleetps.protocol.placement import COORDINATOR, DenseLayout, ShardId, Spans, choose_spans
from fleetps.protocol.specs import TableSpec, dense_sizes
from fleetps.server.checkpoints import tasks
from fleetps.server.checkpoints.capacity import Incoming, LoadCapacity
from fleetps.server.checkpoints.tasks import Task, TransferProgress
from fleetps.storage import mutations
from fleetps.storage.dense import DenseTable
from fleetps.storage.shard import Shard
from fleetps.util.locations import Location


class _Stretch(NamedTuple):
    """The part of one parameter that lies on this shard."""

    start: int  # These two are positions in the saved table.
    stop: int
    key: str
    at: int  # This is the position in the shard's part of table `key`.
    with_state: bool


class Loader:
    """`plan` pairs what was saved with what is here. None takes all, declarations included."""

    def __init__(
        self,
        shard: Shard,
        registry: ModelRegistry,
        root: Location,
        saved: Checkpoint,
        plan: LoadPlan | None,
    ) -> None:
        self.root, self.saved, self._shard, self._registry = root, saved, shard, registry
        self._takes_all, self._saved_sizes = plan is None, dense_sizes(saved.parameters())
        self._plan = plan or LoadPlan(
            [
                (k, n, k, n, True)
                for k, sizes in self._saved_sizes.items()
                for n in range(len(sizes))
            ],
            [(key, key, True) for key in saved.sparse],
        )
        self._spans: Spans = {}  # Those that the tables have after the load.
        self._incoming: dict[str, Incoming] = {}  # By the table's key in the checkpoint.
        self._made_dense: dict[str, DenseTable] = {}
        self._worker_state: WorkerState = {}
        self._stretches: dict[str, list[_Stretch]] = defaultdict(list)
        self._unread: list[PieceFile] = []

    def check(self, files: Executor, progress: TransferProgress) -> Task[None]:
        """Reads all that this shard needs, and changes no value.

        Rows go into new tables at once if the old ones are small. Otherwise they are read twice.
        """
        if self._takes_all:
            for key, parameters in self.saved.declarations.items():
                self._registry.compare(key, parameters, f"the checkpoint {self.root}")
        self._spans = self._choose_spans()
        self._lay_out()
        self._incoming = {pair[0]: self._make_table(*pair) for pair in self._plan.sparse}
        declared = self._saved_sizes if self._takes_all else {}
        incoming = list(self._incoming.values())
        capacity = LoadCapacity(self._shard, self.root, self.saved, incoming, declared, self._spans)
        needed = [file for file in self.saved.files if self._needs(file)]
        keeps_rows = capacity.check_limit(max((file.bytes for file in needed), default=0))
        self._reserve_dense_state()
        keeps_rows, self._made_dense = capacity.reserve_gpu(keeps_rows), capacity.dense
        self._unread = [file for file in needed if file.kind == "dense" or not keeps_rows]
        if self._shard.id.number == COORDINATOR:
            read = checkpoint.read_worker_state
            self._worker_state = yield from tasks.call(files, read, self.root, self.saved)
        yield from self._read(needed, files, progress, {"rows", "waiting"} if keeps_rows else set())

    def install(self, files: Executor, progress: TransferProgress) -> Task[None]:
        """Nothing may use the tables meanwhile. It fails only if files or host memory change."""
        shard, saved = self._shard, self.saved
        with shard.memory.overdraft():
            for each in self._incoming.values():
                shard.apply(
                    mutations.ReplaceSparse(each.key, each.spec, None, self._spans.get(each.key))
                )
            if self._takes_all:
                self._declare()
            yield from self._read(self._unread, files, progress, {"dense", "rows", "waiting"})
        for each in self._incoming.values():
            each.table.trim()
            shard.apply(mutations.ReplaceSparse(each.key, each.spec, each.table))
        steps = [
            (key, position, saved.dense[source].steps[number] if with_state else 0)
            for source, number, key, position, with_state in self._plan.dense
        ]
        counts = Counts(saved.updates, saved.edits, shard.counts.loads + 1, saved.id)
        plan = None if self._takes_all else self._plan
        shard.apply(mutations.FinishLoad(steps, counts, saved.positions, str(self.root), plan))
        self._registry.global_steps |= saved.global_steps
        self._registry.worker_state = self._worker_state

    def _choose_spans(self) -> Spans:
        """A table that exists stays where it is. An own save has just the part that it had."""
        shard, saved, new = self._shard, self.saved, Spans()
        if self._takes_all and saved.only is not None:
            new = saved.spans
        elif self._takes_all:
            for parameters in saved.declarations.values():
                new |= choose_spans(parameters, shard.id.total)
        held = shard.dense.keys() | shard.specs.keys()
        return {key: span for key, span in new.items() if key not in held} | shard.spans

    def _place_in(self, key: str) -> ShardId:
        return self._shard.place_in(self._spans.get(key))

    def _spec(self, source: str, key: str, with_state: bool) -> TableSpec:
        """The model's initial values and bounds hold. State brings the name of its rule along."""
        saved = self.saved.sparse[source].spec
        held = self._shard.specs.get(key, saved)
        if held.dim != saved.dim:
            raise CheckpointError(
                f"{key} has dim={held.dim}, but dim={saved.dim} in {self.root}. Build it with the "
                "saved dim, or give it another name."
            )
        return replace(held, rule=held.rule or (saved.rule if with_state else None))

    def _make_table(self, source: str, key: str, with_state: bool) -> Incoming:
        """Makes an empty table, as wide as the saved state and this model's optimizer need."""
        shard, saved = self._shard, self.saved.sparse[source]
        table = shard.memory.make_sparse(spec := self._spec(source, key, with_state), shard.id)
        table.step = saved.step if with_state else 0
        table.reserve(saved.width - table.dim if with_state else 0)
        table.reserve(shard.sparse[key].width - table.dim if key in shard.sparse else 0)
        return Incoming(source, key, spec, table, with_state)

    def _declare(self) -> None:
        self._shard.source = str(self.root)
        for key, sizes in self._saved_sizes.items():
            columns, made = self.saved.dense[key].columns, self._made_dense.get(key)
            try:
                self._shard.apply(
                    mutations.AddDense(key, sizes, columns, self._spans.get(key), made)
                )
            except TableFullError:
                raise self._no_room(key) from None
        for key, parameters in self.saved.declarations.items():
            self._registry.add(key, parameters, "the checkpoint").is_ready = True

    def _lay_out(self) -> None:
        starts = {k: [0, *itertools.accumulate(sizes)] for k, sizes in self._saved_sizes.items()}
        held = {key: table.sizes for key, table in self._shard.dense.items()}
        sizes = self._saved_sizes if self._takes_all else held
        layouts = {key: DenseLayout(each, self._place_in(key)) for key, each in sizes.items()}
        offsets = {key: [0, *itertools.accumulate(each)] for key, each in sizes.items()}
        for source, number, key, position, with_state in self._plan.dense:
            if self._saved_sizes[source][number] != sizes[key][position]:
                raise ValueError(f"parameter {position} of {key} cannot be loaded from {source}")
            first, last = layouts[key].bounds[position : position + 2].tolist()
            start = starts[source][number] + layouts[key].start + first - offsets[key][position]
            if first < last:
                stretch = _Stretch(start, start + last - first, key, first, with_state)
                self._stretches[source].append(stretch)

    def _reserve_dense_state(self) -> None:
        for source, _, key, _, with_state in self._plan.dense:
            if self._shard.memory.gpu and with_state and key in self._shard.dense:
                try:
                    self._shard.dense[key].reserve(self.saved.dense[source].columns)
                except MemoryError:
                    raise self._no_room(key) from None

    def _no_room(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{key} of {self.root} does not fit on server {self._shard.memory.server}. Load it on "
            f"more servers, free memory there, or {self._shard.memory.advice}."
        )

    def _needs(self, file: PieceFile) -> bool:
        if file.kind == "dense":
            start, stop = file.start, file.start + file.count
            return any(s.start < stop and start < s.stop for s in self._stretches[file.table])
        if file.kind == "worker" or file.table not in self._incoming:
            return False
        # Each shard has one range of the ids' hashes, so a saved one overlaps only a few of ours.
        mine, today = self._place_in(self._incoming[file.table].key)
        theirs, then = self.saved.span_of(file.table).place_of(file.server)
        return theirs * today < (mine + 1) * then and mine * then < (theirs + 1) * today

    def _read(
        self, listed: list[PieceFile], files: Executor, progress: TransferProgress, kinds: set[str]
    ) -> Task[None]:
        """Checks the files, and takes in those of the given kinds."""
        data = folder.data_folder(self.root, self.saved.id)

        def read(file: PieceFile) -> tuple[PieceFile, Tensors]:
            dim = 0 if file.kind == "dense" else self.saved.sparse[file.table].spec.dim
            return file, checkpoint.read_piece(data, file, dim)

        def take(piece: tuple[PieceFile, Tensors]) -> None:
            file, tensors = piece
            progress.done_bytes += file.bytes
            if file.kind == "rows":
                self._require_held(file, tensors)
            if file.kind in kinds:
                (self._take_dense if file.kind == "dense" else self._take_sparse)(file, tensors)

        progress.done_bytes, progress.total_bytes = 0, sum(file.bytes for file in listed)
        yield from tasks.each(files, (functools.partial(read, file) for file in listed), take)

    def _require_held(self, file: PieceFile, tensors: Tensors) -> None:
        incoming = self._incoming[file.table]
        if not incoming.table.can_hold(tensors["values"]):
            raise CheckpointError(
                f"{self.root} has a weight that is too large for {incoming.key}, whose row_dtype "
                f"is {incoming.spec.row_dtype}. Nothing was loaded. Use a row_dtype that holds it."
            )

    def _take_dense(self, file: PieceFile, tensors: Tensors) -> None:
        for stretch in self._stretches[file.table]:
            start, stop = max(stretch.start, file.start), min(stretch.stop, file.start + file.count)
            if start < stop:
                columns = tensors["values"] if stretch.with_state else tensors["values"][:1]
                values = columns[:, start - file.start : stop - file.start]
                at = stretch.at + start - stretch.start
                self._shard.apply(mutations.LoadDense(stretch.key, at, values))

    def _take_sparse(self, file: PieceFile, tensors: Tensors) -> None:
        _, key, _, table, with_state = self._incoming[file.table]
        ids, usage = tensors["ids"], tensors["usage"]
        if not with_state:  # The step count starts again from 0, and the rows keep their ages.
            then = np.uint32(self.saved.sparse[file.table].step % 2**32)
            usage = usage - np.array([then, 0], np.uint32)
        if file.kind == "waiting":
            refused = table.load_waiting(ids, usage, *self._place_in(key))
        else:
            values = np.ascontiguousarray(tensors["values"][:, : None if with_state else table.dim])
            refused = table.load(ids, usage, values, *self._place_in(key))
        if refused:
            raise self._no_room(key)
