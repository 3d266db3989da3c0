"""One shard's part of a parameter group's dense weights, with their optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fleetps import _native
from fleetps.protocol.placement import DenseLayout, ShardId
from fleetps.protocol.specs import Floats
from fleetps.util import buffers

Allocate = Callable[[int], Floats]


def fresh_floats(count: int) -> Floats:
    return buffers.empty(count, np.float32)


class Columns(Protocol):
    """Holds a table's floats: column 0 is the weights, and the others are optimizer state.

    All start as zeros. A call that raises `MemoryError` has changed nothing.
    """

    def reserve(self, count: int, /) -> None:
        """Takes the memory of that many columns now, where a later call might find none."""

    def read(self, column: int, start: int, out: Floats) -> None: ...

    def write(self, column: int, start: int, values: Floats, /) -> None:
        """Where a value is not finite, the old one stays."""

    def push(
        self,
        settings: _native.Settings,
        bounds: NDArray[np.int64],
        steps: NDArray[np.int64],
        active: NDArray[np.bool_],
        gradients: Floats,
        ahead: Floats | None,
        lookahead: float,
    ) -> list[int]:
        """Advances and updates the active parameters. Returns those that overflowed."""


class HostColumns:
    def __init__(self, size: int, threads: _native.Threads | None = None) -> None:
        self._threads = threads
        # State that the rule does not use is never touched, so it takes no memory.
        self.values = np.zeros((1 + _native.MAX_SLOTS, size), np.float32)

    def reserve(self, count: int) -> None:
        pass

    def read(self, column: int, start: int, out: Floats) -> None:
        out[:] = self.values[column, start : start + len(out)]

    def write(self, column: int, start: int, values: Floats) -> None:
        target = self.values[column, start : start + len(values)]
        np.copyto(target, values, where=np.isfinite(values))

    def push(
        self,
        settings: _native.Settings,
        bounds: NDArray[np.int64],
        steps: NDArray[np.int64],
        active: NDArray[np.bool_],
        gradients: Floats,
        ahead: Floats | None,
        lookahead: float,
    ) -> list[int]:
        return _native.push_dense(
            settings,
            self.values,
            bounds,
            steps,
            active,
            gradients,
            ahead,
            lookahead,
            self._threads,
        )


def dense_bytes(weights: int, columns: int) -> int:
    return weights * columns * np.dtype(np.float32).itemsize


class DenseTable:
    def __init__(
        self,
        sizes: Sequence[int],
        shard: ShardId,
        make_columns: Callable[[int], Columns] = HostColumns,
    ) -> None:
        self.sizes, self.columns = list(sizes), 1  # The weights' column, and those of state in use.
        self.layout = layout = DenseLayout(sizes, shard)
        self.size = layout.stop - layout.start
        self.storage = make_columns(self.size)
        self.moved = bytes(len(sizes))  # Flags the parameters that have left their initial values.
        self.steps = np.zeros(len(sizes), np.int64)

    @property
    def nbytes(self) -> int:
        return dense_bytes(self.size, self.columns)

    def push(
        self,
        settings: _native.Settings,
        flags: bytes,
        gradients: Floats,
        lookahead: float = 0,
        pull: Allocate | None = None,
    ) -> tuple[list[int], tuple[bytes, Floats] | None]:
        """Updates the flagged parameters, and returns those in which a weight overflowed.

        Given `pull`, it may also return what `self.pull` would, which spares a pass over the
        weights. With a `lookahead` it always does, and extrapolates them by that many updates.
        """
        is_whole = 0 not in flags or 0 not in self.moved
        ahead = None
        if pull and (is_whole or lookahead):
            ahead = (pull if is_whole else fresh_floats)(self.size)
        active = np.frombuffer(flags, np.bool_)
        overflowed = self.storage.push(
            settings, self.layout.bounds, self.steps, active, gradients, ahead, lookahead
        )
        self._mark_moved(flags)
        self.columns = max(self.columns, 1 + settings.slots)
        if ahead is None:
            return overflowed, None
        return overflowed, (self.moved, ahead if is_whole else self._pick(self.moved, ahead))

    def pull(self, allocate: Allocate = fresh_floats) -> tuple[bytes, Floats]:
        """Reads the parameters that have left their initial values, so frozen ones cost nothing."""
        flags = self.moved
        values, start = allocate(self.layout.size(flags)), 0
        for run in self.layout.runs(flags):
            stop = start + run.stop - run.start
            self.storage.read(0, run.start, values[start:stop])
            start = stop
        return flags, values

    def scaled_sum(self, pushes: list[tuple[bytes, Floats]], scale: float) -> tuple[bytes, Floats]:
        """Combines the flags and gradients of several pushes into one."""
        (flags, first), *others = pushes
        with np.errstate(over="ignore", invalid="ignore"):  # The update then reports it.
            if all(theirs == flags and part.shape == first.shape for theirs, part in others):
                total = first + others[0][1] if others else first.copy()
                for _, part in others[1:]:
                    total += part
            else:
                whole = np.zeros(self.size, np.float32)
                for theirs, part in pushes:
                    for run, piece in self._pieces(theirs, part):
                        whole[run] += piece
                flags = bytes(map(max, *(theirs for theirs, _ in pushes)))
                total = self._pick(flags, whole)
            total *= scale
        return flags, total

    def read(self, column: int) -> Floats:
        values = np.empty(self.size, np.float32)
        self.storage.read(column, 0, values)
        return values

    def write(self, column: int, flags: bytes, values: Floats, *, initial: bool) -> None:
        """Sets the flagged parameters. Where `values` is not finite, the old value stays."""
        for run, piece in self._pieces(flags, values):
            self.storage.write(column, run.start, piece)
        self.columns = max(self.columns, 1 + column)
        if column == 0 and not initial:
            self._mark_moved(flags)

    def dump(self, start: int, stop: int) -> Floats:
        """A copy of a stretch of every column in use."""
        values = np.empty((self.columns, min(stop, self.size) - start), np.float32)
        for column, out in enumerate(values):
            self.storage.read(column, start, out)
        return values

    def load(self, start: int, values: Floats) -> None:
        """Sets a stretch to what `dump` gave. State that `values` lacks becomes zeros."""
        self.reserve(len(values))
        self.columns, zeros = max(self.columns, len(values)), np.zeros(values.shape[1], np.float32)
        for column in range(self.columns):
            self.storage.write(column, start, values[column] if column < len(values) else zeros)

    def reserve(self, columns: int) -> None:
        self.storage.reserve(columns)

    def mark_loaded(self, parameter: int, steps: int) -> None:
        self.steps[parameter] = steps
        self.moved = self.moved[:parameter] + b"\1" + self.moved[parameter + 1 :]

    def check(self, flags: bytes, values: Floats) -> None:
        are_flags = len(flags) == len(self.steps) and not flags.strip(b"\0\1")
        if not (are_flags and len(values) == self.layout.size(flags)):
            raise ValueError("the values do not match the flagged parameters")

    def _mark_moved(self, flags: bytes) -> None:
        if flags != self.moved:
            self.moved = (np.frombuffer(flags, "u1") | np.frombuffer(self.moved, "u1")).tobytes()

    def _pick(self, flags: bytes, whole: Floats) -> Floats:
        return np.concatenate([whole[:0], *(whole[run] for run in self.layout.runs(flags))])

    def _pieces(self, flags: bytes, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """Each stretch that the flagged parameters cover, with its part of `values`."""
        self.check(flags, values)
        for run in self.layout.runs(flags):
            piece, values = np.split(values, [run.stop - run.start])
            yield run, piece
