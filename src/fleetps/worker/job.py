"""This process's membership of its job, from `fleet.init()` to `fleet.stop_worker()`."""

import atexit
import contextlib
import logging
import multiprocessing
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import zmq
from torch.utils.data import get_worker_info

from fleetps.cluster import torchrun
from fleetps.cluster.embedded import EmbeddedServers
from fleetps.cluster.roles import Place, Role, find_place
from fleetps.errors import ConfigurationError, FleetError
from fleetps.strategy import DistributedStrategy
from fleetps.wire.codec import Message
from fleetps.worker.client import Client, helper_process_error

if TYPE_CHECKING:
    from fleetps.worker.pipeline import Pipeline
    from fleetps.worker.prefetch import Window

log = logging.getLogger(__name__)

_FAREWELL_S = 2.0  # How long a process that has failed waits for its servers.


class Job:
    """On a server process it has no client, and lookups and steps do nothing."""

    def __init__(self, place: Place, strategy: DistributedStrategy) -> None:
        self.place = place
        self.strategy = strategy  # For optimizers that are given none, and calls outside any.
        self.is_server = place.role is Role.SERVER
        self.server_num = place.server_num
        self.stopped = self._has_joined = False
        self.pipelines: list[Pipeline] = []  # One for each distributed optimizer, in order.
        self.windows: list[Window] = []  # One for each running `fleet.prefetch`.
        self.min_seq = 0  # Rows pulled by an earlier request are too old to use.
        self._embedded: EmbeddedServers | None = None
        self.endpoints = [] if isinstance(place.servers, int) else list(map(str, place.servers))
        if not self.is_server:
            self._connect()

    def _connect(self) -> None:
        place, self._context = self.place, zmq.Context()
        if not self.endpoints and torchrun.is_launcher():
            found = torchrun.find_servers(
                place.server_num, place.index, place.worker_num, self.strategy.timeout_s
            )
            self.endpoints = list(map(str, found))
        elif not self.endpoints:
            self._embedded = EmbeddedServers(place.server_num, self._context)
            self.endpoints = self._embedded.endpoints
        self._client = Client(self._context, self.endpoints, place.index)
        body = {
            "worker_num": place.worker_num,
            "server_num": place.server_num,
            "attempt": torchrun.attempt(),
        }
        # The first real request waits for this, under the time limit of its own optimizer.
        self._joining = self._client.send(
            "join", [body | {"server_index": index} for index in range(place.server_num)]
        )
        atexit.register(self._at_exit)

    @property
    def client(self) -> Client:
        if self.is_server:
            raise FleetError("this call is for workers. Put it under `if fleet.is_worker():`.")
        if self.stopped:
            raise _stopped_error()
        return self._client

    def await_join(self, timeout_s: float | None = None) -> None:
        client = self.client
        if not self._has_joined:
            client.wait(self._joining, timeout_s or self.strategy.timeout_s)
            self._has_joined = True

    def call(
        self, op: str, bodies: Message | Sequence[Message], timeout_s: float | None = None
    ) -> list[Message]:
        """Sends one body to every server, or one to each, and waits for the replies."""
        self.await_join(timeout_s)
        each = [bodies] * self.server_num if isinstance(bodies, dict) else bodies
        return self.client.wait(self.client.send(op, each), timeout_s or self.strategy.timeout_s)

    def barrier(self) -> None:
        for pipeline in self.pipelines:
            pipeline.flush()
        keys = [group.key for pipeline in self.pipelines for group in pipeline.dense]
        replies = self.call("barrier", {"dense_pulls": keys}, self._timeout_s())
        self.min_seq = self.client.seq
        for pipeline in self.pipelines:
            pipeline.install(replies)
        if lost := replies[0]["lost"]:
            log.warning("the barrier went on without workers %s, which died. See their logs.", lost)

    def stop(self) -> None:
        """Brings the trained values back and leaves. It leaves even if the former fails."""
        if self.is_server or self.stopped:
            return
        with contextlib.ExitStack() as steps:  # Runs them last to first, whatever they raise.
            steps.callback(self._leave, False, self._timeout_s())
            if not self._client.failure:
                for pipeline in reversed(self.pipelines):
                    steps.callback(pipeline.finish)

    def _timeout_s(self) -> float:
        limits = (pipeline.strategy.timeout_s for pipeline in self.pipelines)
        return max(limits, default=self.strategy.timeout_s)

    def _leave(self, failed: bool, timeout_s: float) -> None:
        try:
            self.call("leave", {"failed": failed}, timeout_s)  # Answered after every push.
        finally:
            self.stopped = True
            self.pipelines = []
            atexit.unregister(self._at_exit)
            self._client.close()
            if self._embedded:
                self._embedded.stop(timeout_s)
            self._context.destroy()

    def _at_exit(self) -> None:
        if not self._client.in_own_process:
            return
        failed, told = hasattr(sys, "last_value"), self._client.failure is not None
        try:
            self._leave(failed, _FAREWELL_S if failed else self._timeout_s())
        except FleetError as error:
            if not (failed or told):
                log.warning("this worker ended without reaching its servers: %s", error)


_current: Job | None = None
_starting = threading.Lock()


def _stopped_error() -> FleetError:
    return FleetError(
        "fleet.stop_worker() has ended this worker's part in the job. Train, evaluate and export "
        "before it, or call fleet.init() and build the model and optimizer again."
    )


def in_helper_process() -> bool:
    """In a DataLoader's worker, or while a spawned child imports the script again.

    Such a process must not join: it would do so in its parent's name.
    """
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return importing or get_worker_info() is not None


def existing() -> Job | None:
    """The running job, or the one that last ran."""
    return _current


def start(place: Place, strategy: DistributedStrategy) -> Job:
    global _current
    with _starting:
        if _current is None or _current.stopped:
            if _current and (place.worker_num > 1 or torchrun.is_launcher()):
                raise ConfigurationError(
                    "fleet.init() came after fleet.stop_worker(), but the servers still hold the "
                    "first job's tables. Only a script that runs alone can start a second job: "
                    "launch each one by itself."
                )
            _current = Job(place, strategy)
        elif _current.place != place:
            raise ConfigurationError(
                f"fleet.init() asks for {place}, but this process has begun as {_current.place}. "
                "Call fleet.init() once, before the first lookup or optimizer."
            )
        return _current


def current(strategy: DistributedStrategy | None = None) -> Job:
    """The running job, which starts here if `fleet.init()` was left out."""
    if _current is None:
        if in_helper_process():
            raise helper_process_error()
        timeout_s = (strategy or DistributedStrategy()).timeout_s
        return start(find_place(None, None), DistributedStrategy(timeout_s=timeout_s))
    if _current.stopped:  # Starting afresh by itself would look like tables that lost their rows.
        raise _stopped_error()
    return _current
