"""Barriers and collectives: the calls that every running worker makes together."""

import functools
from collections.abc import Callable, Collection

import numpy as np

from fleetps.errors import FleetError
from fleetps.server.roster import Roster
from fleetps.server.tables import Tables
from fleetps.server.waits import ByWorker, Judge
from fleetps.wire.codec import Message

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Meeting(Judge):
    def __init__(self, roster: Roster, tables: Tables, met: Callable[[], Message]) -> None:
        """`met` is called when all have met, and returns what each is told."""
        self._roster, self._tables, self._met = roster, tables, met

    def release(self, waiting: ByWorker) -> ByWorker:
        if len(waiting) < len(self._roster.awaited):
            return {}
        (first, call), *others = sorted((worker, r["call"]) for worker, r in waiting.items())
        for worker, other in others:
            if other != call:
                raise FleetError(
                    f"worker {first} is in {call}, but worker {worker} is in {other}. Every "
                    "running worker must make the same barriers and collectives, in one order."
                )
        common = self._met() | self._combine(waiting, waiting[first].get("combine"))
        # Read now, so that all leave with the same values, whoever pushes first afterwards.
        return {w: pulled | common for w, pulled in self._tables.pull_each(waiting).items()}

    def explain(self, waiting: ByWorker, free: Collection[int]) -> tuple[str, Collection[int]]:
        call = next(iter(waiting.values())).get("call")
        return f"{call} waits for", self._roster.awaited - waiting.keys()

    def _combine(self, waiting: ByWorker, how: str | None) -> Message:
        if how is None:
            return {}
        if how == "gather":
            workers = range(len(self._roster.members))
            return {"values": [waiting[w]["value"] if w in waiting else None for w in workers]}
        with np.errstate(all="ignore"):
            values = (request["value"][1] for _, request in sorted(waiting.items()))
            return {"values": functools.reduce(_REDUCTIONS[how], values)}
