"""The native module. Every kernel releases the GIL; `csrc/` holds the contracts."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_DIM: int
MAX_SLOTS: int
MAX_ADMISSION_COUNT: int
TABLE_PARTS: int
DISK_ENTRY_BYTES: int  # The RAM that a row on disk takes, at most.
BYTES_SAVED_ON_DISK: int  # A row takes so much less of the disk than its `row_bytes`.

def cpu_path() -> Literal["avx2", "scalar"]: ...
def set_cpu_path(path: Literal["avx2", "scalar"], /) -> None: ...

class Rule:
    __members__: ClassVar[dict[str, Rule]]
    add: ClassVar[Rule]

def settings_of_every_kernel() -> list[Settings]: ...

class Settings:
    def __init__(self, rule: Rule, **hyper_parameters: float) -> None:
        """`csrc/rules.h` lists their names. One that is left out is 0."""
    @property
    def rule(self) -> Rule: ...
    @property
    def slots(self) -> int: ...

class Budget:
    limit: int
    @property
    def used(self) -> int: ...

class Threads:
    def __init__(self, count: int, /) -> None: ...

_Ids: TypeAlias = NDArray[np.int64]
_Floats: TypeAlias = NDArray[np.float32]
_Usage: TypeAlias = NDArray[np.uint32]  # For each id, its last step and its count of pushes.

class SparseTable:
    """A call that may create rows returns how many ids found no room."""

    step: int
    keeps_journal: bool
    def __init__(
        self,
        dim: int,
        normal: bool = False,
        scale: float = 0,
        seed: int = 0,
        *,
        pushes: int = 0,
        probability: float = 1,
        max_rows: int | None = None,
        budget: Budget | None = None,
        row_dtype: str = "float32",
    ) -> None: ...
    def __len__(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def end(self) -> int:
        """Where a scan ends. Ask again after each piece: rows may move to later positions."""
    @property
    def nbytes(self) -> int:
        """What it would take with all of its rows in RAM."""
    @property
    def row_bytes(self) -> int: ...
    @property
    def ram_bytes(self) -> int: ...
    @property
    def disk_bytes(self) -> int: ...
    @property
    def disk_rows(self) -> int:
        """The rows that are on disk alone."""
    @property
    def evicted(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    def bytes_for(self, rows: float, waiting: float, /) -> float: ...
    def can_hold(self, rows: _Floats, /) -> bool:
        """Whether the weights stay finite in its row dtype. A matrix may have state after them."""
    def reserve(self, state_floats: int, /) -> None: ...
    # These three take distinct tables. `ids` has `counts[0]` ids of the first, and so on.
    @staticmethod
    def count_floats(tables: list[SparseTable], counts: list[int], ids: _Ids, /) -> int: ...
    @staticmethod
    def read_each(
        tables: list[SparseTable], counts: list[int], ids: _Ids, column: int,
        unknown_as_zeros: bool, allocate: Callable[[int], _Floats], threads: Threads, /,
    ) -> _Floats: ...  # fmt: skip
    @staticmethod
    def push_each(
        tables: list[SparseTable], counts: list[int], ids: _Ids, settings: Settings,
        values: _Floats, threads: Threads, /,
    ) -> list[tuple[int, int | None, int]]:  # fmt: skip
        """Gives a table's position and what `push` would, for each that has something to report.

        In place of the ids that found no room, -1 says that the optimizer state found none.
        """
    def read(self, ids: _Ids, column: int, unknown_as_zeros: bool) -> _Floats: ...
    def write(self, ids: _Ids, column: int, values: _Floats, /) -> int: ...
    def push(self, settings: Settings, ids: _Ids, values: _Floats, /) -> tuple[int | None, int]:
        """First, an id whose update would have overflowed."""
    def erase(self, ids: _Ids, /) -> int: ...
    def shrink(self, part: int, max_age: int, min_count: int, /) -> int: ...
    def trim(self) -> None: ...
    def reset_state(self) -> None: ...
    def scan(self, first: int, last: int, within_steps: int | None = None) -> _Ids: ...
    def dump(self, first: int, last: int, /) -> tuple[_Ids, _Usage, _Floats]: ...
    def load(self, ids: _Ids, usage: _Usage, rows: _Floats, index: int, servers: int, /) -> int: ...
    def take_journal(self) -> tuple[_Ids, _Ids]:
        """The ids that were dropped since the last call, and those that found no room."""
    def read_records(self, ids: _Ids, /) -> tuple[_Usage, _Floats]:
        """Three numbers for each id, which say all about it, and the whole rows that exist."""
    def write_records(self, ids: _Ids, records: _Usage, rows: _Floats, /) -> int: ...
    def dump_waiting(self, part: int, /) -> tuple[_Ids, _Usage]: ...
    def load_waiting(self, ids: _Ids, usage: _Usage, index: int, servers: int, /) -> int: ...
    # Between these two, `take_rows` and `take_waiting` hand out the table as it was at the first.
    def begin_snapshot(self) -> None: ...
    def end_snapshot(self) -> None: ...
    def take_rows(self, most: int, /) -> tuple[_Ids, _Usage, _Floats]:
        """The next rows, as `dump` gives them. They are fewer than `most` only at the end."""
    def take_waiting(self, part: int, /) -> tuple[_Ids, _Usage]:
        """Ask for each part once, in order."""
    # The memory of the copies that it has made because rows, or waiting ids, changed meanwhile.
    @property
    def snapshot_row_bytes(self) -> int: ...
    @property
    def snapshot_waiting_bytes(self) -> int: ...

def raise_disk_errors_as(kind: type[Exception], /) -> None: ...

class DiskTier:
    """`csrc/disk/disk_tier.h` has its contracts."""

    is_lenient: bool
    def __init__(
        self, budget: Budget, descriptor: int, name: str, max_bytes: int, *,
        tries_direct: bool = True, tries_aio: bool = True,
    ) -> None: ...  # fmt: skip
    @property
    def hits(self) -> int: ...
    @property
    def misses(self) -> int: ...
    @property
    def ram_bytes(self) -> int: ...
    @property
    def file_bytes(self) -> int: ...
    @property
    def write_error(self) -> int:
        """The errno of the last write, or 0. At `max_bytes` it is EFBIG."""
    @property
    def is_direct(self) -> bool: ...
    @property
    def uses_aio(self) -> bool: ...
    def room(self) -> tuple[int, int, int]:
        """The bytes left for rows in RAM, for rows on disk, and in RAM for their index."""
    def settle(self) -> None: ...

# It has the same members, though it is no subclass. The tier's budget replaces its own.
class TieredTable(SparseTable):
    def __init__(self, tier: DiskTier, dim: int, *arguments: Any, **options: Any) -> None: ...
    def set_name(self, name: str, /) -> None:
        """Errors of the disk begin with it."""
    @staticmethod
    def read_ahead(tables: list[SparseTable], counts: list[int], ids: _Ids, /) -> None: ...

def map_shared(fd: int, nbytes: int, /) -> NDArray[np.uint8]: ...

class Arena:
    """What is left of a block, from `used` on."""

    def __init__(self, block: NDArray[np.uint8], used: int) -> None: ...
    @property
    def used(self) -> int: ...
    def take(self, floats: int, /) -> _Floats:
        """An array in the block, or elsewhere if it does not fit."""
    def put(self, values: NDArray[np.generic] | list[_Floats], /) -> bytes | None:
        """Where they lie, once copied in end to end if need be. None if they do not fit."""

def transpose_stretches(
    values: NDArray[Any] | list[NDArray[Any]], counts: _Ids, row_bytes: int, out: NDArray[Any], /
) -> None: ...
def all_finite(values: _Floats | list[_Floats], /) -> bool: ...
def narrow(values: _Floats | list[_Floats], /) -> NDArray[np.uint16]: ...
def widen(halves: NDArray[np.uint16], /) -> _Floats: ...
def push_dense(
    settings: Settings,
    columns: NDArray[np.float32],
    bounds: NDArray[np.int64],
    steps: NDArray[np.int64],
    active: NDArray[np.bool_],
    gradients: NDArray[np.float32],
    ahead: NDArray[np.float32] | None = None,
    lookahead: float = 0,
    threads: Threads | None = None,
) -> list[int]: ...
def sum_rows(
    ids: NDArray[np.int64], rows: NDArray[np.float32], dim: int, /
) -> tuple[NDArray[np.int64], NDArray[np.float32]]: ...
def hash_rows(rows: NDArray[np.uint8], /) -> _Ids: ...

# The kernels below take addresses and trust them. Call them through `fleetps.ops`.

# The address, rows, columns, row stride and column stride.
IdMatrix: TypeAlias = tuple[int, int, int, int, int]

class BatchIds:
    def __init__(
        self, lookups: list[IdMatrix], each: list[int], spans: Sequence[tuple[int, int, int]], /
    ) -> None: ...
    def arrays(self) -> tuple[_Ids, NDArray[np.int32], _Ids]: ...
    def match(self, table: int, ids: IdMatrix, /) -> int: ...
    def locate(self, table: int, ids: IdMatrix, positions: int, /) -> bool: ...

def are_below(ids: IdMatrix, size: int, /) -> bool: ...
def gather(rows: int, count: int, dim: int, positions: int, n: int, out: int, /) -> None: ...
def pool(
    rows: int, count: int, dim: int, positions: int, n: int, offsets: int, bags: int, weights: int,
    mean: bool, out: int, /,
) -> None: ...  # fmt: skip
def add_gathered(
    sums: int, count: int, dim: int, positions: int, gradients: int, outer: int, inner: int,
    outer_stride: int, inner_stride: int, /,
) -> None: ...  # fmt: skip
def add_pooled(
    sums: int, count: int, dim: int, positions: int, n: int, offsets: int, bags: int, weights: int,
    mean: bool, gradients: int, stride: int, /,
) -> None: ...  # fmt: skip

# The address, dtype, whether they are logits, rows, columns, row stride and samples.
Draws: TypeAlias = tuple[int, int, bool, int, int, int, int]

def multinomial(
    draws: Draws, replacement: bool, seed: int, threads: int, out: int, /
) -> list[int] | None: ...
def finite_prefix(values: int, n: int, /) -> int: ...
def replace(to: int, source: int, nbytes: int, /) -> bool: ...
def differ(a: int, b: int, nbytes: int, /) -> bool: ...

MAX_LINE_BYTES: int
LINE_TICKETS: int

# The reason, the slot's index or -1, the token, a count of values, the line's number and its text.
LineFault: TypeAlias = tuple[str, int, bytes, int, int, bytes]

# The name, a dense slot's width and default, and the index of the slot for its weights or -1.
SlotSpec: TypeAlias = tuple[str, int, float | None, int]

class SlotBatcher:
    def __init__(
        self, format: int, slots: list[SlotSpec], batch_size: int, shuffle_buffer: int, seed: int, /
    ) -> None: ...  # fmt: skip
    def start(self, low: int, high: int, /) -> None: ...
    def load(self, text: bytes, /) -> None: ...
    def load_columns(
        self, ids: NDArray[np.int64], counts: NDArray[np.int64], dense: NDArray[np.float32], /
    ) -> None: ...
    def fill(self) -> bool | LineFault: ...
    def drain(self) -> bool: ...
    # The rows; all offsets and then all ids; each sparse slot's number of ids; the dense values.
    def take(self) -> tuple[int, NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]: ...

# If this process exits with status 0, it first waits for that child. Otherwise it kills the child.
def wait_at_exit(pid: int, /) -> None: ...

# Returns how many values came before the first that it cannot hash. Objects keep the GIL.
def hash_values(values: NDArray[np.generic], seed: int, ids: NDArray[np.int64], /) -> int: ...
def same_bytes(one: _Frame, other: _Frame, /) -> bool: ...

# The data plane. csrc/dataplane/state.h describes what it is lent.

_Frame: TypeAlias = bytes | memoryview
_Message: TypeAlias = tuple[bytes, list[_Frame]]  # The peer, and the frames.
_Send: TypeAlias = Callable[[bytes, list[_Frame]], bool]
_BypassRequest: TypeAlias = tuple[int, bool, str]
_Problem: TypeAlias = tuple[str, int | None, int]
# The last item raises the error that ended the step, if one did.
AppliedStep: TypeAlias = tuple[
    int, int, str, float, float, bool, list[_Problem], Callable[[], None] | None
]

class ReadBypass:
    due_at: float | None
    def __init__(self, is_on: bool, patience_s: float, /) -> None: ...
    def take_due(self, now: float, /) -> int | None: ...
    def is_delaying(self, worker: int, /) -> bool: ...
    def delays(
        self, worker: int, queued: int, first: _BypassRequest, last: _BypassRequest, now: float, /
    ) -> bool: ...

class LentSession:
    received: int
    acked: int
    written: int
    last_change: int
    requested_at: float | None
    clock: int | None
    staleness: float
    is_unreachable: bool
    stats: bytes
    skipped: bytes
    position: bytes | None
    def unacknowledged(self) -> list[AppliedStep]: ...
    def queue(self) -> list[_Message]: ...

class LentShard:
    updates: int
    def add_sparse(self, tables: dict[str, SparseTable], /) -> None: ...
    def add_dense(
        self, key: str, columns: _Floats, bounds: _Ids, steps: _Ids, moved: bytes, in_use: int
    ) -> None: ...
    def add_policy(
        self, key: str, global_step: float, floor: int, expected: dict[int, float], /
    ) -> None: ...
    def add_session(
        self,
        worker: int,
        incarnation: bytes,
        peer: bytes,
        received: int,
        acked: int,
        written: int,
        last_change: int,
        /,
    ) -> None: ...
    def dense(self, key: str, /) -> tuple[bytes, int]: ...
    def policy(self, key: str, /) -> tuple[float, dict[int, float]]: ...
    def used_sessions(self) -> dict[int, LentSession]: ...

class DataPlane:
    admitted: int
    has_stopped: bool
    unanswered: _Message | None
    def __init__(self, epoch: int, threads: Threads, /) -> None: ...
    def add_shard(
        self, number: int, bypass: ReadBypass, updates: int, edits: int, loads: int, loaded: str, /
    ) -> LentShard: ...
    def add_block(self, address: bytes, block: NDArray[np.uint8]) -> None: ...
    def adopt(self, peer: bytes, frames: list[_Frame], /) -> bool: ...
    def serve(self, peer: bytes, frames: list[_Frame], now: float, send: _Send, /) -> None: ...
    def run_due(self, now: float, send: _Send, /) -> None: ...

class ZmqSocket:
    def __init__(self, library: str, router: int, /) -> None: ...
    def run(
        self, plane: DataPlane, until: float, bounds_s: list[float], /
    ) -> tuple[list[int], float]: ...
