"""The native module. Every kernel releases the GIL; `csrc/` holds the contracts."""

from typing import ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_DIM: int
MAX_SLOTS: int

def cpu_path() -> Literal["avx2", "scalar"]: ...
def set_cpu_path(path: Literal["avx2", "scalar"], /) -> None: ...

class Rule:
    __members__: ClassVar[dict[str, Rule]]
    add: ClassVar[Rule]
    sgd: ClassVar[Rule]
    adagrad: ClassVar[Rule]
    rmsprop: ClassVar[Rule]
    adam: ClassVar[Rule]

class Settings:
    def __init__(
        self,
        rule: Rule,
        *,
        lr: float = 0,
        weight_decay: float = 0,
        eps: float = 0,
        momentum: float = 0,
        dampening: float = 0,
        alpha: float = 0,
        beta1: float = 0,
        beta2: float = 0,
        lr_decay: float = 0,
        initial_accumulator_value: float = 0,
        maximize: bool = False,
        nesterov: bool = False,
        centered: bool = False,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None: ...
    @property
    def slots(self) -> int: ...

class SparseTable:
    step: int
    def __init__(self, dim: int, normal: bool = False, scale: float = 0, seed: int = 0) -> None: ...
    def __len__(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def end(self) -> int: ...
    def reserve(self, slots: int, /) -> None: ...
    def read(
        self, ids: NDArray[np.int64], column: int, unknown_as_zeros: bool, /
    ) -> NDArray[np.float32]: ...
    def write(
        self, ids: NDArray[np.int64], column: int, values: NDArray[np.float32], /
    ) -> None: ...
    def push(
        self, settings: Settings, ids: NDArray[np.int64], gradients: NDArray[np.float32], /
    ) -> int | None: ...
    def erase(self, ids: NDArray[np.int64], /) -> int: ...
    def scan(self, first: int, last: int, /) -> NDArray[np.int64]: ...

def push_dense(
    settings: Settings,
    columns: NDArray[np.float32],
    bounds: NDArray[np.int64],
    steps: NDArray[np.int64],
    active: NDArray[np.bool_],
    gradients: NDArray[np.float32],
    ahead: NDArray[np.float32] | None = None,
    lookahead: float = 0,
) -> list[int]: ...
def sum_rows(
    ids: NDArray[np.int64], rows: NDArray[np.float32], dim: int, /
) -> tuple[NDArray[np.int64], NDArray[np.float32]]: ...

# The kernels below take addresses and trust them. Call them through `fleetps.ops`.

def unique(
    ids: int, n: int, shards: int, slots: int, capacity: int, distinct_ids: int, positions: int,
    counts: int, /,
) -> int: ...  # fmt: skip
def locate(
    slots: int, capacity: int, distinct_ids: int, distinct: int, ids: int, n: int, positions: int, /
) -> None: ...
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
