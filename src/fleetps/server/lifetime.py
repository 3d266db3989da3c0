"""When a server ends. Each rule is a `done` for `Server.run`."""

import ctypes
import os
import select
from dataclasses import dataclass

from fleetps.coordinator.membership import State
from fleetps.errors import FleetError
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.server.node import Node

_SYS_PIDFD_OPEN = 434  # Linux's number for it, on x86-64 and Arm alike.


def open_pidfd(pid: int) -> int:
    """`os.pidfd_open`, which is missing from a Python built for an old kernel, as conda's is."""
    pidfd: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)
    if pidfd < 0:
        raise FleetError(
            f"the server cannot watch process {pid}, which it must end with (pidfd_open: "
            f"{os.strerror(ctypes.get_errno())}). That process must be running, on Linux 5.3 or "
            "later. Otherwise start the servers yourself, with `fleetps serve`."
        )
    return pidfd


@dataclass
class UntilOwnerEnds:
    """Ends with a process, given by its pidfd, once no worker of another node still runs."""

    pidfd: int
    _is_asked_to_end: bool = False

    def end_after_the_workers(self) -> None:
        self._is_asked_to_end = True

    def __call__(self, node: Node, now: float) -> bool:
        if not (self._is_asked_to_end or select.select([self.pidfd], [], [], 0)[0]):
            return False
        for membership in node.memberships:
            membership.ping_at_once()
        return not node.having(State.RUNNING)


@dataclass
class UntilWorkersStop:
    """Ends when the last worker has stopped. Raises when only absent ones are left for too long."""

    rejoin_timeout_s: float
    _idle_since: float | None = None

    def __call__(self, node: Node, now: float) -> bool:
        if self._idle_since is None or node.having(State.RUNNING):
            self._idle_since = now
        expected, lost = node.having(State.EXPECTED), node.having(State.LOST)
        awaits_a_start = bool(expected) or not node.memberships[0].members
        if not (awaits_a_start or lost or node.having(State.RUNNING)):
            return True
        limit_s = PEER_TIMEOUT_S if awaits_a_start else self.rejoin_timeout_s
        if now - self._idle_since > limit_s:
            awaited = node.memberships[0].name_awaited(expected + lost, now) or "a first worker"
            raise FleetError(
                f"the server waited {limit_s:g} s for {awaited} and gives up. A worker that is "
                "killed or never starts cannot call fleet.stop_worker(): see its log."
            )
        return False
