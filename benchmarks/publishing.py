"""Writes a delta at a steady rate, from the training loop or from a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from fleetps import fleet


class Publisher:
    """Its clock runs only inside `running`, since the arena stops a team between its turns."""

    def __init__(self, folder: str, interval_s: float, where: str | None) -> None:
        self._folder, self._interval_s, self._where = folder, interval_s, where
        self._due_at = self._left_s = interval_s

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._due_at, stop = time.monotonic() + self._left_s, threading.Event()
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(self._publish_until, stop) if self._where == "thread" else None
            try:
                yield
            finally:
                stop.set()
            if thread:
                thread.result()
        self._left_s = self._due_at - time.monotonic()

    def after_step(self) -> None:
        if self._where == "loop" and time.monotonic() >= self._due_at:
            self._publish()

    def _publish_until(self, stop: threading.Event) -> None:
        while not stop.wait(self._due_at - time.monotonic()):
            self._publish()

    def _publish(self) -> None:
        self._due_at = time.monotonic() + self._interval_s
        fleet.save_inference_model(self._folder, delta=True)
