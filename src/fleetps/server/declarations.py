"""What workers have said that their optimizers hold, and who sets the initial values."""

from collections.abc import Collection
from itertools import zip_longest

from fleetps.errors import ModelMismatchError
from fleetps.server.roster import Roster
from fleetps.server.waits import ByWorker, Judge
from fleetps.wire.codec import Message

_MODES = {"bounded": "async mode with max_staleness"}


class Declaration(Judge):
    blocks = False  # The worker that sets the values waits for nobody.

    def __init__(self, request: Message, roster: Roster) -> None:
        self.ready = False
        self._key, self._worker, self._roster = request["key"], request["worker"], roster
        # For each parameter: its place, what it is, and its name. Names are labels, and may differ.
        self._entries: list[list[str]] = request["entries"]
        self._initializer: tuple[int, bytes] | None = None  # A worker and its incarnation.
        self._policies: dict[str, dict[int, bytes]] = {}  # The same, of those who asked for each.

    def check(self, request: Message) -> None:
        """Raises at the first parameter that `request` describes differently, or at its mode."""
        worker, policy = request["worker"], request["policy"]
        for mine, held in zip_longest(request["entries"], self._entries):
            if mine is None or held is None or mine[:2] != held[:2]:
                raise ModelMismatchError(
                    f"the workers' models differ in {self._key}.\n"
                    f"  worker {worker} has {_describe(mine)}\n"
                    f"  the servers have {_describe(held)}, as worker {self._worker} declared it\n"
                    "Build the same model and optimizers, in the same order, on every worker. If "
                    "the servers hold an earlier job's model, restart them."
                )
        for other in self._policies.keys() - {policy}:
            if running := [w for w, i in self._policies[other].items() if self._roster.runs(w, i)]:
                mine, theirs = (_MODES.get(name, f"{name} mode") for name in (policy, other))
                raise ModelMismatchError(
                    f"worker {worker} has {self._key} in {mine}, but worker {running[0]} has it in "
                    f"{theirs}. Give every worker the same strategy."
                )
        self._policies.setdefault(policy, {})[worker] = request["incarnation"]

    def release(self, waiting: ByWorker) -> ByWorker:
        if self.ready:
            return {worker: {"initialize": False} for worker in waiting}
        if self._initializer is None or not self._roster.runs(*self._initializer):
            first = next(iter(waiting))
            self._initializer = first, waiting[first]["incarnation"]
        return {worker: {"initialize": True} for worker in waiting.keys() & self._initializer[:1]}

    def explain(self, waiting: ByWorker, free: Collection[int]) -> tuple[str, Collection[int]]:
        chosen = self._initializer[:1] if self._initializer else ()
        return f"{self._key} waits for its initial values from", chosen


def _describe(entry: list[str] | None) -> str:
    if entry is None:
        return "no further parameter"
    place, what, label = entry
    return f"{place}: {what}" if label == place else f"{label} at {place}: {what}"
