"""Memory for large messages. It is used again, since fresh pages cost more than filling them."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

LARGE_BYTES = 8 << 20  # malloc keeps smaller blocks itself.
_KEPT_S = 5.0

# Each spare buffer is paired with the period in which it came back. The garbage collector may add
# one on any thread at any moment, so a lock could deadlock.
_spares: deque[tuple[NDArray[np.uint8], int]] = deque(maxlen=8)
_period = 0


def empty(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`. A large array's memory comes back here when no view of it is left."""
    if (nbytes := count * np.dtype(dtype).itemsize) < LARGE_BYTES:
        return np.empty(count, dtype)
    memory = _spare(nbytes)
    if memory is None:
        memory = np.empty(nbytes + nbytes // 16, np.uint8)  # The next batch may be a little larger.
    array = np.frombuffer(memory.data, dtype, count)
    weakref.finalize(array, _keep, memory).atexit = False
    return array


def joined(parts: Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """A copy of flat arrays, end to end."""
    out = empty(sum(map(len, parts)), dtype)
    return np.concatenate(parts, out=out) if parts else out


def sweep(now: float) -> None:
    """Gives back to the system what nobody has wanted for a while."""
    global _period
    if (period := int(now / _KEPT_S)) != _period:
        _period = period
        _spare(0)


def clear() -> None:
    _spares.clear()


def _keep(memory: NDArray[np.uint8]) -> None:
    _spares.append((memory, _period))


def _spare(nbytes: int) -> NDArray[np.uint8] | None:
    for _ in range(len(_spares)):
        try:
            memory, period = _spares.popleft()
        except IndexError:  # Another thread was faster.
            break
        if nbytes <= len(memory) <= nbytes + nbytes // 4:
            return memory
        if period >= _period - 1:
            _spares.append((memory, period))
    return None
