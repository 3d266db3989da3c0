"""Which of the other servers this one takes to be down. Being wrong costs time, and never data."""

from dataclasses import dataclass

from fleetps.protocol import replication as r
from fleetps.protocol.cluster_map import ClusterMap

HEARTBEAT_S = 0.25
_LONGEST_TICK_S = 0.3  # Beyond this the server itself was held up, and could not have heard anyone.
_HEARD_WITHIN_S = 3 * HEARTBEAT_S + _LONGEST_TICK_S


@dataclass(slots=True)
class _Peer:
    silent_s: float = 0.0
    unanswered_s: float = 0.0  # The time since it showed that it hears this server too.
    refused_s: float | None = None  # The time since its port first refused a connection.
    free_bytes: int | None = None


class Liveness:
    def __init__(self, me: str, timeout_s: float) -> None:
        self._me, self._timeout_s = me, timeout_s
        self._peers: dict[str, _Peer] = {}
        self._ticked_at: float | None = None
        self.without_workers_s = 0.0  # Set it to 0 whenever a worker is heard.

    @property
    def free_bytes(self) -> dict[str, int]:
        return {name: p.free_bytes for name, p in self._peers.items() if p.free_bytes is not None}

    @property
    def gone(self) -> list[str]:
        return [name for name, p in self._peers.items() if (p.refused_s or 0) >= self._timeout_s]

    def follow_map(self, known: ClusterMap) -> list[str]:
        """Returns the servers that are new."""
        before, names = self._peers, [name for name in known.servers if name != self._me]
        self._peers = {name: before.get(name) or _Peer() for name in names}
        return [name for name in names if name not in before]

    def hears(self, name: str) -> bool:
        return self._peers[name].silent_s < _HEARD_WITHIN_S

    def was_heard_lately(self, name: str) -> bool:
        return name not in self._peers or self._peers[name].silent_s < 3 * self._timeout_s

    def note_heartbeat(self, beat: r.Heartbeat) -> bool:
        """Returns whether it is the first from that server."""
        if (peer := self._peers.get(beat.sender)) is None:
            return False
        is_first, peer.free_bytes = peer.free_bytes is None, beat.free_bytes
        peer.silent_s, peer.refused_s = 0, None
        peer.unanswered_s = 0 if beat.hears_you else peer.unanswered_s
        return is_first

    def note_refusal(self, name: str) -> None:
        if (peer := self._peers.get(name)) and peer.refused_s is None:
            peer.refused_s = 0

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = min(now - (self._ticked_at or now), _LONGEST_TICK_S), now
        self.without_workers_s += elapsed_s
        for peer in self._peers.values():
            peer.silent_s += elapsed_s
            peer.unanswered_s += elapsed_s
            peer.refused_s = None if peer.refused_s is None else peer.refused_s + elapsed_s

    def down(self) -> dict[str, str]:
        """A server that hears no worker and few servers may be the one that is cut off.

        It waits twice as long, so that the others decide first if they can.
        """
        peers, timeout_s = self._peers, self._timeout_s
        unheard = sum(peer.unanswered_s > timeout_s / 2 for peer in peers.values())
        if 2 * unheard > len(peers) and self.without_workers_s > timeout_s / 2:
            timeout_s *= 2
        down = {}
        for name, peer in peers.items():
            if peer.refused_s is not None:
                down[name] = "has ended"
            elif peer.unanswered_s >= timeout_s:
                what = (
                    "been silent" if peer.silent_s >= _HEARD_WITHIN_S else "not heard this server"
                )
                down[name] = f"has {what} for {peer.unanswered_s:.0f} s"
        return down
