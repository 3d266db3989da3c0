"""One server's part of a parameter group's dense parameters, with their optimizer state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetps import _native
from fleetps.wire.layout import DenseLayout

Floats = NDArray[np.float32]


class DenseTable:
    def __init__(self, sizes: Sequence[int], server_index: int, server_num: int) -> None:
        self._layout = layout = DenseLayout(sizes, server_index, server_num)
        # State that the rule does not use is never touched, so it takes no memory.
        self._columns = np.zeros((1 + _native.MAX_SLOTS, layout.stop - layout.start), np.float32)
        self._moved = np.zeros(len(sizes), np.bool_)
        self.steps = np.zeros(len(sizes), np.int64)

    def push(self, settings: _native.Settings, flags: bytes, gradients: Floats) -> list[int]:
        """Updates the flagged parameters, and returns those in which a weight overflowed."""
        active = np.frombuffer(flags, np.bool_)
        overflowed = _native.push_dense(
            settings, self._columns, self._layout.bounds, self.steps, active, gradients
        )
        self._moved |= active
        return overflowed

    def pull(self) -> tuple[bytes, Floats]:
        """The parameters that have left their initial values: a frozen one costs no traffic."""
        flags, weights = self._moved.tobytes(), self._columns[0]
        return flags, np.concatenate([weights[:0], *(weights[r] for r in self._layout.runs(flags))])

    def read(self, column: int) -> Floats:
        values: Floats = self._columns[column].copy()
        return values

    def write(self, column: int, flags: bytes, values: Floats, *, initial: bool) -> None:
        """Sets the flagged parameters. Where `values` is not finite, the old value stays."""
        if len(flags) != len(self.steps) or len(values) != self._layout.size(flags):
            raise ValueError("the values do not match the flagged parameters")
        for run in self._layout.runs(flags):
            piece, values = np.split(values, [run.stop - run.start])
            np.copyto(self._columns[column, run], piece, where=np.isfinite(piece))
        if column == 0 and not initial:
            self._moved |= np.frombuffer(flags, np.bool_)
