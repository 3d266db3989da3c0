"""Lets a worker's lookups run before the push that it has just sent and does not wait for.

A worker that does not prefetch asks for its next rows right after a push, and would wait until the
push is applied. So such a push says how many lookups it expects, and is delayed for a moment. It is
then applied while the worker computes, and the rows are as old as prefetched ones would be.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from fleetps.coordinator.conditions import Call
from fleetps.protocol.messages import Lookup, Step

PATIENCE_S = 0.005  # A push is delayed this long for each lookup that it expects.
# After three delays in vain in a row, as with a slow loader, only one push in 32 is delayed.
_MAX_IN_VAIN, _RETRY_EVERY = 3, 32


@dataclass(slots=True)
class _Delay:
    until: float
    lookups: int = 0  # How many have gone ahead so far.


class ReadBypass:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._delays: dict[int, _Delay] = {}  # By worker.
        self._in_vain: Counter[int] = Counter()  # Each one's pushes since a lookup went ahead.

    @property
    def due_at(self) -> float | None:
        return min(delay.until for delay in self._delays.values()) if self._delays else None

    def take_due(self, now: float) -> list[int]:
        """The workers whose pushes are delayed no longer."""
        workers = [worker for worker, delay in self._delays.items() if delay.until <= now]
        for worker in workers:
            del self._delays[worker]
        return workers

    def delays(self, worker: int, queue: deque[Call[Any]], now: float) -> bool:
        """Whether the worker's queue waits, now that a request has been added to it."""
        first, last = queue[0].request, queue[-1].request
        if (delay := self._delays.pop(worker, None)) is None:
            if not (self._is_on and len(queue) == 1 and _expected(last)):
                return False
            self._in_vain[worker] += 1
            if self._in_vain[worker] > _MAX_IN_VAIN and self._in_vain[worker] % _RETRY_EVERY:
                return False
            delay = _Delay(now + PATIENCE_S)
        elif len(queue) > 1 and may_bypass(last):
            delay.lookups, self._in_vain[worker] = delay.lookups + 1, 0
            delay.until = now + PATIENCE_S * (delay.lookups < _expected(first))
        elif delay.lookups or not _expected(last) or _optimizer(last) == _optimizer(first):
            return False  # Only the push of another optimizer may be delayed along with the first.
        self._delays[worker] = delay
        return True


def may_bypass(request: object) -> bool:
    return type(request) is Lookup and request.may_bypass


def _expected(request: object) -> int:
    return request.lookups if type(request) is Step else 0


def _optimizer(request: object) -> str | None:
    return request.stamp.optimizer if type(request) is Step else None
