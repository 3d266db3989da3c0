"""A model that follows an export's folder while it serves."""

import logging
import math
import numbers
import os
import threading
import weakref
from typing import Any

from torch import nn

from fleetps.errors import ConfigurationError, FleetError
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.serving import install, load
from fleetps.serving.pauses import CallGate, calls_paused
from fleetps.serving.versions import read_update

log = logging.getLogger(__name__)

_JOIN_S = 5.0  # A poll that takes longer is left to end by itself, and installs nothing.


class LiveModel:
    """Serves the latest version that `fleet.save_inference_model` has written to a folder or a URL.

        live = fleetps.LiveModel(Net(), "exported")
        with torch.inference_mode():
            scores = live(batch)

    It fills `model` as `load_inference_model` does, and is called like it, from any number of
    threads. Each call sees exactly one version. A thread looks for a new one every `poll_s`
    seconds, unless that is None. If a delta is damaged, the last good version goes on serving, and
    a warning says so. It needs no job, no server and no secret.
    """

    def __init__(
        self, model: nn.Module, dirname: str | os.PathLike[str], poll_s: float | None = 1.0
    ) -> None:
        if poll_s is not None and not (isinstance(poll_s, numbers.Real) and 0 < poll_s < math.inf):
            raise ConfigurationError(
                f"poll_s is {poll_s!r:.40}. Pass a number of seconds above 0, or None to have only "
                "refresh() look for new versions."
            )
        self._model, self._folder = model, load.check_arguments(model, dirname)
        self._poll_s = poll_s
        self._is_closed = self._is_forked = self._was_changing = False
        self._gate, self._refreshing = CallGate(), threading.RLock()
        self._reported: str | None = None
        update = read_update(self._folder, None, verify=True)
        change = install.prepare(model, self._folder, update)
        with calls_paused(model):
            change()
            model.eval()
        self._version, load.followed[id(model)] = update.version, self
        self._report(update.problem)
        self._start_polling()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_forked:
            self._resume_after_fork()
        with self._gate:
            return self._model(*args, **kwargs)

    @property
    def version(self) -> int:
        """The number of the version that serves. It grows with each export to the folder."""
        return self._version.serial

    def refresh(self) -> bool:
        """Takes the folder's latest version now, and returns whether that is a new one.

        If a file is damaged, it takes the versions before that one and raises `CheckpointError`.
        """
        if self._is_closed or self._gate.is_in_a_call():
            cause = "is closed" if self._is_closed else "is refreshed from within its own call"
            raise FleetError(f"the live model of {self._folder} {cause}. Refresh it before that.")
        if not self._refreshing.acquire(timeout=PEER_TIMEOUT_S):
            raise FleetError(
                f"reading {self._folder} has not ended in {PEER_TIMEOUT_S:.0f} s. Check its disk."
            )
        try:
            update = read_update(self._folder, self._version, verify=True)
            if is_new := update.is_base or update.version.deltas != self._version.deltas:
                change = install.prepare(self._model, self._folder, update)
                old = self._version  # Unmapping its files takes a while, so calls do not wait.
                with self._gate.closed():
                    if is_new := not self._is_closed:
                        change()
                        self._version = update.version
                del old
        finally:
            self._refreshing.release()
        if update.problem:
            raise update.problem
        return is_new

    def close(self) -> None:
        """Stops following the folder. Calls go on with the version that it has."""
        if not self._is_closed:
            self._is_closed = True
            self._stop_polling()
            load.followed.pop(id(self._model), None)

    def __repr__(self) -> str:
        return f"LiveModel({type(self._model).__name__}, '{self._folder}', version={self.version})"

    def _poll(self) -> None:
        try:
            self.refresh()
        except Exception as error:  # The thread must outlive whatever a store or a hook raises.
            self._report(None if self._is_closed else error)
        else:
            self._report(None)

    def _report(self, problem: Exception | None) -> None:
        """Each problem is logged once, however many polls meet it."""
        text = problem and (str(problem) if isinstance(problem, FleetError) else repr(problem))
        if text and text != self._reported:
            log.warning("the live model goes on serving version %d: %s", self.version, text)
        self._reported = text or None

    def _start_polling(self) -> None:
        stop, thread = threading.Event(), None
        if self._poll_s is not None and not self._is_closed:
            arguments = weakref.ref(self), stop, self._poll_s
            thread = threading.Thread(None, _follow, "fleetps live model", arguments, daemon=True)
            thread.start()
        self._stop_polling = weakref.finalize(self, _stop, stop, thread)

    def _resume_after_fork(self) -> None:
        """The fork may have come in the middle of a change, which the poll then makes again."""
        with self._refreshing:
            if self._is_forked:
                if self._poll_s is not None or self._was_changing:
                    self._poll()
                self._start_polling()
                self._is_forked = False

    def _note_fork(self) -> None:
        """The child has none of the parent's other threads, which may have held the locks."""
        self._stop_polling.detach()
        self._was_changing = not self._refreshing.acquire(blocking=False)
        self._gate, self._refreshing, self._is_forked = CallGate(), threading.RLock(), True


def _follow(reference: "weakref.ref[LiveModel]", stop: threading.Event, poll_s: float) -> None:
    """It holds the model only during a poll, so one that is dropped ends its thread."""
    while not stop.wait(poll_s) and (live := reference()):
        live._poll()
        del live


def _stop(stop: threading.Event, thread: threading.Thread | None) -> None:
    stop.set()
    if thread and thread is not threading.current_thread():
        thread.join(_JOIN_S)


def _note_fork() -> None:
    for live in list(load.followed.values()):
        if isinstance(live, LiveModel):
            live._note_fork()


os.register_at_fork(after_in_child=_note_fork)
