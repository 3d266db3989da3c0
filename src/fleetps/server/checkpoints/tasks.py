"""Long jobs as generators, which the server's one thread advances between requests.

A task yields None after a piece of work, a future to sleep until it is done, or `LATER` to be asked
again shortly.
"""

import enum
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from fleetps.util.text import name_bytes

_Result = TypeVar("_Result")


class _Later(enum.Enum):
    LATER = enum.auto()


LATER = _Later.LATER
Pause = Future[Any] | _Later | None
Task = Generator[Pause, None, _Result]

_THREADS = 2
_IN_FLIGHT = _THREADS + 1  # At most this many pieces are in memory at once.


class FileThreads(Executor):
    """Runs the calls that wait for the disk.

    `ThreadPoolExecutor` would start its threads on first use, when the address space may be full,
    and takes no work from an exit hook.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for _ in range(_THREADS):
            threading.Thread(target=self._serve, name="fleetps-files", daemon=True).start()

    def submit(self, function: Callable[..., _Result], /, *args: Any, **_: Any) -> Future[_Result]:
        future: Future[_Result] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        self._work.put(run)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """It does not wait, since a thread may be stuck on the disk."""
        for _ in range(_THREADS):
            self._work.put(None)

    def _serve(self) -> None:
        while run := self._work.get():
            run()
            del run  # It holds a piece of a table.


class TransferProgress:
    """Says how far a save or a load has come."""

    def __init__(self) -> None:
        self.begin("a save or a load")

    def begin(self, activity: str) -> None:
        self._activity, self.done_bytes, self.total_bytes = activity, 0, 0

    def __str__(self) -> str:
        if not self.total_bytes:
            return self._activity
        share, total = min(self.done_bytes / self.total_bytes, 1), name_bytes(self.total_bytes)
        return f"{self._activity} ({share:.0%} of about {total} on this server)"


def call(files: Executor, function: Callable[..., _Result], *arguments: object) -> Task[_Result]:
    yield (future := files.submit(function, *arguments))
    return future.result()


def each(
    files: Executor, calls: Iterable[Callable[[], _Result]], take: Callable[[_Result], object]
) -> Task[None]:
    """Makes the calls a few at a time, and has the owning thread `take` their results in order."""
    pending: deque[Future[_Result]] = deque()
    try:
        for function in calls:
            pending.append(files.submit(function))
            yield pending[0] if len(pending) == _IN_FLIGHT else None
            if len(pending) == _IN_FLIGHT:
                take(pending.popleft().result())
        while pending:
            yield pending[0]
            take(pending.popleft().result())
    except Exception:
        yield from pending  # Nothing may be written after the failure has been cleared up.
        raise
