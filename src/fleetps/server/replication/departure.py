"""Has a server hand its shards on before it ends, for `fleetps drain` and for SIGTERM."""

import logging

from fleetps.coordinator import planning
from fleetps.coordinator.membership import State
from fleetps.errors import FleetError
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.server.options import Options
from fleetps.server.replication.cluster import Cluster
from fleetps.server.replication.primary import Primary

log = logging.getLogger(__name__)

_FAREWELL_S = 1.0  # `fleetps drain` gets this long to ask once more, and hear that all is done.
# A server whose end would lose rows waits so many times `failover_s` for another server to come,
# and for the register.
_WAITS_FOR_A_SERVER, _WAITS_FOR_THE_REGISTER = 2, 12


class Departure:
    """After a signal the server ends in any case. After a drain it ends only without a loss."""

    def __init__(self, cluster: Cluster, options: Options) -> None:
        self.refusal: str | None = None  # Why the last drain was refused or given up.
        self._cluster, self._options = cluster, options
        self._is_leaving = self._must_end = self._has_told = False
        self._ends_at: float | None = None
        # Progress is a copy fewer, or more bytes sent than ever since then.
        self._progress, self._progressed_at, self._unhindered_at = (0, 0), 0.0, 0.0

    @property
    def state(self) -> str:
        if self._ends_at is not None:
            return "drained"
        return "draining" if self._is_leaving else "serving"

    def drain(self, now: float) -> None:
        if not self._is_leaving:
            self.refusal = planning.why_no_drain(self._cluster.known, self._cluster.view(now))
            if self.refusal is None:
                self._begin(now)

    def stop(self, now: float) -> None:
        self._must_end = True
        if not self._is_leaving:
            self._begin(now)

    def is_over(self, now: float) -> bool:
        """Whether the server may end now. It saves whatever shards it still serves."""
        if not self._is_leaving or self._ends_at is not None:
            return self._ends_at is not None and now >= self._ends_at
        cluster = self._cluster
        entry = cluster.known.servers.get(cluster.me)
        if entry and entry.is_leaving and not cluster.copies.all:
            log.info("%s has handed all its shards on", entry)
            self._ends_at = now if self._must_end else now + _FAREWELL_S
            return self._must_end
        if (cause := self._why_give_up(now)) is None:
            return False
        if self._must_end:
            self._tell_of_loss(cause)
            return True
        log.warning("this server stays: %s", cause)
        self.refusal, self._is_leaving = cause, False
        cluster.set_leaving(False)
        return False

    def _begin(self, now: float) -> None:
        self._is_leaving, self.refusal = True, None
        self._progress, self._progressed_at, self._unhindered_at = self._measure(), now, now
        self._cluster.set_leaving(True)

    def _measure(self) -> tuple[int, int]:
        copies = self._cluster.copies.all.values()
        sent = sum(copy.copied_bytes or 0 for copy in copies if isinstance(copy, Primary))
        return -len(copies), sent

    def _why_give_up(self, now: float) -> str | None:
        cluster, known, failover_s = self._cluster, self._cluster.known, self._options.failover_s
        if (progress := self._measure()) > self._progress:
            self._progress, self._progressed_at, self._unhindered_at = progress, now, now
        entry, would_lose = known.servers.get(cluster.me), bool(self._at_risk())
        if cluster.register_error or not (entry and entry.is_leaving):
            cause = cluster.register_error or "the cluster's register has not answered"
            patience_s = failover_s * (_WAITS_FOR_THE_REGISTER if would_lose else 1)
        elif not planning.can_hand_on(known, view := cluster.view(now)):
            cause = planning.why_no_drain(known, view) or "no other server has room"
            patience_s = failover_s * _WAITS_FOR_A_SERVER * (would_lose and self._must_end)
            if patience_s and not self._has_told:
                log.warning("waits for another server for %.0f s, since %s", patience_s, cause)
                self._has_told = True
        else:
            self._unhindered_at = now
            if now - self._progressed_at > PEER_TIMEOUT_S:
                return f"no shard has moved for {PEER_TIMEOUT_S:.0f} s. See the other servers' logs"
            return None
        return cause if now - self._unhindered_at >= patience_s else None

    def _at_risk(self) -> list[int]:
        """The shards whose tables would be gone if this server, and all that leave, ended now."""
        known = self._cluster.known
        staying = {
            n for n, entry in known.servers.items() if not (entry.is_leaving or entry.is_gone)
        }
        staying.discard(self._cluster.me)
        return [
            shard
            for shard, copy in sorted(self._cluster.copies.all.items())
            if copy.shard.table_count
            and not (self._options.save_every_s or staying & {*known.shards[shard].holders})
        ]

    def _tell_of_loss(self, cause: str) -> None:
        if not (shards := self._at_risk()):
            return log.info("this server ends without handing all its shards on: %s", cause)
        loss = f"this server ends with the only copies of shards {shards}, and no save: {cause}."
        if any(
            each.membership.having(State.RUNNING) for each in self._cluster.copies.serving.values()
        ):
            raise FleetError(loss)
        log.warning("%s", loss)
