"""Tells which calls of `load_model` repeat a load that the job has made already."""

from typing import NamedTuple

from fleetps.formats.checkpoint import Checkpoint, SavedLoad
from fleetps.protocol.messages import ClaimLoad, Process

_MAX_REMEMBERED = 64


class HistoryState(NamedTuple):
    loads: list[SavedLoad]
    latest: SavedLoad | None
    served: list[Process]
    cut: list[tuple[Process, int]]


class LoadHistory:
    def __init__(self) -> None:
        self.loads: list[SavedLoad] = []  # The oldest comes first.
        self._latest: SavedLoad | None = None
        self._served: set[Process] = set()  # These have made their call for the latest load.
        self._cut: dict[Process, int] = {}  # Each process's last request before that load.

    def is_repeat(
        self, saved: Checkpoint, run: str, claim: ClaimLoad, process: Process, last_write: int
    ) -> bool:
        """Whether the live tables are what the caller wants, or have been trained on from it."""
        load = SavedLoad(run, saved.id)
        # A process that is restarted, or starts late, runs the script's first lines again.
        is_startup = saved.id not in claim.loaded and not claim.has_trained
        is_repeat = is_startup and (saved.run == run or load in self.loads)
        if load == self._latest:
            # All workers call `load_model`. This call is skipped if another worker has just loaded
            # the same checkpoint, and this one has not pushed since.
            is_repeat |= process not in self._served and last_write <= self._cut.get(process, 0)
            if is_repeat:
                self._served.add(process)
        return is_repeat

    def begin(self, cut: dict[Process, int]) -> None:
        self._latest, self._cut = None, cut

    def complete(self, load: SavedLoad, leader: Process) -> None:
        self._latest, self._served = load, {leader}
        self.extend([load])

    def extend(self, loads: list[SavedLoad]) -> None:
        self.loads = list(dict.fromkeys(self.loads + loads))[-_MAX_REMEMBERED:]

    def export(self) -> HistoryState:
        return HistoryState(self.loads, self._latest, sorted(self._served), list(self._cut.items()))

    def install(self, state: HistoryState) -> None:
        self.loads, self._latest = state.loads, state.latest
        self._served, self._cut = set(state.served), dict(state.cut)
