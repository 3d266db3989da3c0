"""This process's membership of its job, from `fleet.init()` to `fleet.stop_worker()`."""

import atexit
import contextlib
import logging
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import zmq

from fleetps.cluster import torchrun
from fleetps.cluster.embedded import EmbeddedServers
from fleetps.cluster.roles import Place, Role
from fleetps.errors import FleetError
from fleetps.strategy import DistributedStrategy
from fleetps.wire.codec import Message
from fleetps.worker.client import Client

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
        self.turn = threading.RLock()  # Held through a step or a meeting: a worker has one wait.
        self._told_lost: list[int] = []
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
            raise stopped_error()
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
        with self.turn:
            pulls: Message = {}
            for pipeline in self.pipelines:
                pipeline.flush()
                for field, keys in pipeline.pulls().items():
                    pulls.setdefault(field, []).extend(keys)
            replies = self._meet("the barrier", [pulls] * self.server_num)
            for pipeline in self.pipelines:
                pipeline.install(replies)

    def collective(self, call: str, bodies: Sequence[Message]) -> list[Message]:
        """Unlike a barrier it changes no parameter, unless this worker has sat steps out."""
        with self.turn:
            for pipeline in self.pipelines:
                pipeline.before_collective()
            replies = self._meet(call, bodies)
            for pipeline in self.pipelines:
                pipeline.after_collective()
            return replies

    def _meet(self, call: str, bodies: Sequence[Message]) -> list[Message]:
        """Waits until every running worker is in the same call."""
        for pipeline in self.pipelines:
            pipeline.resume()
        replies = self.call("meet", [body | {"call": call} for body in bodies], self._timeout_s())
        self.min_seq = self.client.seq
        for pipeline in self.pipelines:
            pipeline.progress.hear(replies, installs=False)
        self.warn_of_lost(call, replies)
        return replies

    def warn_of_lost(self, subject: str, replies: Sequence[Message]) -> None:
        if (lost := replies[0].get("lost")) and lost != self._told_lost:
            self._told_lost = lost
            log.warning("%s went on without workers %s, which died. See their logs.", subject, lost)

    def stop(self) -> None:
        """Brings the trained values back and leaves. It leaves even if the former fails."""
        if self.is_server or self.stopped:
            return
        with self.turn, contextlib.ExitStack() as steps:  # Last to first, whatever they raise.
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
            with contextlib.ExitStack() as steps:
                steps.callback(self._leave, failed, _FAREWELL_S if failed else self._timeout_s())
                for pipeline in self.pipelines:
                    if pipeline.steps_locally and not (failed or told):
                        steps.callback(pipeline.flush)
        except FleetError as error:
            if not (failed or told):
                log.warning("this worker ended without reaching its servers: %s", error)


def stopped_error() -> FleetError:
    return FleetError(
        "fleet.stop_worker() has ended this worker's part in the job. Train, evaluate and export "
        "before it, or call fleet.init() and build the model and optimizer again."
    )
