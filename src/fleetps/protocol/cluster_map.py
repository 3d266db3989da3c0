"""The placement of a cluster, whose shards have backups and can change their servers.

It changes only by compare-and-swap in a register, so each version has one successor. A server's
name is random and belongs to one process, so a restarted server is another server.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from fleetps.protocol.limits import MAX_SERVERS, MAX_SHARDS
from fleetps.protocol.specs import Count


class ServerEntry(Struct, frozen=True, omit_defaults=True):
    index: Count  # Messages call it by this number, which a later server may get again.
    endpoint: str
    machine: str
    is_leaving: bool = False
    # Its port refuses connections, or another server has it. A server that runs takes this back.
    is_gone: bool = False

    def __str__(self) -> str:
        return f"server {self.index} at {self.endpoint}"


class Owners(Struct, frozen=True, omit_defaults=True):
    """The servers of one shard. The primary and every backup have each answered push."""

    primary: str
    # For each server here, the version of the map at which its copy began. A server that is
    # removed and added again must not be taken to have what it had before.
    since: dict[str, Count]
    backups: tuple[str, ...] = ()
    epoch: Count = 0  # It rises whenever the shard gets another primary.
    incoming: str | None = None  # This server is being sent a copy.
    incoming_bytes: Count = 0

    @property
    def holders(self) -> tuple[str, ...]:
        return self.primary, *self.backups

    @property
    def followers(self) -> tuple[str, ...]:
        return (*self.backups, self.incoming) if self.incoming else self.backups


class ClusterMap(Struct, frozen=True):
    id: Count
    version: Count
    replicas: Count
    kernels: str  # Copies are equal only if all servers round alike, so all have these kernels.
    mechanism: str  # How all of them prove the secret, as ZeroMQ calls it.
    servers: Annotated[dict[str, ServerEntry], Meta(max_length=2 * MAX_SERVERS)] = field(
        default_factory=dict
    )
    # There are none until the first worker comes, and from then on their number is fixed.
    shards: Annotated[tuple[Owners, ...], Meta(max_length=MAX_SHARDS)] = ()
    has_lost_a_shard: bool = False  # Whether all copies of one have ever been gone.
    store: str | None = None  # Where a launcher's store is, if the job has had to move to another.

    @property
    def endpoints(self) -> list[str]:
        entries = sorted(self.servers.values(), key=lambda entry: entry.index)
        return [entry.endpoint for entry in entries if not entry.is_gone]
