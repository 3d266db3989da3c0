"""Measures what a worker's steps cost it in messages and waits, and warns if it mostly waits."""

import logging
from collections import deque
from typing import NamedTuple

from fleetps.client.client import Client
from fleetps.protocol.messages import Stats
from fleetps.strategy import DistributedStrategy
from fleetps.training.pulls import Reads

log = logging.getLogger(__name__)

_STEPS = 100  # The figures are means over so many of the last steps.
_REPORT_S = 1.0
# A worker is told that it mostly waits only if that has held for this long, and this many steps.
_SLOW_S, _SLOW_STEPS = 30.0, 20


class _Totals(NamedTuple):
    steps: int
    time_s: float
    messages: int
    sent_bytes: int
    received_bytes: int
    pull_wait_s: float
    push_wait_s: float
    lookups: int
    lookups_ahead: int


class StepStats:
    def __init__(self, client: Client, reads: Reads, worker: int) -> None:
        self._client, self._reads, self._worker = client, reads, worker
        self._steps, self._report_at, self._has_warned = 0, 0.0, False
        self.restart()

    def restart(self) -> None:
        """Leaves out all that came before, such as the upload of the initial values."""
        self._judged = self._totals()
        self._recent = deque([self._judged], _STEPS + 1)

    def note_step(self, strategy: DistributedStrategy) -> None:
        self._steps += 1
        self._recent.append(now := self._totals())
        since = self._judged
        if now.time_s >= since.time_s + _SLOW_S and now.steps >= since.steps + _SLOW_STEPS:
            self._judged = now
            self._warn_if_slow(_between(since, now), strategy)

    def recent(self) -> Stats:
        """Before the first step it gives the totals so far, for a worker that only evaluates."""
        recent = self._recent.copy()
        return _between(recent[0], recent[-1] if len(recent) > 1 else self._totals())

    def report(self) -> Stats | None:
        """Returns the figures that a push takes to the servers, if it is time for new ones."""
        if len(self._recent) == 1 or (now := self._recent[-1].time_s) < self._report_at:
            return None
        self._report_at = now + _REPORT_S
        return self.recent()

    def _totals(self) -> _Totals:
        client, reads = self._client, self._reads
        waits, lookups = (client.pull_wait_s, client.push_wait_s), (reads.lookups, reads.ahead)
        return _Totals(self._steps, client.now(), *client.traffic(), *waits, *lookups)

    def _warn_if_slow(self, stats: Stats, strategy: DistributedStrategy) -> None:
        share = (stats.pull_wait_s + stats.push_wait_s) / stats.step_s
        if share > 0.5 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "worker %d spends %.0f%% of its time waiting: %.1f ms a step for pulls, and %.1f "
                "for pushes. %s fleet.stats() has the figures.",
                self._worker, 100 * share, 1000 * stats.pull_wait_s, 1000 * stats.push_wait_s,
                _cure(stats, strategy),
            )  # fmt: skip


def _between(first: _Totals, last: _Totals) -> Stats:
    steps, *amounts, lookups, ahead = (b - a for a, b in zip(first, last, strict=True))
    step_s, messages, sent, received, pull_s, push_s = (each / max(steps, 1) for each in amounts)
    share = ahead / lookups if lookups else None
    return Stats(int(steps), step_s, messages, sent, received, pull_s, push_s, share)


def _cure(stats: Stats, strategy: DistributedStrategy) -> str:
    if stats.pull_wait_s > stats.push_wait_s:
        if (stats.fetched_ahead or 0) < 0.5:
            return (
                "Most lookups wait for a request of their own. Wrap the loader in "
                "fleet.prefetch(), and give it `lookups` if the model computes its ids."
            )
        return "Wrap the loader in fleet.prefetch(), or add servers if it is wrapped already."
    if strategy.mode == "sync" or strategy.max_staleness is not None:
        return (
            "Its steps wait for the slowest worker. Give the workers equal work, or use async "
            "mode with no max_staleness."
        )
    if strategy.mode == "geo":
        return "Raise k_steps, so that it sends less often."
    if strategy.max_pending == 0:
        return "With max_pending=1 it would compute while the servers apply its push."
    return 'Add servers, or use wire_dtype="bfloat16" if the network is the limit.'
