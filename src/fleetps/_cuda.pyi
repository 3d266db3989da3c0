"""The CUDA module. `csrc/cuda/` holds the contracts."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fleetps import _native
from fleetps._native import Budget, Draws, Settings

RUNTIME_VERSION: int
GROUP_SIZE: int

def count_devices() -> int: ...
def describe_device(index: int, /) -> str: ...
def rows_bytes(rows: int, width: int, /) -> int:
    """The least that a table takes of a GPU for that many rows of that many floats."""

def in_whole_pages(nbytes: int, /) -> int: ...

class Device:
    def __init__(self, index: int, /) -> None: ...
    def free_bytes(self) -> int: ...

# It has the same members, though it is no subclass.
class SparseTable(_native.SparseTable):
    def __init__(
        self,
        device: Device,
        dim: int,
        normal: bool = False,
        scale: float = 0,
        seed: int = 0,
        *,
        pushes: int = 0,
        probability: float = 1,
        max_rows: int | None = None,
        budget: Budget | None = None,
        row_dtype: Literal["float32"] = "float32",
    ) -> None: ...

def held_bytes(table: SparseTable, /) -> int: ...
def reserve_rows(tables: list[tuple[SparseTable, int]], replaced: list[SparseTable], /) -> None:
    """Gives each empty table memory for that many rows, sharing that of `replaced` first."""

class Columns:
    def __init__(self, device: Device, size: int, /) -> None: ...
    def reserve(self, count: int, /) -> None: ...
    def read(self, column: int, start: int, out: NDArray[np.float32]) -> None: ...
    def write(self, column: int, start: int, values: NDArray[np.float32], /) -> None: ...
    def push(
        self,
        settings: Settings,
        bounds: NDArray[np.int64],
        steps: NDArray[np.int64],
        active: NDArray[np.bool_],
        gradients: NDArray[np.float32],
        ahead: NDArray[np.float32] | None,
        lookahead: float,
    ) -> list[int]: ...

# The kernels below take device addresses and trust them. Call them through `fleetps.ops`.

def load_sampler_kernels() -> None: ...
def scratch_bytes(draws: Draws, racing: bool, /) -> int: ...
def multinomial(
    draws: Draws, seed: int, scratch: int, failure: int, keeps_earlier: bool, out: int, stream: int,
    /,
) -> None: ...  # fmt: skip
def count_groups(draws: Draws, /) -> int: ...
def key_groups(draws: Draws, seed: int, keys: int, stream: int, /) -> None: ...
def key_members(draws: Draws, seed: int, chosen: int, keys: int, stream: int, /) -> None: ...
def finish_race(
    draws: Draws, best: int, chosen: int, scratch: int, failure: int, keeps_earlier: bool, out: int,
    stream: int, /,
) -> None: ...  # fmt: skip
def load_row_kernels() -> None: ...
def sum_scratch_bytes(n: int, bags: int, dim: int, /) -> int: ...
def gather(
    rows: int, count: int, dim: int, positions: int, n: int, out: int, stream: int, /
) -> None: ...
def pool(
    rows: int, count: int, dim: int, positions: int, n: int, offsets: int, bags: int, weights: int,
    mean: bool, scratch: int, out: int, stream: int, /,
) -> None: ...  # fmt: skip
def add_gathered(
    sums: int, count: int, dim: int, sorted: int, order: int, gradients: int, outer: int,
    inner: int, outer_stride: int, inner_stride: int, scratch: int, stream: int, /,
) -> None: ...  # fmt: skip
def add_pooled(
    sums: int, count: int, dim: int, positions: int, n: int, offsets: int, bags: int, weights: int,
    mean: bool, sorted: int, order: int, gradients: int, stride: int, scratch: int, stream: int, /,
) -> None: ...  # fmt: skip

_Spans: TypeAlias = list[tuple[int, int, int]]  # Each tensor's address, size and dtype.

def flatten(tensors: _Spans, flat: int, flags: int, stream: int, /) -> None: ...
def unflatten(tensors: _Spans, flat: int, stream: int, /) -> None: ...
def find_edits(tensors: _Spans, flat: int, flags: int, stream: int, /) -> None: ...
def update_rows(
    settings: Settings, step: int, rows: int, n: int, dim: int, is_first: int, gradients: int,
    overflowed: int, stream: int, /,
) -> None:  # fmt: skip
    """A `SparseTable`'s update kernel by itself, for the benchmark."""
