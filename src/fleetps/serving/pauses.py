"""Two ways to keep a model's calls apart from a change of its weights."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from torch import nn

from fleetps.errors import FleetError
from fleetps.util.torch_compat import is_in_outer_method, threads_in_methods

# New calls wait this long for the running ones to end. If they do not, all run on for as long, and
# the next time is tried. So one slow call delays the change, and does not stop the service.
PATIENCES_S = 0.1, 0.4, 1.6, 6.4, 25.6
DRAIN_TIMEOUT_S = 10.0
_POLL_S = 0.001


class CallGate:
    """Each call of a live model runs in this context. Calls may nest."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._running: Counter[int] = Counter()  # By thread.
        self._is_closed = False

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._is_closed and thread not in self._running:
                self._changed.wait()  # `closed` opens it again, within its patience.
            self._running[thread] += 1

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._running[thread] -= 1
            if not self._running[thread]:
                del self._running[thread]
                if not self._running:
                    self._changed.notify_all()

    def is_in_a_call(self) -> bool:
        return threading.get_ident() in self._running

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """No call runs during the block. Only one thread at a time may use this."""
        with self._changed:
            try:
                self._drain()
                yield
            finally:
                self._is_closed = False
                self._changed.notify_all()

    def _drain(self) -> None:
        for patience_s in PATIENCES_S:
            for self._is_closed in (True, False):
                self._changed.notify_all()
                if self._changed.wait_for(lambda: not self._running, patience_s):
                    return
        raise FleetError(
            f"a call of the live model has run for over {PATIENCES_S[-1]:g} s, so it cannot take "
            "the new version yet. Give it smaller batches."
        )


@contextlib.contextmanager
def calls_paused(model: nn.Module) -> Iterator[None]:
    """Waits until no other thread is in the model, and holds new calls back during the block.

    It hooks the modules only for that time, so a model that is never loaded again pays nothing.
    """
    modules = {id(module): module for module in model.modules()}
    held, is_drained, is_over = {threading.get_ident()}, threading.Event(), threading.Event()

    def hold(module: nn.Module, _: object) -> None:
        thread = threading.get_ident()
        if thread not in held and (is_drained.is_set() or not is_in_outer_method(module, modules)):
            held.add(thread)
            is_over.wait()

    with contextlib.ExitStack() as undo:
        undo.callback(is_over.set)
        for module in modules.values():
            undo.enter_context(nn.Module.register_forward_pre_hook(module, hold))
        deadline = time.monotonic() + DRAIN_TIMEOUT_S
        while threads_in_methods(modules) - held:
            if time.monotonic() > deadline:
                raise FleetError(
                    f"another thread has been using this {type(model).__name__} for "
                    f"{DRAIN_TIMEOUT_S:g} s, and would see two versions of it. Nothing was loaded. "
                    "Load into a new model, or use fleetps.LiveModel."
                )
            time.sleep(_POLL_S)
        is_drained.set()
        yield
