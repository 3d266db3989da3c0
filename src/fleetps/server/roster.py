"""Who the job's workers are, which of them run, and which request each must send next."""

import enum
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fleetps.errors import ConfigurationError, FleetError, ServerUnavailableError
from fleetps.wire.codec import Message
from fleetps.wire.protocol import MAX_WORKERS

_MIN_PROBE_INTERVAL_S = 1.0


class State(enum.Enum):
    EXPECTED = enum.auto()  # Has not joined yet. It is waited for, like one that runs.
    RUNNING = enum.auto()
    STOPPED = enum.auto()
    FAILED = enum.auto()  # Left on an exception.
    LOST = enum.auto()  # Its connection closed without a word.


class Attempt(NamedTuple):
    """One start of the workers by torchrun. Names can be compared only within a node."""

    node: int
    name: str


@dataclass
class Member:
    state: State = State.EXPECTED
    incarnation: bytes = b""
    peer: bytes = b""
    attempt: Attempt | None = None
    seq: int = 0
    heard_at: float = 0.0
    probed_at: float = 0.0
    outdated: bool = False  # Its process is from before the job began anew.


class Roster:
    def __init__(self) -> None:
        self.members: list[Member] = []
        # Those that run or are yet to join. Any change of a member makes it a new object.
        self.awaited: set[int] = set()

    def runs(self, worker: int, incarnation: bytes) -> bool:
        member = self.members[worker] if worker < len(self.members) else Member()
        return member.state is State.RUNNING and member.incarnation == incarnation

    def set_state(self, worker: int, state: State) -> None:
        self.members[worker].state = state
        self.awaited = set(self.having(State.EXPECTED, State.RUNNING))

    def having(self, *states: State) -> list[int]:
        return [index for index, member in enumerate(self.members) if member.state in states]

    def join(self, peer: bytes, request: Message, now: float) -> None:
        """Admits a worker's new process."""
        worker, worker_num = request["worker"], request["worker_num"]
        attempt = request["attempt"] and Attempt(*request["attempt"])
        if not 0 <= worker < worker_num <= MAX_WORKERS:
            raise ValueError(f"there is no worker {worker} of {worker_num}")
        if worker_num != len(self.members):
            if (running := self.having(State.RUNNING)) and not attempt:
                raise ConfigurationError(
                    f"worker {worker} counts {worker_num} workers, but worker {running[0]} runs in "
                    f"a job of {len(self.members)}. Give all workers the same WORLD_SIZE or "
                    "PADDLE_TRAINERS_NUM, and each job its own servers."
                )
            self.members = [Member() for _ in range(worker_num)]
        anew = self._begins_anew(self.members[worker], attempt)
        for member in self.members:
            member.outdated |= anew
            # torchrun never carries on without a dead rank, so that one is on its way back.
            died = member.state in (State.FAILED, State.LOST)
            if (anew and member.state is not State.RUNNING) or (attempt and died):
                member.state = State.EXPECTED
        incarnation = request["incarnation"]
        self.members[worker] = Member(State.RUNNING, incarnation, peer, attempt, 1, now, now)
        self.set_state(worker, State.RUNNING)

    def _begins_anew(self, before: Member, attempt: Attempt | None) -> bool:
        """Whether a join is the first of another run of the job, in which all count again."""
        returns = before.state is not State.EXPECTED and not before.outdated
        if attempt is None:  # While others run, it is one worker that comes back.
            return returns and all(
                m is before or m.state is not State.RUNNING for m in self.members
            )
        return returns or any(
            m.attempt and m.attempt.node == attempt.node and m.attempt != attempt and not m.outdated
            for m in self.members
        )

    def admit(self, peer: bytes, request: Message, now: float) -> None:
        """Counts a request, or raises if it is not the next one of a known process."""
        worker = request["worker"]
        if not (0 <= worker < len(self.members) and self.members[worker].incarnation):
            raise ServerUnavailableError(
                f"this server does not know worker {worker}: it was restarted and has lost its "
                "tables, or another job took it over. Start the job again."
            )
        member = self.members[worker]
        if request["incarnation"] != member.incarnation:
            raise ConfigurationError(
                f"another process has joined as worker {worker}. Give each process its own RANK "
                "or PADDLE_TRAINER_ID, and each job its own servers."
            )
        if request["seq"] <= member.seq:
            raise FleetError(f"request {request['seq']} of worker {worker} came twice.")
        if request["seq"] > member.seq + 1:
            raise ServerUnavailableError(
                f"request {member.seq + 1} of worker {worker} never arrived, because the "
                "connection broke. Nothing after it was applied here. Start the worker again."
            )
        if member.state is not State.RUNNING:
            self.set_state(worker, State.RUNNING)
        member.peer, member.seq = peer, request["seq"]
        member.heard_at = member.probed_at = now

    def lose(self, peer: bytes) -> None:
        for worker, member in enumerate(self.members):
            if member.peer == peer and member.state is State.RUNNING:
                self.set_state(worker, State.EXPECTED if member.outdated else State.LOST)

    def due_probes(self, now: float) -> Iterator[bytes]:
        """The quiet workers to send something to: only a send reveals a closed connection."""
        for member in self.members:
            # Ever more seldom, so that probes cannot pile up at a worker that is not reading.
            interval_s = max(_MIN_PROBE_INTERVAL_S, (now - member.heard_at) / 20)
            if member.state is State.RUNNING and now - member.probed_at >= interval_s:
                member.probed_at = now
                yield member.peer

    def probe_at_once(self) -> None:
        for member in self.members:
            member.probed_at = -math.inf

    def name_awaited(self, workers: Collection[int], now: float) -> str:
        """Such as 'worker 3 (last heard 12 s ago), worker 5 (has not joined)'."""
        names = [
            f"worker {worker} (has not joined)"
            if self.members[worker].state is State.EXPECTED
            else f"worker {worker} (last heard {now - self.members[worker].heard_at:.0f} s ago)"
            for worker in sorted(workers)[:8]
        ]
        return ", ".join(names) + (f" and {len(workers) - 8} more" if len(workers) > 8 else "")
