"""The phases of a save or a load on one shard, and which requests each phase holds back."""

import enum
from collections.abc import Callable
from typing import Any

from fleetps.coordinator.conditions import Call
from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError
from fleetps.protocol.messages import DropOptimizer, Effect, Process, ResetState, Transfer
from fleetps.server.checkpoints import tasks

ITSELF: Process = (-1, b"")  # The owner of a server's own saves, and of its restore.


class Phase(enum.IntEnum):
    """Each phase holds back all that the one before it does."""

    IDLE = enum.auto()
    CLAIMED = enum.auto()  # The transfer has an owner. Nobody begins to set initial values.
    STREAMING = enum.auto()  # A snapshot is written. Writes wait only if they outrun or spoil it.
    HOLDING = enum.auto()  # Writes and rounds wait, unless they bring the shard up to the cut.
    FROZEN = enum.auto()  # Nothing changes the tables, not even the owner's other threads.
    LOADING = enum.auto()  # Reads wait too.
    RESTORING = enum.auto()  # The server has just started. Requests are dropped, and come again.
    FAILED = enum.auto()  # The tables are half loaded, so every request is refused for good.


_NEXT = {
    Phase.IDLE: {Phase.CLAIMED, Phase.RESTORING},
    Phase.CLAIMED: {Phase.IDLE, Phase.HOLDING},
    Phase.STREAMING: {Phase.IDLE, Phase.CLAIMED},
    Phase.HOLDING: {Phase.IDLE, Phase.CLAIMED, Phase.FROZEN},
    Phase.FROZEN: {Phase.IDLE, Phase.CLAIMED, Phase.STREAMING, Phase.LOADING},
    Phase.LOADING: {Phase.CLAIMED, Phase.FAILED},
    Phase.RESTORING: {Phase.IDLE, Phase.FAILED},
    Phase.FAILED: set(),
}


class WriteFence:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self.phase = Phase.IDLE
        self.owner: Process | None = None
        self.cut: dict[Process, int] = {}  # While holding, each may run its writes up to this seq.
        self.holds_writes = self.is_frozen = self.holds_reads = False
        self.holds_waits = False  # Ending a wait may close a sync round, which is a write.
        self._failure = ""
        self._is_save_behind: Callable[[], bool] | None = None  # It is set only while streaming.

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase and phase not in _NEXT[self.phase]:
            raise RuntimeError(f"a checkpoint cannot go from {self.phase.name} to {phase.name}")
        self.phase, self.cut, self._is_save_behind = phase, {}, None
        self.owner = None if phase in (Phase.IDLE, Phase.FAILED) else self.owner
        self._registry.is_paused = phase >= Phase.CLAIMED
        self.holds_writes = self.holds_waits = phase >= Phase.HOLDING
        self.is_frozen = phase >= Phase.FROZEN
        self.holds_reads = phase >= Phase.LOADING

    def stream(self, is_save_behind: Callable[[], bool]) -> None:
        self.enter(Phase.STREAMING)
        self._is_save_behind = is_save_behind

    def claim(self, process: Process) -> tasks.Task[None]:
        """Waits until no other transfer is under way."""
        while self.owner not in (None, process):
            yield tasks.LATER
        if self.owner is None:
            self.enter(Phase.CLAIMED)
            self.owner = process

    def fail(self, error: Exception) -> None:
        self.enter(Phase.FAILED)
        self._failure = self._failure or str(error)

    def drops_requests(self) -> bool:
        """Whether the shard cannot take requests yet. Raises if it never will."""
        if self.phase is Phase.FAILED:
            raise CheckpointError(self._failure)
        return self.phase is Phase.RESTORING

    def holds(self, call: Call[Any]) -> bool:
        effect = call.request.effect
        if self._is_save_behind and effect is Effect.WRITE:
            return isinstance(call.request, ResetState | DropOptimizer) or self._is_save_behind()
        if not self.holds_writes or effect is Effect.JOIN:
            return False
        if not self.holds_reads and effect is Effect.READ:
            return False
        # The owner's other threads may write until `Save` or `Load` freezes the tables. Every shard
        # runs the owner's requests in one order, so all have the same writes by then.
        if call.process == self.owner and not self.holds_reads:
            return self.is_frozen and not isinstance(call.request, Transfer)
        return call.seq > self.cut.get(call.process, 0)
