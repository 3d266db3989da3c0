"""Where a server keeps its tables."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fleetps import _native
from fleetps.errors import ConfigurationError
from fleetps.protocol.placement import ShardId
from fleetps.storage.dense import DenseTable, HostColumns
from fleetps.util import cuda_module

_SETTING = "--device (FLEETPS_DEVICE)"


class GpuMemory(NamedTuple):
    """Other processes and a worker's model share it, so what is free is asked each time."""

    free_bytes: Callable[[], int]
    rows_bytes: Callable[[int, int], int]  # Of that many rows of that width, in whole chunks.
    in_whole_pages: Callable[[int], int]
    held_bytes: Callable[[_native.SparseTable], int]
    # Gives each empty table the memory for that many rows, or raises MemoryError. It shares out
    # that of the tables in the second list first, so those must be out of use before a row comes.
    reserve_rows: Callable[[list[tuple[_native.SparseTable, int]], list[_native.SparseTable]], None]


class Device(NamedTuple):
    sparse_table: Callable[..., _native.SparseTable]
    dense_table: Callable[[Sequence[int], ShardId], DenseTable]
    threads: _native.Threads
    gpu: GpuMemory | None = None


def open_device(name: str, thread_count: int = 1) -> Device:
    """A GPU's tables use one thread, whatever `thread_count` is."""
    if name == "cpu":
        threads = _start_threads(thread_count)
        columns = functools.partial(HostColumns, threads=threads)
        dense_table = functools.partial(DenseTable, make_columns=columns)
        return Device(_native.SparseTable, dense_table, threads)
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ConfigurationError(f"{_SETTING} is {name!r}. Use cpu, cuda, or such as cuda:1.")
    module, index = cuda_module.load(f"{_SETTING} is {name}"), int(match[1] or 0)
    try:
        if index >= (count := module.count_devices()):
            raise RuntimeError(f"the last GPU that it sees is cuda:{count - 1}")
        gpu = module.Device(index)
    except (RuntimeError, MemoryError) as error:
        cause = "it has no memory free" if isinstance(error, MemoryError) else error
        raise ConfigurationError(
            f"{_SETTING} is {name}, which this server cannot use: {cause}. Check "
            "CUDA_VISIBLE_DEVICES, run `fleetps doctor`, or use cpu."
        ) from None
    return Device(
        functools.partial(module.SparseTable, gpu),
        functools.partial(DenseTable, make_columns=functools.partial(module.Columns, gpu)),
        _native.Threads(1),
        GpuMemory(
            gpu.free_bytes,
            module.rows_bytes,
            module.in_whole_pages,
            module.held_bytes,
            module.reserve_rows,
        ),
    )


def _start_threads(count: int) -> _native.Threads:
    try:
        return _native.Threads(count)
    except RuntimeError as error:
        raise ConfigurationError(
            f"--threads (FLEETPS_THREADS) is {count}, but the system refused a thread: {error}. "
            "Use fewer, or raise the limit of processes."
        ) from None
