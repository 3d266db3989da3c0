"""Every message between two servers of a cluster. docs/how-it-works.md describes the protocol."""

from msgspec import Struct

from fleetps.protocol import messages as m
from fleetps.protocol.placement import Span
from fleetps.protocol.specs import Bytes, Count, Floats, GlobalStep, Ids, StepCount, TableSpec


class _Record(Struct, array_like=True, gc=False):
    pass


class _Tagged(_Record, tag=True):
    pass


# The changes in a log. Most stand for the mutation of `fleetps.storage.mutations` of that name.


class ApplyPush(_Tagged):
    push: m.Push
    positions: list[tuple[int, bytes]]


class AddDense(_Tagged):
    key: str
    sizes: list[Count]
    columns: Count
    span: Span | None = None


class AddSparse(_Tagged):
    key: str
    spec: TableSpec
    state_floats: Count
    span: Span | None = None


class DropTable(_Tagged):
    key: str
    is_named: bool


class SetPosition(_Tagged):
    worker: Count
    position: bytes


class MakeDeferredWrite(_Tagged):
    write: m.WriteRows


class LoadCheckpoint(_Tagged):
    """The backup reads the same files that its primary has read."""

    root: str
    id: str
    plan: m.LoadPlan | None


Edit = m.WriteDense | m.WriteRows | m.RenormRows | m.ResetState | m.SetSteps | m.Shrink
Change = (
    ApplyPush
    | SetPosition
    | AddDense
    | AddSparse
    | DropTable
    | MakeDeferredWrite
    | LoadCheckpoint
    | Edit
)


class KeptResponse(_Record):
    response: m.Response  # It lacks the values that were pulled with it.
    dense: list[str]  # A backup reads these tables at once, since they may move on.


class SessionMarks(_Record):
    """What keeps one process's requests exactly-once on the next primary."""

    process: m.Process
    done: Count  # Every request up to this seq has had its effect.
    acked: Count
    written: Count
    last_change: Count
    in_checkpoint: Count
    clocks: dict[str, StepCount]  # By optimizer, under a staleness bound.
    responses: list[KeptResponse]  # Only those that are new.


class Entry(_Record):
    """All that one request or timer did to a shard. A backup takes it whole."""

    changes: list[Change]
    sessions: list[SessionMarks]
    progress: dict[str, tuple[GlobalStep, StepCount]]  # Each optimizer's global step and floor.
    sections: dict[str, Bytes]  # The changed parts of the job's state, each as msgpack.
    # The primary's counts and its number of rows afterwards. A backup that differs drops out.
    counts: m.Counts
    rows: Count | None


# The pieces of a first copy.


class Records(_Record):
    """Some ids of a sparse table, exactly as they are on the primary."""

    table: AddSparse
    step: StepCount
    ids: Ids
    records: Bytes
    rows: Floats


class DenseCopy(_Record):
    table: AddDense
    steps: Ids
    moved: bytes
    values: Floats


class LastPiece(_Record):
    """With this, the copy is that of the primary after the log's entry `index`."""

    index: Count
    entry: Entry
    dense: list[DenseCopy]
    deferred: list[m.WriteRows]
    positions: dict[int, bytes]
    source: str
    has_lost_tables: bool


# What travels.


class FromServer(_Tagged):
    cluster: Count
    sender: str


class Heartbeat(FromServer):
    version: Count  # That of the sender's map.
    free_bytes: int
    hears_you: bool


class AboutShard(FromServer):
    """It counts only in the epoch, and for the copy, that the receiver's map has."""

    shard: Count
    epoch: Count
    since: Count  # That of the follower's copy.


class Append(AboutShard):
    """Without an entry, it only asks for an `Ack`."""

    index: Count
    entry: Entry | None
    committed: Count  # Every copy has the entries up to here, so none need keep them.
    sent_at: float


class Piece(AboutShard, tag="CopyPiece"):
    index: Count
    records: list[Records] | None  # None only asks for an `Ack`.
    last: LastPiece | None


class Ack(AboutShard):
    is_of_log: bool  # Otherwise it counts the pieces of a first copy.
    received: Count
    applied: Count
    has_gap: bool  # Something came early, so all after `received` must be sent again.
    sent_at: float  # That of the latest `Append`, by the primary's clock.


class AskTail(AboutShard):
    """Before it serves, a new primary asks each backup for the entries after `index`."""

    index: Count


class Tail(AboutShard):
    first: Count
    entries: list[Entry]


ToPeer = Heartbeat | Append | Piece | Ack | AskTail | Tail | m.NewMap
AnyToServer = m.ToServer | ToPeer
