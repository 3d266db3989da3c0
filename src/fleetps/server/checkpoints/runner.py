"""Runs a shard's saves and loads a piece at a time, and gives up on those that cannot end."""

import logging
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from fleetps.coordinator.conditions import Call
from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError, FleetError
from fleetps.formats import folder
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.messages import Failure, Process, Reply
from fleetps.server.checkpoints import tasks
from fleetps.server.checkpoints.autosave import Autosave
from fleetps.server.checkpoints.fence import ITSELF, Phase
from fleetps.server.checkpoints.transfers import Transfers
from fleetps.server.options import Options
from fleetps.server.session import Sessions
from fleetps.server.waiting import Answer, ParkedRequests
from fleetps.storage.shard import Shard

log = logging.getLogger(__name__)

_POLL_S = 0.001


@dataclass
class _Running:
    task: tasks.Task[Reply]
    call: Call[Any] | None = None  # The server's own tasks have none.
    pause: tasks.Pause = None

    @property
    def is_asleep(self) -> bool:
        return isinstance(self.pause, Future) and not self.pause.done()


class CheckpointRunner:
    def __init__(
        self,
        shard: Shard,
        registry: ModelRegistry,
        sessions: Sessions,
        waits: ParkedRequests,
        options: Options,
        files: Executor,
        may_restore: bool,
    ) -> None:
        self._transfers = Transfers(shard, registry, sessions, waits, options, files)
        self.fence, self.history = self._transfers.fence, self._transfers.history
        self.autosave = Autosave(self._transfers, has_taken_over=not may_restore)
        self.own_failure: FleetError | None = None  # That of its last restore or own save.
        self._membership = registry.membership
        self._running: dict[Process, _Running] = {}
        self._progressed_at: float | None = None
        self._is_ending = self._is_finishing = False  # The second begins with its last save.
        self.is_paused = False  # Another server may have the shard by now, and so its files too.
        if may_restore and (candidates := self.autosave.find_restorable()):
            self.fence.enter(Phase.RESTORING)
            self._running[ITSELF] = _Running(self.autosave.restore(candidates))

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def activity(self) -> str:
        return str(self._transfers.progress)

    @property
    def idle_s(self) -> float:
        """How long the next call of `work` can wait."""
        waits = (each.is_asleep or each.pause is tasks.LATER for each in self._running.values())
        return _POLL_S if self._stands_still or all(waits) else 0

    @property
    def _stands_still(self) -> bool:
        return self.is_paused and not self._is_ending

    def call_of(self, worker: int) -> Call[Any] | None:
        """The request of that worker's current process that is being worked on."""
        calls = (each.call for each in self._running.values() if each.call)
        current = (call for call in calls if self._membership.find(call.process))
        return next((call for call in current if call.worker == worker), None)

    def begin(self, call: Call[Any], now: float) -> list[Answer]:
        """A stage takes its first step here, so its phase holds for the very next request."""
        cause = "its worker stopped waiting for it"  # Ctrl-C cut the earlier stage's wait short.
        answers = self._stop(call.process, self._given_up(cause))
        self._running[call.process] = _Running(self._transfers.start(call), call)
        self._progressed_at = now
        return answers + self._advance(call.process, now)

    def work(self, now: float) -> list[Answer]:
        if self._stands_still:
            return []
        awake = [process for process, running in self._running.items() if not running.is_asleep]
        return [answer for process in awake for answer in self._advance(process, now)]

    def tick(self, now: float) -> list[Answer]:
        processes = sorted({*self._running, *filter(None, [self.fence.owner])})
        if self._progressed_at is None or not processes:
            self._progressed_at = now
        answers = []
        if now - self._progressed_at > PEER_TIMEOUT_S:
            cause = f"it made no progress for {PEER_TIMEOUT_S:.0f} s. Check the disk"
            answers = self._give_up(processes, cause)
        elif not self.fence.holds_reads:  # Half a load would be worse than one that nobody awaits.
            gone = [p for p in processes if p != ITSELF and not self._membership.runs(p)]
            cause = "its worker was cut off from this server. Make the call again"
            answers = self._give_up(gone, cause)
        may_save = not (processes or self._is_finishing) and self.fence.phase is Phase.IDLE
        if self.autosave.is_due(now, is_saving=ITSELF in self._running) and may_save:
            self._running[ITSELF] = _Running(self.autosave.save(is_last=False))
        return answers

    def finish(self) -> bool:
        """Has the last own save made, if the server makes any. Returns whether all is done.

        The workers whose transfers it stops get no reply, and ask the next server instead.
        """
        if not self.autosave.is_on or self.fence.phase >= Phase.RESTORING:
            return True
        self._is_ending = True
        if not self._is_finishing and self.fence.owner != ITSELF and ITSELF in self._running:
            # This own save awaits a worker's, which another shard of this server may have stopped.
            self._running.pop(ITSELF).task.close()
        if not (self._is_finishing or ITSELF in self._running or self.fence.holds_reads):
            self._is_finishing, self.own_failure = True, None
            self._give_up(list(self._running), "the server is stopping")
            self._transfers.abandon()
            if self.autosave.has_news:
                self._running[ITSELF] = _Running(self.autosave.save(is_last=True))
            else:  # No write may come while the server's other shards are still saving.
                for phase in (Phase.CLAIMED, Phase.HOLDING, Phase.FROZEN):
                    self.fence.enter(phase)
                self.fence.owner = ITSELF
        return self._is_finishing and ITSELF not in self._running

    def stop(self) -> None:
        """Ends every task without a word, since another server has taken the shard over."""
        while self._running:
            self._running.popitem()[1].task.close()

    def _advance(self, process: Process, now: float) -> list[Answer]:
        self._transfers.now, running, answers = now, self._running[process], []
        try:
            running.pause = next(running.task)
        except StopIteration as end:
            answers = self._stop(process, end.value)
        except Exception as error:
            answers = self._stop(process, _checkpoint_error(error))
        if running.pause is not tasks.LATER:
            self._progressed_at = now
        return answers

    def _given_up(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.activity} was given up, since {cause}.")

    def _give_up(self, processes: list[Process], cause: str) -> list[Answer]:
        answers = []
        for process in processes:
            error = self._given_up(cause)
            if self.fence.holds_reads:
                self.fence.fail(error)
            answers += self._stop(process, error)
            if process == self.fence.owner:
                self._transfers.abandon()
        return answers

    def _stop(self, process: Process, outcome: Reply | FleetError) -> list[Answer]:
        """Ends the task of that process, if it has one."""
        if (running := self._running.pop(process, None)) is None:
            return []
        running.task.close()
        if running.call:
            reply = outcome if isinstance(outcome, Reply) else Failure.of(outcome)
            return [Answer(running.call, reply)]
        self.own_failure = None if isinstance(outcome, Reply) else outcome
        if self.own_failure:
            log.error("%s", outcome)
            if self.fence.phase is Phase.RESTORING:
                self.fence.fail(self.own_failure)
        return []


def _checkpoint_error(error: Exception) -> FleetError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, OSError):
        return folder.os_error(error)
    return CheckpointError(str(error) if isinstance(error, FleetError) else f"{error!r:.300}.")
