"""Keeps a worker's channels pointed at the primaries of a cluster, as its map changes."""

import logging
from collections.abc import Callable

from fleetps.client.channel import Channel, Transport
from fleetps.errors import FleetError, ServerUnavailableError
from fleetps.protocol import messages as m
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.protocol.placement import Placement
from fleetps.transport.register import RegisterError

log = logging.getLogger(__name__)

_READ_INTERVAL_S = 0.1


class Routes:
    """It connects to every server, so that one which takes a shard over can say so at once."""

    def __init__(self, transport: Transport, known: ClusterMap, worker: int) -> None:
        self.known, self._transport, self._worker = known, transport, worker
        self._connections: dict[str, int] = {}  # By endpoint.
        self._connect()

    def as_placement(self) -> Placement:
        endpoints = (self.known.servers[owners.primary].endpoint for owners in self.known.shards)
        return Placement(tuple(map(self._connections.__getitem__, endpoints)), self.known.id)

    def point(self, channels: list[Channel]) -> None:
        for channel, owners in zip(channels, self.known.shards, strict=True):
            self._point(channel, owners.primary)

    def ask(self) -> None:
        question = m.AskMap(self.known.id, self.known.version)
        for server in self._connections.values():
            self._transport.send(server, self._transport.pack(server, question))

    def follow(self, newer: ClusterMap, channels: list[Channel]) -> list[Channel]:
        """Returns the channels whose shards have another primary now."""
        if newer.id != (before := self.known).id or newer.version <= before.version:
            return []
        self.known, moved, failed = newer, [], dict[str, list[int]]()
        self._connect()
        for shard, (then, owners) in enumerate(zip(before.shards, newer.shards, strict=False)):
            if then.epoch != owners.epoch:
                self._point(channels[shard], owners.primary)
                moved.append(channels[shard])
                entry = newer.servers.get(then.primary, before.servers[then.primary])
                if then.primary not in owners.since and not entry.is_leaving:
                    failed.setdefault(str(entry), []).append(shard)
        for name, shards in failed.items():
            log.warning(
                "%s no longer serves shards %s. Worker %d goes on with %s.",
                name, shards, self._worker, " and ".join({channels[s].name: 0 for s in shards}),
            )  # fmt: skip
        return moved

    def close(self) -> None:
        while self._connections:
            self._transport.disconnect(self._connections.popitem()[1])

    def _point(self, channel: Channel, name: str) -> None:
        entry = self.known.servers[name]
        channel.move(self._connections[entry.endpoint], str(entry))

    def _connect(self) -> None:
        endpoints = [entry.endpoint for entry in self.known.servers.values()]
        for endpoint in self._connections.keys() - set(endpoints):
            self._transport.disconnect(self._connections.pop(endpoint))
        for endpoint in endpoints:
            if endpoint not in self._connections:
                self._connections[endpoint] = self._transport.connect(endpoint)


def await_shards(
    transport: Transport,
    read: Callable[[], ClusterMap | None],
    where: str,
    timeout_s: float,
    least_servers: int = 1,
) -> ClusterMap:
    """Returns the cluster's map. The servers give the shards out once a first worker asks."""
    deadline, routes, cause = transport.now() + timeout_s, None, ""
    try:
        while transport.now() < deadline:
            try:
                known = read()
            except RegisterError as error:
                known, cause = None, f"{error}."
            else:
                count = len(known.endpoints) if known else 0
                cause = (
                    f"It has {count} servers, and none of them answers. See their logs."
                    if count >= least_servers
                    else f"It has {count} servers. Check that they run, with this --cluster."
                )
            if known and known.shards:
                return known
            if known and len(known.endpoints) >= least_servers:
                routes = routes or Routes(transport, known, 0)
                routes.follow(known, [])
                routes.ask()
            for server in transport.ready():
                if isinstance(answer := transport.receive(server), m.Response):
                    raise FleetError(getattr(answer.reply, "message", "a server is in no cluster."))
            transport.sleep(_READ_INTERVAL_S)
    finally:
        if routes:
            routes.close()
    raise ServerUnavailableError(
        f"the cluster at {where} was not ready within {timeout_s:g} s. {cause}"
    )
