"""Brings all shards to one point of the job, for a save, a load or a delta."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from fleetps.client.router import Router
from fleetps.errors import CheckpointError
from fleetps.protocol import messages as m
from fleetps.protocol.limits import HEARTBEAT_TIMEOUT_MS
from fleetps.protocol.placement import COORDINATOR

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

# The cut waits at least this long for a worker, so that a frozen one is given up first.
_MIN_CUT_TIMEOUT_S = 2 * HEARTBEAT_TIMEOUT_MS / 1000
_MAX_ATTEMPTS = 20


def despite_failovers(
    router: Router, attempt: Callable[[], _Result], only_if_it_fails: bool = False
) -> _Result:
    """Calls `attempt` again if a shard has changed its server meanwhile, and so held nothing back.

    A new server refuses the later stages of a save or a load, so those need only be repeated if
    they fail. Reads at a cut would succeed, and be from after the cut.
    """
    for _ in range(_MAX_ATTEMPTS):
        moves = router.client.moves
        try:
            result = attempt()
            if only_if_it_fails or router.client.moves == moves:
                return result
        except CheckpointError:
            if router.client.moves == moves:
                raise
        log.warning("a save or a load begins again, since a shard has changed its server.")
    raise CheckpointError(
        f"a save or a load was given up, since shards changed their servers in each of "
        f"{_MAX_ATTEMPTS} attempts. See the servers' logs, and make the call again."
    )


def hold_at_a_cut(router: Router, is_load: bool) -> None:
    """Stops all writes, and has every shard catch up with the one that has come furthest.

    A worker counts as running if any shard says so. One that is yet to reconnect to a restarted
    server is therefore waited for, and only a dead worker's last push can miss a shard.
    """
    timeout_s, cut = max(router.timeout_s, _MIN_CUT_TIMEOUT_S), list[m.Mark]()
    deadline = router.client.now() + timeout_s
    while True:
        has_caught_up = bool(cut)
        cut = _lagging([reply.marks for reply in router.broadcast(m.Hold(is_load, cut))])
        awaited = [mark.process[0] for mark in cut if mark.is_running]
        if not cut or (has_caught_up and not awaited):
            return
        if awaited and router.client.now() > deadline:
            raise CheckpointError(
                f"a push of worker {awaited[0]} has reached some servers, but not the others "
                f"within {timeout_s:g} s. Nothing was saved or loaded. Mend that worker's "
                "connections or stop it, and make the call again."
            )


def _lagging(marks: list[list[m.Mark]]) -> list[m.Mark]:
    """Given each shard's marks, finds the processes whose writes some shard has yet to apply."""
    by_process: dict[m.Process, dict[int, m.Mark]] = {}
    for shard, of_shard in enumerate(marks):
        for mark in of_shard:
            by_process.setdefault(mark.process, {})[shard] = mark
    lagging = []
    for process, by_shard in by_process.items():
        each = list(by_shard.values())
        furthest = max(each, key=lambda mark: mark.written)  # In a tie, that is the coordinator's.
        reached = [by_shard[n].reached if n in by_shard else 0 for n in range(len(marks))]
        # A shard that has run a sync push, and no longer has it parked, has closed its round.
        parked = max(mark.parked for mark in each)
        closed = parked if any(mark.parked < parked <= mark.reached for mark in each) else 0
        if closed or any(seq < furthest.needed_on(n) for n, seq in enumerate(reached)):
            is_running = any(mark.is_running for mark in each)
            how_far = furthest.written, min(reached)
            lagging.append(m.Mark(process, *how_far, is_running, closed, furthest.skipped))
    return lagging


@contextlib.contextmanager
def leading(router: Router) -> Iterator[m.Release]:
    """Yields the release for the coordinator, and sends it however the block ends."""
    release = m.Release()
    try:
        yield release
    finally:
        if not router.client.failure:
            router.call(router.to_all(m.Release()) | {COORDINATOR: release})
