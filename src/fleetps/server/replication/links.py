"""How a copy of a shard addresses the other copies, and tells which messages are meant for it."""

from typing import NamedTuple

from fleetps.protocol import replication as r
from fleetps.protocol.cluster_map import ClusterMap, Owners

RESEND_S = 0.25  # A message that is unanswered for this long is asked after.


class Links(NamedTuple):
    known: ClusterMap
    shard: int
    me: str

    @property
    def owners(self) -> Owners:
        return self.known.shards[self.shard]

    def endpoint(self, name: str) -> str:
        return self.known.servers[name].endpoint

    def header(self, follower: str) -> tuple[int, str, int, int, int]:
        """The first fields of a message between that follower and its primary, either way."""
        owners = self.known.shards[self.shard]
        return self.known.id, self.me, self.shard, owners.epoch, owners.since[follower]

    def is_current(self, message: r.AboutShard) -> bool:
        """This is the fence: a primary of an earlier epoch gets no answer, and commits nothing."""
        owners = self.known.shards[self.shard]
        if message.epoch != owners.epoch or message.sender == self.me:
            return False
        follower = message.sender if self.me == owners.primary else self.me
        return owners.primary in (self.me, message.sender) and message.since == owners.since.get(
            follower
        )
