"""Every message between a worker and a shard.

A worker wraps a `Request` in an `Envelope`, and gets a `Reply` in a `Response`. Each request class
declares its `Effect`. Deduplication and the write fence follow from that alone.

A `key` names a table as error messages do. Column 0 of a table is its weights, and the other
columns are optimizer state. `flags` has a byte for each parameter of a dense table, and the values
beside it are those of the flagged parameters, as far as they lie on the shard.
"""

import enum
import functools
import logging
import operator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from fleetps import _native, errors
from fleetps.errors import FleetError, InitializerReplacedError, TableFullError
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.protocol.limits import MAX_OPEN_REQUESTS, MAX_TABLES, MAX_WORKERS
from fleetps.protocol.placement import Placement, ServerIndex, Spans
from fleetps.protocol.specs import (
    Bytes,
    Count,
    Floats,
    GlobalStep,
    Ids,
    Numbers,
    ParameterSpec,
    RuleSettings,
    StepCount,
    TableSpec,
)

log = logging.getLogger(__name__)

Column = Annotated[int, Meta(ge=0, le=_native.MAX_SLOTS)]
Consistency = Literal["async", "bounded", "sync", "geo"]
Process = tuple[int, bytes]  # A worker's index, and the random incarnation of one of its processes.
WorkerState = dict[str, Bytes]  # The first worker's buffers and optimizer state, as files.
# For each shard that a request did not go to, the seq of the last one that did. A checkpoint's cut
# then need not wait for that shard to hear from the worker.
Skipped = dict[Count, Count]


class _Record(Struct, array_like=True, gc=False):
    """A part of a message. It holds no cycle, so the garbage collector need not track it."""


class _Message(_Record, tag=True):
    """Its class name travels with it, so that the receiver can tell it from its alternatives."""


# Parts of messages.


class DensePush(_Record):
    key: str
    group: Count | None  # Its entry in `Push.settings`. With None, the values are changes to add.
    flags: bytes
    values: Floats


class _OfTables(_Record):
    """Its ids are `counts[0]` of the first table, and so on. Each id's values follow in turn."""

    keys: Annotated[list[str], Meta(min_length=1, max_length=MAX_TABLES)]
    counts: list[Count]


class RowPush(_OfTables):
    group: Count | None
    ids: Ids
    values: Floats
    is_dense: bool = False  # It has every row of each table, which then steps as a dense one does.


class Push(_Record):
    settings: list[RuleSettings] = []
    dense: list[DensePush] = []
    rows: list[RowPush] = []

    def __bool__(self) -> bool:
        return bool(self.dense or self.rows)


class RowPull(_OfTables):
    ids: Ids
    unknown_as_zeros: bool
    column: Column = 0


class Pull(_Record):
    dense: list[str] = []
    rows: list[RowPull] = []
    # A geo worker gives each table's key with the seq of the last changes that it has installed.
    changes: list[tuple[str, Count]] = []


class Stamp(_Record):
    """Says where a step stands among the other steps of its optimizer."""

    optimizer: str
    weight: GlobalStep  # What it adds to the global step.
    seen: GlobalStep  # The global step at which this shard gave out the weights that it used.
    clock: StepCount  # The worker's own count of its steps.
    needs_floor: int = 0  # Every worker's clock must reach this before the reply is sent.
    lookahead: bool = False
    position: bytes | None = None  # How far the worker has come in its data, with this step.


class Stats(_Record):
    """A worker's means for one step. The names are public, and docs/watching.md explains them."""

    steps: Count
    step_s: float
    messages: float
    sent_bytes: float
    received_bytes: float
    pull_wait_s: float
    push_wait_s: float
    fetched_ahead: float | None


class Progress(_Record):
    global_step: GlobalStep
    floor: StepCount  # Under a staleness bound, every training worker's clock has reached this.


class Counts(_Record):
    """How far a shard's tables have come. A restarted shard compares these with its checkpoint."""

    updates: Count = 0  # Pushes that were applied.
    edits: Count = 0  # Other changes, such as assigned rows.
    loads: Count = 0
    loaded: str = ""  # The id of the checkpoint that was loaded last.


class TableVersion(_Record):
    """A moment in the life of a sparse table on one shard."""

    epoch: bytes  # Steps can be compared only within an epoch. A load or a restart begins one.
    step: StepCount
    edits: Count


class DeltaCursor(_Record):
    """How far an export has read a sparse table on one shard. See `fleetps.storage.deltas`."""

    version: TableVersion
    evicted: Count
    logged: Count | None  # How many ids the table's log has been given, if it has one.


class Verdict(_Record):
    """How one shard ended a wait. The worker shows it to the others, so that they decide alike."""

    workers: Ids  # Those whom the shard answered.
    tags: Ids  # For every worker of the job, its incarnation as a number.
    seqs: Ids  # For every worker of the job, its last request that the shard took into account.


class Mark(_Record):
    """How far a shard has come with one process, while it holds writes back for a checkpoint."""

    process: Process
    written: Count  # The seq of the last request that ran there and was no read.
    reached: Count  # The shard has run all of its requests up to this seq.
    is_running: bool
    parked: Count = 0  # The seq of a push that waits there for its sync round to close.
    skipped: Skipped = {}  # Those of the request `written`, if the shard was told.

    def needed_on(self, shard: int) -> int:
        """Once that shard has reached this seq, it has all of its writes up to `written`."""
        return self.skipped.get(shard, self.written)


class LoadPlan(_Record):
    """Pairs what was saved with what the model has. The last item says to load optimizer state."""

    dense: list[tuple[str, Count, str, Count, bool]] = []  # Each side is a key and a position.
    sparse: list[tuple[str, str, bool]] = []


# Replies.


class Reply(_Message):
    """The reply to a request that has nothing to report."""


class Failure(Reply):
    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, MemoryError):
            advice = "Start the job again with more servers or more memory."
            error = FleetError(f"the server ran out of memory. {advice}")
        elif not isinstance(error, FleetError):
            log.warning("refused a request: %.300r", error)
            error = FleetError(f"the server refused a request: {error!r:.300}.")
        return cls(type(error).__name__, str(error))

    def error(self, server: str) -> FleetError:
        kind = vars(errors).get(self.kind)
        kind = kind if isinstance(kind, type) and issubclass(kind, FleetError) else FleetError
        return kind(f"{self.message} (Reported by {server}.)")


class Welcome(Reply):
    run: str  # Names one launch of the job, through every restart of its workers.
    barriers_passed: Count
    is_blank: bool  # The shard has no table.
    is_filled: bool  # Its tables have been given values.
    restored_from: str  # The checkpoint that the shard came back from, if it is untrained since.
    # If steps may skip shards, this has the global step of each optimizer with a table here.
    global_steps: dict[str, GlobalStep] | None = None


class Declared(Reply):
    term: Count | None  # Given if this worker is to set the initial values. See `Create`.
    has_worker_state: bool = False
    warning: str | None = None
    spans: Spans = {}


class Pulled(Reply):
    dense: dict[str, tuple[bytes, Floats]] = {}  # Flags and values, by key.
    rows: list[Floats] = []
    changes: dict[str, tuple[Ids, Floats]] = {}
    progress: dict[str, Progress] = {}  # By optimizer.
    training: Count | None = None  # The number of workers that share a geo step.
    updates: Count = 0  # How many pushes the shard had applied when it read the values.


class Pushed(Pulled):
    overflows: list[tuple[str, int]] = []  # Each key, with a parameter's position or a row's id.
    full: str | None = None  # Says what found no room.
    staleness: GlobalStep | None = None


class Met(Pulled):
    barriers_passed: Count = 0
    is_late: bool = False  # The others met while this worker was cut off from the shard.
    values: list[tuple[list[Count], Numbers] | None] = []  # A collective's shapes and numbers.


class Values(Reply):
    values: Floats


class Piece(Reply):
    ids: Ids
    rows: Floats
    has_more: bool
    generation: bytes  # It changes whenever the table's rows get other numbers.


class Changed(Reply):
    ids: Ids
    rows: Floats
    next: Count | None  # The row number to go on from, or None at the table's end.
    version: TableVersion


class DeltaPiece(Reply):
    ids: Ids
    rows: Floats
    removed: Ids
    next: Count | None  # The row number to go on from, or None at the end.
    cursor: DeltaCursor
    is_too_old: bool = False  # The shard cannot tell what has changed since the given cursor.


class Flags(Reply):
    flags: bytes


class Number(Reply):
    value: Count


class Description(Reply):
    rows: Count
    steps: list[StepCount]


class Contents(Reply):
    """What a checkpoint holds, for the worker to match with its model."""

    folder: str
    id: str
    declarations: dict[str, list[ParameterSpec]]
    tables: dict[str, TableSpec]
    worker_state: WorkerState
    is_loaded: bool  # The job has loaded it already, so this call must not roll the tables back.
    has_moved_on: bool


class Positions(Reply):
    positions: dict[int, bytes]  # By worker. Each is the last `Stamp.position` that was applied.


class Marks(Reply):
    marks: list[Mark]


class Files(Reply):
    files: WorkerState


class Saved(Reply):
    part: bytes  # The shard's part of the manifest, which the worker hands to the coordinator.


# Requests.


class Effect(enum.Enum):
    READ = enum.auto()  # Changes no value, so it may run twice, and during a save.
    WRITE = enum.auto()  # Changes values. It runs once, and waits while a checkpoint is made.
    CONTROL = enum.auto()  # Changes the job's state. It also runs once, and waits likewise.
    JOIN = enum.auto()  # Admits a process. It runs once, and never waits.


R_co = TypeVar("R_co", bound=Reply, covariant=True)


class Request(_Message, Generic[R_co]):
    """The type argument is the class of the reply."""

    op: ClassVar[str]  # Its name in `fleetps status` and Prometheus.
    effect: ClassVar[Effect]
    # These errors leave the shards in step. After any other, the worker stops using the job.
    refusals: ClassVar[tuple[type[FleetError], ...]] = ()


class Setup(Request[R_co]):
    """A request that a restarted shard must be sent again."""

    key: str


class Exchange(Request[R_co]):
    """A request of the training loop. Its arrays go through shared memory where they can."""

    op = "exchange"
    pull: Pull


class Transfer(Request[R_co]):
    """A stage of a save or a load. `fleetps.server.checkpoints.transfers` gives their order."""

    effect, refusals = Effect.CONTROL, (FleetError,)


class Join(Request[Welcome]):
    op, effect = "join", Effect.JOIN
    placement: Placement
    server: ServerIndex  # The worker takes the receiver for this server.
    worker_num: Annotated[int, Meta(ge=1, le=MAX_WORKERS)]
    attempt: tuple[int, str] | None = None  # torchrun's node, and its name for this start.
    job: str | None = None  # The launcher's name for the job, which is the same in every restart.
    is_restart: bool = False
    restarts_alone: bool = False  # Whether torchrun restarts this node without the others.


class Leave(Request[Reply]):
    op, effect = "leave", Effect.CONTROL
    has_failed: bool


class CountTables(Request[Number]):
    op, effect = "look", Effect.READ


class OpenTable(Setup[Reply]):
    op, effect, refusals = "open", Effect.READ, (FleetError,)
    spec: TableSpec


class TrackChanges(Setup[Reply]):
    """From now on the shard notes which rows of the table this geo worker has not seen."""

    op, effect = "follow", Effect.CONTROL


class Declaration(_Record):
    """The parameters of an optimizer, or of the groups that were added to it later."""

    optimizer: str
    consistency: Consistency
    parameters: list[ParameterSpec]
    dense: dict[str, Column]  # The columns of state that each dense table needs.
    sparse: dict[str, tuple[TableSpec, Count]]  # Each spec, with the floats of state in a row.


class Declare(Request[Declared]):
    """Asks the coordinator who sets the initial values. It waits while another worker does."""

    op, effect, refusals = "declare", Effect.CONTROL, (FleetError,)
    key: str
    declaration: Declaration


class Create(Setup[Pulled]):
    """Makes the tables. Once a shard has seen a `term`, it refuses the writes of earlier ones."""

    op, effect = "create", Effect.CONTROL
    declaration: Declaration
    term: Count | None = None  # None means that the initial values are set already.
    spans: Spans = {}  # As the coordinator has given them.


class Ready(Request[Reply]):
    op, effect, refusals = "ready", Effect.CONTROL, (InitializerReplacedError,)
    key: str


class DropOptimizer(Request[Reply]):
    """Makes way for a fresh optimizer. It counts only until the barrier after `barrier` is over."""

    op, effect = "drop", Effect.WRITE
    optimizer: str
    barrier: Count


class Lookup(Exchange[Pulled]):
    effect = Effect.READ
    may_bypass: bool = False  # Whether it may run before the worker's last push.


class Refresh(Exchange[Pulled]):
    """Pulls an optimizer's weights and progress, without taking a step."""

    effect = Effect.READ
    optimizer: str


class Update(Exchange[Pushed]):
    """Applies the push and then answers the pull, so a worker reads what it has pushed."""

    effect = Effect.WRITE
    push: Push


class Step(Update):
    """An update that counts as a step of its optimizer, and follows that optimizer's mode."""

    stamp: Stamp
    lookups: Count = 0  # How many lookups are likely to follow. See `fleetps.server.bypass`.
    stats: Stats | None = None  # They come about once a second, for `fleetps status`.


class Meet(Request[Met]):
    """A barrier or a collective. Only the coordinator is sent a collective's numbers."""

    op, effect, refusals = "meet", Effect.CONTROL, (FleetError,)
    call: str
    pull: Pull
    combine: Literal["sum", "max", "min", "gather"] | None = None
    value: tuple[list[Count], Numbers] | None = None
    first_barrier: StepCount = 0  # The most barriers that a shard had passed when it joined.


class ReadDense(Request[Values]):
    op, effect = "read_dense", Effect.READ
    key: str
    column: Column


class Scan(Request[Piece]):
    """Reads the rows whose numbers lie from `first` up to `last`."""

    op, effect = "scan", Effect.READ
    key: str
    first: Count
    last: Count


class ReadChanged(Request[Changed]):
    """Reads up to `max_rows` of the rows that have changed `since`, from row number `first` on."""

    op, effect = "read_changed", Effect.READ
    key: str
    since: TableVersion | None
    first: Count
    max_rows: Annotated[int, Meta(ge=1, le=2**32)]


class ReadDelta(Request[DeltaPiece]):
    """As `ReadChanged`, with the ids that have lost their rows. With no cursor it reads all."""

    op, effect = "read_delta", Effect.READ
    key: str
    since: DeltaCursor | None
    first: Count
    max_rows: Annotated[int, Meta(ge=1, le=2**32)]
    keeps_log: bool  # Whether deltas will follow.


class Contains(Request[Flags]):
    op, effect = "contains", Effect.READ
    key: str
    ids: Ids


class Describe(Request[Description]):
    op, effect = "describe", Effect.READ
    key: str


class Edit(Request[Reply]):
    """Sets a part of one table."""

    effect = Effect.WRITE
    refusals: ClassVar[tuple[type[FleetError], ...]] = InitializerReplacedError, TableFullError
    key: str


class WriteDense(Edit):
    """Where a value is not finite, the shard keeps its own."""

    op = "write_dense"
    column: Column
    flags: bytes
    values: Floats
    is_initial: bool = False


class WriteRows(Edit):
    """In sync mode a script's edit `is_deferred` until the round or a barrier ends.

    Otherwise a slower worker would read the edited rows, and make the same edit on top of them.
    """

    op, refusals = "write_rows", (FleetError,)
    column: Column
    ids: Ids
    values: Floats
    is_deferred: bool = False


class RenormRows(Edit):
    """Scales down each of the rows whose norm is over `max_norm`."""

    op = "renorm_rows"
    ids: Ids
    max_norm: float
    norm_type: float


class ResetState(Edit):
    """Has the optimizer of a sparse table start over."""

    op = "reset_state"


class SetSteps(Edit):
    op = "set_steps"
    steps: list[StepCount]


class Shrink(Request[Number]):
    op, effect = "shrink", Effect.WRITE
    keys: list[str]
    part: Count
    max_age: Count
    min_count: Count


class ReadWorkerState(Request[Files]):
    op, effect = "extras", Effect.READ


class ReadPositions(Request[Positions]):
    op, effect = "positions", Effect.READ


class SetPosition(Request[Reply]):
    """Records a `Stamp.position` that no step carries: that of the end of a pass."""

    op, effect = "set_position", Effect.WRITE
    position: bytes


class Folder(_Record):
    path: str
    cwd: str  # The worker's, from which a relative path may start.


class ClaimCut(Transfer[Reply]):
    """Begins a transfer in which the worker only reads, between `Hold` and `Release`."""

    op = "claim"


class ClaimSave(Transfer[Reply]):
    op = "claim"
    folder: Folder
    id: str


class ClaimLoad(Transfer[Contents]):
    op = "claim"
    folder: Folder
    loaded: list[str]  # The ids of the checkpoints that this process has asked for before.
    has_trained: bool


class Check(Transfer[Reply]):
    op = "check"
    folder: Folder
    id: str
    plan: LoadPlan | None  # None takes everything, with the checkpoint's own declarations.


class Hold(Transfer[Marks]):
    """Holds writes back, except those of each process up to its `written` in `cut`."""

    op = "hold"
    is_load: bool
    cut: list[Mark]


class Save(Transfer[Saved]):
    op = "save"
    folder: Folder
    id: str


class Commit(Transfer[Reply]):
    op = "commit"
    parts: list[bytes]
    names: dict[str, str | None]  # Each parameter's name, by its place.
    worker_state: WorkerState


class Load(Transfer[Reply]):
    op = "load"


class Release(Transfer[Reply]):
    op = "release"
    has_loaded: bool = False
    worker_state: WorkerState | None = None


# What travels.


def _family(base: Any) -> Any:
    """The union of the classes from `base` down, leaving out the requests that are only bases."""
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    concrete = [c for c in classes if base is Reply or (hasattr(c, "op") and hasattr(c, "effect"))]
    return functools.reduce(operator.or_, concrete)


if TYPE_CHECKING:
    AnyRequest = Request[Reply]
    AnyReply = Reply
else:
    AnyRequest, AnyReply = _family(Request), _family(Reply)


class FromWorker(_Message):
    worker: int
    incarnation: Annotated[bytes, Meta(min_length=1, max_length=32)]
    shard: Count
    epoch: Count  # That of the fixed placement by which it chose this server, or a cluster's id.

    @property
    def process(self) -> Process:
        return self.worker, self.incarnation


class Envelope(FromWorker):
    """A shard runs a process's requests in the order of `seq`, and drops one that comes early."""

    seq: Count  # It counts all of the process's requests, so a shard that is skipped sees gaps.
    previous: Count  # The seq of the process's last request to this shard.
    acked: Count  # The worker has this shard's replies to all requests up to this seq.
    request: AnyRequest
    is_rounded: bool = False  # Whether its floats, and those of the reply, travel as bfloat16.
    skipped: Skipped = {}  # Only the coordinator is told, and of no read.


class Response(_Message):
    shard: Count
    seq: Count | None  # None means that the server could not take the message at all.
    reply: AnyReply
    counts: Counts | None = None  # A reply to a read has none.
    lost: list[int] = []  # The dead workers that a wait went on without.
    verdict: Verdict | None = None
    is_rounded: bool = False


class Resume(_Record):
    """All that a restarted shard must be told of a worker that goes on."""

    join: Join
    run: str = ""
    barriers_passed: StepCount = 0
    progress: dict[str, Progress] = {}
    counts: Counts | None = None
    setup: list[OpenTable | TrackChanges | Create] = []


class Probe(FromWorker):
    """A worker that waits or is idle asks which of its requests the shard has.

    The report comes after the replies to all earlier requests. So an unanswered request that the
    shard does not hold was lost, or its reply was, and the worker sends it again.
    """

    number: Count
    unanswered: Annotated[list[Count], Meta(max_length=2 * MAX_OPEN_REQUESTS)]
    last: Count  # The process's latest seq, whichever shards it went to.
    # Another shard has ended the wait of this seq: by a verdict, or as late for that barrier.
    ended: tuple[Count, Verdict | int] | None = None
    resume: Resume | None = None


class Restart(_Record):
    """Tells a resumed worker what the shard has lost."""

    number: Count  # That of the probe by which it resumed.
    source: str
    updates: Count
    edits: Count


class Report(_Message):
    shard: Count
    number: Count
    held: list[Count] = []
    waiting: str | None = None  # Why the shard holds them.
    is_unknown: bool = False  # The shard does not know the process, so it has been restarted.
    restart: Restart | None = None
    is_stalled: bool = False  # It holds them for a backup that does not answer.


class Ping(_Message):
    """Only a send shows a server that a connection has closed."""


class AskStatus(_Message):
    """It comes from `fleetps status`, or from a worker that has left the job."""

    finishing: Annotated[int, Meta(ge=0, lt=MAX_WORKERS)] | None = None  # That worker.
    has_ended: bool = False  # Whether its script has.
    drains: bool = False  # `fleetps drain` asks the server to hand its shards on, and to end.


class AskMap(_Message):
    """A server of that cluster answers only if its map is newer."""

    cluster: Count | None  # With None, the asker is no worker yet, and any cluster will do.
    version: Count


class NewMap(_Message):
    map: ClusterMap


class Status(_Message):
    fields: dict[str, Any]  # docs/watching.md lists them.


ToServer = Envelope | Probe | AskStatus | AskMap | NewMap
ToWorker = Response | Report | Ping | Status | NewMap
