"""The changes that `Shard.apply` takes. Some are a worker's requests, exactly as they arrive."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fleetps import _native
from fleetps.protocol.messages import (
    Counts,
    LoadPlan,
    Push,
    RenormRows,
    ResetState,
    SetSteps,
    Shrink,
    WriteDense,
    WriteRows,
)
from fleetps.protocol.placement import Span
from fleetps.protocol.specs import Floats, TableSpec
from fleetps.storage.dense import DenseTable


class ApplyPush(NamedTuple):
    """The dense tables in `pulls` are read in the same pass, `lookahead` updates further on.

    Deferred writes are made first, even if the push is empty.
    """

    push: Push
    pulls: Collection[str] = ()
    lookahead: float = 0
    positions: Sequence[tuple[int, bytes]] = ()  # Each worker, with its `Stamp.position`.


class SetPosition(NamedTuple):
    """Unlike an empty push, it leaves the deferred writes until the round ends."""

    worker: int
    position: bytes


class MakeDeferredWrite(NamedTuple):
    """Makes the oldest deferred write, which is this one."""

    write: WriteRows


class AddDense(NamedTuple):
    """A table that exists already keeps its values and its span."""

    key: str
    sizes: list[int]
    columns: int
    span: Span | None = None  # None stands for all shards.
    made: DenseTable | None = None  # A load has taken this table's GPU memory in advance.


class AddSparse(NamedTuple):
    """A table that exists already keeps its values and its span, and gains room for that state."""

    key: str
    spec: TableSpec
    state_floats: int = 0
    span: Span | None = None


class DropTable(NamedTuple):
    """A named table loses only its optimizer's rule and state. Any other goes with its values."""

    key: str
    is_named: bool


class ReplaceSparse(NamedTuple):
    """A load first puts None here to free the old rows, and later the table that it has filled."""

    key: str
    spec: TableSpec
    table: _native.SparseTable | None
    span: Span | None = None


class LoadDense(NamedTuple):
    key: str
    start: int
    columns: Floats


class FinishLoad(NamedTuple):
    steps: list[tuple[str, int, int]]  # A dense table's key, a parameter's position, and its steps.
    counts: Counts
    positions: dict[int, bytes]
    root: str  # With the plan and `counts.loaded`, this lets a backup make the same load.
    plan: LoadPlan | None


Mutation = (
    ApplyPush
    | SetPosition
    | MakeDeferredWrite
    | WriteDense
    | WriteRows
    | RenormRows
    | ResetState
    | SetSteps
    | Shrink
    | AddDense
    | AddSparse
    | DropTable
    | ReplaceSparse
    | LoadDense
    | FinishLoad
)
