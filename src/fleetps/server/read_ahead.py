"""Keeps a server's disk busy: the rows of the next request are read while this one is served."""

import contextlib
from collections.abc import Callable

from fleetps.errors import FleetError
from fleetps.protocol import messages as m
from fleetps.server.node import Node
from fleetps.transport.zmq_server import Received


class ReadAhead:
    """It takes one message early from the transport, once lookups have begun to need the disk."""

    def __init__(self, node: Node, receive: Callable[[float], Received | None]) -> None:
        self._node, self._receive = node, receive
        self._next: Received | None = None

    def receive(self, timeout_s: float) -> Received | None:
        received, self._next = self._next or self._receive(timeout_s), None
        if received and self._start(received):
            self._next = self._receive(0)
            if self._next:
                self._start(self._next)
        return received

    def _start(self, received: Received) -> bool:
        """Returns whether the message may need the disk."""
        spill, message = self._node.memory.spill, received.message
        if not (spill and spill.tier.misses and isinstance(message, m.Envelope)):
            return False
        if not (isinstance(message.request, m.Exchange) and message.shard in self._node.shards):
            return False
        shard, pull = self._node.shards[message.shard].shard, message.request.pull
        # A bad request gets its error when it is served.
        with contextlib.suppress(FleetError, KeyError, MemoryError, RuntimeError, ValueError):
            shard.check_pull(pull)
            for rows in pull.rows:
                spill.read_ahead([shard.sparse[key] for key in rows.keys], rows.counts, rows.ids)
        return True
