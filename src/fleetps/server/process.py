"""A whole server: its sockets, its threads and its loop, from binding to its last save."""

import contextlib
import dataclasses
import ipaddress
import logging
import mmap
import os
from collections.abc import Callable
from typing import Any

import zmq

from fleetps.errors import ConfigurationError
from fleetps.protocol.placement import Placement
from fleetps.server.checkpoints.tasks import FileThreads
from fleetps.server.loop import Loop
from fleetps.server.node import Node
from fleetps.server.options import Options
from fleetps.server.prometheus import Exporter
from fleetps.server.replication.joining import take_seat
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.register import Register
from fleetps.transport.secret import Secret
from fleetps.transport.zmq_server import ServerSockets
from fleetps.util import machine

log = logging.getLogger(__name__)

Done = Callable[[Node, float], bool]

_SWEEP_INTERVAL_S = 1.0


class Server:
    """Binds at once, and serves in `run`. `endpoint` is where workers reach it."""

    def __init__(
        self, bind: Endpoint | str, options: Options, context: "zmq.Context[Any] | None" = None
    ) -> None:
        """`bind` is a TCP endpoint, or an `inproc://` address in the worker's `context`."""
        secret = Secret.from_environment() if isinstance(bind, Endpoint) else Secret()
        if isinstance(bind, Endpoint) and _is_open_to_strangers(bind, secret, options):
            options = dataclasses.replace(options, any_path=False)
        if isinstance(bind, Endpoint):
            machine.raise_descriptor_limit()
        # All that it needs later is taken now, so that a status or a save still works once the
        # process has run out of descriptors or address space.
        with contextlib.ExitStack() as resources:
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            resources.callback(os.close, self._statm)
            self.node = Node(options, resources.enter_context(FileThreads()))
            self._sockets = ServerSockets(bind, secret, context)
            resources.callback(self._sockets.close)
            self._loop = Loop(self.node, self._sockets, self._resident_bytes)
            self._exporter = options.metrics and Exporter(options.metrics, self._loop.status())
            if self._exporter:
                resources.callback(self._exporter.close)
                log.info("metrics at http://%s/metrics", self._exporter.endpoint)
            self.close = resources.pop_all().close
        self.endpoint = self._sockets.endpoint

    def restore(self, placement: Placement, index: int) -> None:
        """Loads the checkpoint now, for a server that knows its place before any worker joins."""
        try:
            self.node.adopt(placement, index)
            fences = [shard.checkpoints.fence for shard in self.node.shards.values()]
            self._serve(lambda node, now: not any(fence.drops_requests() for fence in fences))
        except BaseException:
            self.close()
            raise

    def join(self, register: Register, host: str, index: int = 0) -> None:
        """Enters a cluster, whose other servers and workers reach this one at `host`."""
        endpoint = Endpoint(host, Endpoint.parse(self.endpoint, "the server").port)
        try:
            self.node.join(take_seat(register, str(endpoint), index, self.node.options))
        except BaseException:
            self.close()
            raise
        self.endpoint = str(endpoint)

    def run(self, done: Done) -> None:
        """Serves until `done`, which is asked each tick. Then it saves if it should, and closes."""
        try:
            self._serve(done)
            if not self.node.finish():
                self._serve(lambda node, now: node.finish())
            for shard in self.node.shards.values():
                if shard.checkpoints.own_failure:
                    raise shard.checkpoints.own_failure
        finally:
            self.close()
            if self.node.cluster:
                self.node.cluster.await_register()

    def _serve(self, done: Done) -> None:
        loop, sweep_at = self._loop, 0.0
        while True:
            if not loop.run_once(loop.timeout_s()):
                continue
            if (now := self._sockets.now()) >= sweep_at:
                sweep_at = now + _SWEEP_INTERVAL_S
                self._sockets.sweep()
                if self._exporter:
                    self._exporter.status = loop.status()
            if self.node.cluster and self.node.cluster.failure:
                raise self.node.cluster.failure
            if done(self.node, now):
                return

    def _resident_bytes(self) -> int:
        return int(os.pread(self._statm, 256, 0).split()[1]) * mmap.PAGESIZE


def _is_open_to_strangers(bind: Endpoint, secret: Secret, options: Options) -> bool:
    """Raises if the server would be open, and nobody asked for that."""
    if secret.text or ipaddress.ip_address(bind.resolve()).is_loopback:
        return False
    if not options.insecure:
        raise ConfigurationError(
            f"{bind} can be reached from other machines, and there is no secret. Set the same "
            "FLEETPS_SECRET for every server and worker. On a network that you trust, --insecure "
            "or FLEETPS_INSECURE=1 does without."
        )
    log.warning("whoever reaches %s can read and change its tables", bind)
    return True
