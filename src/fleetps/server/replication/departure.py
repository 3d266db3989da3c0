"""Has a server hand its shards on before it ends, for `fleetps drain` and for SIGTERM."""

import logging

from fleetps.coordinator import planning
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.server.replication.cluster import Cluster

log = logging.getLogger(__name__)

_FAREWELL_S = 1.0  # `fleetps drain` gets this long to ask once more, and hear that all is done.


class Departure:
    """After a signal the server ends in any case. After a drain it ends only without a loss."""

    def __init__(self, cluster: Cluster, patience_s: float) -> None:
        self.refusal: str | None = None  # Why the last drain was refused or given up.
        self._cluster, self._patience_s = cluster, patience_s
        self._began_at: float | None = None
        self._must_end = False
        self._ends_at: float | None = None

    @property
    def state(self) -> str:
        if self._ends_at is not None:
            return "drained"
        return "serving" if self._began_at is None else "draining"

    def drain(self, now: float) -> None:
        if self._began_at is None:
            self.refusal = planning.why_no_drain(self._cluster.known, self._cluster.view(now))
            if self.refusal is None:
                self._begin(now)

    def stop(self, now: float) -> None:
        self._must_end = True
        if self._began_at is None:
            self._begin(now)

    def is_over(self, now: float) -> bool:
        """Whether the server may end now. It saves whatever shards it still serves."""
        cluster, known = self._cluster, self._cluster.known
        if self._began_at is None or self._ends_at is not None:
            return self._ends_at is not None and now >= self._ends_at
        entry, waited_s = (
            known.servers.get(cluster.me),
            now - max(self._began_at, cluster.changed_at),
        )
        if not (entry and entry.is_leaving) or cluster.register_error:
            if waited_s < self._patience_s:
                return False
            cause = cluster.register_error or "the cluster's register has not answered"
        elif not cluster.copies.all:
            log.info("%s has handed all its shards on", entry)
            self._ends_at = now if self._must_end else now + _FAREWELL_S
            return self._must_end
        elif not planning.can_hand_on(known, view := cluster.view(now)):
            cause = planning.why_no_drain(known, view) or "no other server has room"
        elif waited_s > PEER_TIMEOUT_S:
            cause = f"no shard has moved for {PEER_TIMEOUT_S:.0f} s. See the other servers' logs"
        else:
            return False
        if self._must_end:
            log.info(
                "this server ends with %d copies of shards: %s", len(cluster.copies.all), cause
            )
            return True
        log.warning("this server stays: %s", cause)
        self.refusal, self._began_at = cause, None
        cluster.set_leaving(False)
        return False

    def _begin(self, now: float) -> None:
        self._began_at, self.refusal = now, None
        self._cluster.set_leaving(True)
