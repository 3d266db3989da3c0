"""The model that the job's workers have declared, and who sets its initial values."""

from collections.abc import Collection
from itertools import zip_longest
from typing import NamedTuple

from fleetps.coordinator.conditions import Call, Replies, WaitCondition, Waiting
from fleetps.coordinator.membership import Membership
from fleetps.errors import InitializerReplacedError, ModelMismatchError, ServerUnavailableError
from fleetps.formats.matching import name_pairs
from fleetps.protocol.limits import MAX_TABLES
from fleetps.protocol.messages import Create, Declaration, Declare, Declared, Process, WorkerState
from fleetps.protocol.placement import COORDINATOR, Spans, choose_spans
from fleetps.protocol.specs import ParameterSpec, belongs_to, dense_sizes
from fleetps.storage.mutations import AddDense, AddSparse, DropTable
from fleetps.storage.shard import Shard

_MODES = {"bounded": "async mode with max_staleness"}


class ModelRegistry:
    def __init__(self, membership: Membership, shard: Shard) -> None:
        self.membership, self._shard = membership, shard
        self.entries: dict[str, Registration] = {}  # By the declaration's key.
        self.global_steps: dict[str, float] = {}  # By optimizer.
        self.worker_state: WorkerState = {}  # As the first worker last saved or loaded it.
        self.is_paused = False  # During a save or a load, nobody begins to set initial values.

    def declare(self, call: Call[Declare]) -> "Registration":
        """Only the coordinator is asked, or else two models could each win a shard."""
        key, declaration = call.request.key, call.request.declaration
        spans = choose_spans(declaration.parameters, self._shard.id.total)
        is_new, entry = key not in self.entries, self._accept(key, declaration, spans, call.worker)
        entry.check_consistency(call.process, declaration.consistency)
        if is_new and (source := self._shard.source):
            entry.warning = f"is not in {source}, and starts from this worker's values"
        elif [p.local for p in entry.parameters] != [p.local for p in declaration.parameters]:
            entry.warning = "has moved into or out of geo mode, and lacks its optimizer state"
        pairs = zip(declaration.parameters, entry.parameters, strict=True)
        by_order = {a.name: b.name for a, b in pairs if a.name and b.name and a.name != b.name}
        if by_order and (source := self._shard.source):
            also = f"{entry.warning}. It also " if entry.warning else ""
            entry.warning = (
                f"{also}takes values from {source} by their order, and not by name: "
                f"{name_pairs(by_order)}. To match by name, call load_model after wrapping"
            )
        return entry

    def create(self, process: Process, request: Create) -> None:
        entry = self._accept(request.key, request.declaration, request.spans, process[0])
        if self.spans_of(entry.parameters) != request.spans:
            raise ModelMismatchError(
                f"this server cuts the tables of {request.key} over other shards than server 0 "
                "does, since they started from different saves. Start all servers from one "
                "checkpoint that save_persistables wrote, or all from their own saves."
            )
        entry.parameters = request.declaration.parameters  # Names, and `local`, may have changed.
        if request.term is None:
            entry.terms.pop(process, None)
            entry.is_ready = True
        else:
            entry.terms[process], entry.term = request.term, max(entry.term, request.term)

    def resume(self, process: Process, request: Create) -> None:
        if request.key not in self.entries:
            raise ServerUnavailableError(
                f"this server came back from a checkpoint that is older than {request.key}, "
                "whose values it has therefore lost. Start the job again on fresh servers."
            )
        self.create(process, Create(request.key, request.declaration, None, request.spans))

    def spans_of(self, parameters: list[ParameterSpec]) -> Spans:
        held = self._shard.spans
        return {p.table: held[p.table] for p in parameters if p.table in held}

    def own_global_steps(self) -> dict[str, float]:
        """Those of the optimizers whose every step comes to this shard."""
        number, spans = self._shard.id.number, self._shard.spans
        tables = {p.table: key for key, entry in self.entries.items() for p in entry.parameters}
        here = {key for t, key in tables.items() if t not in spans or number in spans[t].shards}
        return {
            optimizer: step
            for optimizer, step in self.global_steps.items()
            if number == COORDINATOR or any(belongs_to(key, optimizer) for key in here)
        }

    def drop(self, optimizer: str) -> None:
        """Forgets an optimizer, with the groups that were added to it. It may be gone already."""
        for key in [key for key in self.entries if belongs_to(key, optimizer)]:
            parameters = self.entries.pop(key).parameters
            for table, kind in {p.table: p.kind for p in parameters}.items():
                self._shard.apply(DropTable(table, kind == "named"))
            self.global_steps.pop(optimizer, None)

    def mark_ready(self, process: Process, key: str) -> None:
        self.entries[key].refuse_if_replaced(process)
        self.entries[key].is_ready = True

    def check_edit(self, process: Process, table: str) -> None:
        """Refuses the initial values of a worker that another has taken over from."""
        for entry in self.entries.values():
            if process in entry.terms and any(p.table == table for p in entry.parameters):
                entry.refuse_if_replaced(process)

    def compare(self, key: str, parameters: list[ParameterSpec], whose: str) -> None:
        """Raises at the first parameter that is described differently. Names may differ."""
        if (held := self.entries.get(key)) is None:
            return
        for mine, theirs in zip_longest(parameters, held.parameters):
            if _describe(mine) != _describe(theirs):
                raise self._shard.mismatch_error(
                    f"the models differ in {key}.\n"
                    f"  {whose} has {_describe(mine, named=True)}\n"
                    f"  the servers have {_describe(theirs, named=True)}, from {held.author}\n",
                    "Build the same model and optimizers, in the same order, on every worker. If "
                    "the servers hold an earlier job's model, restart them.",
                )

    def add(self, key: str, parameters: list[ParameterSpec], author: str) -> "Registration":
        if key not in self.entries:
            self.entries[key] = Registration(key, parameters, author, self)
        return self.entries[key]

    def _accept(
        self, key: str, declaration: Declaration, spans: Spans, worker: int
    ) -> "Registration":
        """Makes the declaration's tables, if it agrees with what the shard has."""
        for span in spans.values():
            span.check(self._shard.id.total)
        if key not in self.entries and len(self.entries) >= MAX_TABLES:
            raise ValueError(f"there are over {MAX_TABLES:,} declarations")
        self.compare(key, declaration.parameters, author := f"worker {worker}")
        for table, (spec, _) in declaration.sparse.items():
            self._shard.check_spec(table, spec)
        for table, sizes in dense_sizes(declaration.parameters).items():
            self._shard.apply(
                AddDense(table, sizes, 1 + declaration.dense[table], spans.get(table))
            )
        for table, (spec, state_floats) in declaration.sparse.items():
            self._shard.apply(AddSparse(table, spec, state_floats, spans.get(table)))
        return self.add(key, declaration.parameters, author)


class RegistrationState(NamedTuple):
    parameters: list[ParameterSpec]
    author: str
    is_ready: bool
    warning: str | None
    term: int
    terms: list[tuple[Process, int]]
    initializer: Process | None
    consistencies: dict[str, dict[int, Process]]


class Registration(WaitCondition):
    """One declaration. Workers wait for it until one of them has set its initial values."""

    blocks = False  # The worker that sets the values waits for nobody.

    def __init__(
        self, key: str, parameters: list[ParameterSpec], author: str, registry: ModelRegistry
    ) -> None:
        self.parameters, self.author, self.is_ready = parameters, author, False
        self.warning: str | None = None
        # Each choice of an initializer begins a new term. `terms` has the one of each initializer.
        self.term = 0
        self.terms: dict[Process, int] = {}
        self._key, self._registry, self._runs = key, registry, registry.membership.runs
        self._initializer: Process | None = None
        self._consistencies: dict[str, dict[int, Process]] = {}  # Who has asked for each.

    @property
    def is_being_set(self) -> bool:
        return not self.is_ready and bool(self._initializer and self._runs(self._initializer))

    def export(self) -> RegistrationState:
        terms = self.term, list(self.terms.items()), self._initializer, self._consistencies
        return RegistrationState(self.parameters, self.author, self.is_ready, self.warning, *terms)

    def install(self, state: RegistrationState) -> None:
        self.is_ready, self.warning, self.term = state.is_ready, state.warning, state.term
        self.terms, self._initializer = dict(state.terms), state.initializer
        self._consistencies = state.consistencies

    def refuse_if_replaced(self, process: Process) -> None:
        if self.terms.get(process, self.term) < self.term:
            raise InitializerReplacedError(
                f"worker {process[0]} was cut off while it set the initial values of {self._key}, "
                "and another took over."
            )

    def check_consistency(self, process: Process, consistency: str) -> None:
        for other in self._consistencies.keys() - {consistency}:
            if running := [w for w, p in self._consistencies[other].items() if self._runs(p)]:
                mine, theirs = (_MODES.get(name, f"{name} mode") for name in (consistency, other))
                raise ModelMismatchError(
                    f"worker {process[0]} has {self._key} in {mine}, but worker {running[0]} has "
                    f"it in {theirs}. Give every worker the same strategy."
                )
        self._consistencies.setdefault(consistency, {})[process[0]] = process

    def release(self, waiting: Waiting) -> Replies:
        if self.is_ready:
            has_state = bool(self._registry.worker_state)
            return dict.fromkeys(waiting, self._declared(None, has_state))
        asking = [call.process for call in waiting.values() if self._runs(call.process)]
        if not self.is_being_set and asking and not self._registry.is_paused:
            self._initializer = asking[0]
        if self._initializer is None or self._initializer not in asking:
            return {}
        self.term += 1
        return {self._initializer[0]: self._declared(self.term, False)}

    def explain(self, waiting: Waiting, free: Collection[int]) -> tuple[str, Collection[int]]:
        if self._initializer and self.is_being_set:
            return f"{self._key} waits for its initial values from", self._initializer[:1]
        return f"{self._key} waits for a checkpoint to be saved or loaded", ()

    def _declared(self, term: int | None, has_worker_state: bool) -> Declared:
        warning, self.warning = self.warning, None
        return Declared(term, has_worker_state, warning, self._registry.spans_of(self.parameters))


def _describe(parameter: ParameterSpec | None, named: bool = False) -> str:
    if parameter is None:
        return "no further parameter"
    kind = {"dense": "dense", "stock": "sparse"}.get(parameter.kind, parameter.table)
    what = f"{parameter.place}: {kind} {parameter.shape} under {parameter.rule}"
    return f"{parameter.name!r} at {what}" if named and parameter.name else what
