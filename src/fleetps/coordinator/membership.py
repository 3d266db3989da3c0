"""Who the job's workers are, which of them run, and whether a join begins another launch."""

import enum
import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fleetps.errors import ConfigurationError
from fleetps.protocol.limits import MAX_WORKERS
from fleetps.protocol.messages import Join, Process, Restart, Resume, Stats

GRACE_S = 2.0  # A worker whose connection comes back within this time was never away.
RESUME_S = 10.0  # Once one worker has resumed on a restarted server, the others get this long.
# A killed worker has rejoined after the rest stopped. They get this long to come back too, before
# it is decided that this is not a new launch.
RELAUNCH_S = 30.0
_PING_INTERVAL_S = 1.0
_MAX_NAMED = 8  # One message names at most this many workers.


class State(enum.Enum):
    EXPECTED = enum.auto()  # It has not joined yet, and is waited for like one that runs.
    RUNNING = enum.auto()
    STOPPED = enum.auto()
    FAILED = enum.auto()  # It left on an exception.
    LOST = enum.auto()  # Its connection closed without a word. It runs again once it is heard.


@dataclass
class Member:
    state: State = State.EXPECTED
    incarnation: bytes = b""
    peer: bytes = b""
    # torchrun's node and its name for this start. Names can be compared only within one node.
    attempt: tuple[int, str] | None = None
    requested_at: float = 0.0
    contact_at: float = 0.0  # Probes count here too.
    pinged_at: float = 0.0
    is_outdated: bool = False  # Its process is from before the job began anew.
    barriers_passed: int = 0  # Collectives count too.
    first_barrier: int | None = None  # So many had been passed when its process joined.
    clock: int = 0  # Its own count of its steps, as of its last push.
    staleness: float = 0.0
    stats: Stats | None = None
    restart: Restart | None = None  # If it has resumed, this says what the shard had lost.

    @property
    def has_joined(self) -> bool:
        """A worker that was given up without ever coming has a state, but no process."""
        return self.state is not State.EXPECTED and bool(self.incarnation)

    @property
    def tag(self) -> int:
        """Its incarnation, as a number."""
        return int.from_bytes(self.incarnation[:7], "little")


class MembershipState(NamedTuple):
    members: list[Member]
    run: str
    interrupted: tuple[str, set[int]]
    replaced: list[Process]
    doubted: dict[int, State]
    is_in_doubt: bool


class Membership:
    def __init__(self) -> None:
        self.members: list[Member] = []
        # The workers that run or are yet to join. Replace this set, and never mutate it: waits
        # detect a membership change by its identity.
        self.awaited: set[int] = set()
        self.run = ""  # Names one launch of a job, through every restart of its workers.
        # After a restore from an own save, this has the saved run and the workers that ran in it.
        self.interrupted: tuple[str, set[int]] = "", set()
        self.unreachable: dict[bytes, float] = {}  # When sends to each such peer began to fail.
        self._replaced: deque[Process] = deque(maxlen=MAX_WORKERS)
        # These expected workers may never come. At the deadline each gets the state given here.
        self._doubted: dict[int, State] = {}
        self._doubt_until: float | None = None
        self._lenient_until = -math.inf  # Workers may not know yet that the shard is here.

    def export(self) -> MembershipState:
        doubt = self._doubted, self._doubt_until is not None
        return MembershipState(self.members, self.run, self.interrupted, [*self._replaced], *doubt)

    def install(self, state: MembershipState, now: float) -> None:
        """Goes on from another server's membership, whose times mean nothing here."""
        self.members, self.run, self.interrupted, replaced, self._doubted, is_in_doubt = state
        self._replaced += replaced
        self._lenient_until = now + RESUME_S
        self._doubt_until = self._lenient_until if is_in_doubt else None
        self.awaited = set(self.having(State.EXPECTED, State.RUNNING))
        for member in self.members:
            member.requested_at = member.contact_at = member.pinged_at = now

    def find(self, process: Process) -> Member | None:
        worker, incarnation = process
        member = self.members[worker] if 0 <= worker < len(self.members) else None
        return member if member and member.incarnation == incarnation else None

    def runs(self, process: Process) -> bool:
        member = self.find(process)
        return member is not None and member.state is State.RUNNING

    def may_resume(self, worker: int) -> bool:
        """Whether a restarted server still expects to hear from that worker's process."""
        return self._doubted.get(worker) is State.LOST

    def set_state(self, worker: int, state: State) -> None:
        self.members[worker].state = state
        self.awaited = set(self.having(State.EXPECTED, State.RUNNING))

    def having(self, *states: State) -> list[int]:
        return [index for index, member in enumerate(self.members) if member.state in states]

    def note_contact(self, process: Process, peer: bytes, now: float) -> Member | None:
        """Returns the sender of a message, or None for a process that has not joined here."""
        if (member := self.find(process)) is None:
            if process in self._replaced:
                raise _replaced_error(process[0])
            return None
        if member.state in (State.LOST, State.EXPECTED):  # It was only cut off.
            member.is_outdated &= member.attempt is not None
            self._doubted.pop(process[0], None)
            self.set_state(process[0], State.RUNNING)
        member.peer, member.pinged_at, member.contact_at = peer, now, now
        self.unreachable.pop(peer, None)
        return member

    def join(self, process: Process, peer: bytes, join: Join, now: float) -> Member:
        """Admits a worker's new process."""
        worker, attempt = process[0], join.attempt
        is_resized = self._resize(worker, join.worker_num, may_evict=attempt is not None)
        begins_anew = self._begins_anew(self.members[worker], attempt)
        before = {index: member.state for index, member in enumerate(self.members)}
        spares_other_nodes = join.restarts_alone and join.job == self.run
        for member in self.members:
            is_elsewhere = attempt and member.attempt and member.attempt[0] != attempt[0]
            restarts = begins_anew and not (spares_other_nodes and is_elsewhere)
            member.is_outdated |= restarts
            # torchrun never carries on without a dead rank, so that rank is on its way back.
            has_died = member.state in (State.FAILED, State.LOST)
            if (restarts and member.state is not State.RUNNING) or (attempt and has_died):
                member.state = State.EXPECTED
        # A worker that was killed comes back to the same run, maybe after the rest has ended.
        was_killed = not attempt and before[worker] in (State.RUNNING, State.LOST)
        is_relaunch = (begins_anew and not was_killed) or self._doubted.get(worker) is State.STOPPED
        self.run = self._run_of(process, join, is_relaunch or is_resized)[:64]
        if begins_anew or is_relaunch:
            self._doubted, self._doubt_until = {}, None
        if begins_anew and was_killed and State.STOPPED in before.values():
            self._doubted, self._doubt_until = before, now + RELAUNCH_S
        return self._admit(process, peer, join, now)

    def resume(self, process: Process, peer: bytes, resume: Resume, now: float) -> Member:
        """Admits a process that had joined this server before the server was restarted."""
        self._resize(process[0], resume.join.worker_num, may_evict=False)
        if self.members[process[0]].incarnation:
            raise _replaced_error(process[0])
        self.run = resume.run[:64]
        if self._doubt_until is None:  # Some workers may have ended while this server was away.
            self._doubted = dict.fromkeys(self.having(State.EXPECTED), State.LOST)
            self._doubt_until = now + RESUME_S
        return self._admit(process, peer, resume.join, now)

    def _admit(self, process: Process, peer: bytes, join: Join, now: float) -> Member:
        worker, incarnation = process
        if earlier := self.members[worker].incarnation:
            self._replaced.append((worker, earlier))
        member = Member(State.RUNNING, incarnation, peer, join.attempt, now, now, now)
        self.members[worker] = member
        self._doubted.pop(worker, None)
        self.set_state(worker, State.RUNNING)
        return member

    def _resize(self, worker: int, worker_num: int, may_evict: bool) -> bool:
        """Starts afresh if the job has another number of workers, and returns whether it did."""
        if not 0 <= worker < worker_num:
            raise ValueError(f"there is no worker {worker} of {worker_num}")
        if worker_num == len(self.members):
            return False
        if (running := self.having(State.RUNNING)) and not may_evict:
            raise ConfigurationError(
                f"worker {worker} counts {worker_num} workers, but worker {running[0]} runs in "
                f"a job of {len(self.members)}. Give all workers the same WORLD_SIZE or "
                "PADDLE_TRAINERS_NUM, and each job its own servers."
            )
        self._replaced += [(w, m.incarnation) for w, m in enumerate(self.members) if m.incarnation]
        self.members, self._doubted = [Member() for _ in range(worker_num)], {}
        return True

    def _begins_anew(self, earlier: Member, attempt: tuple[int, str] | None) -> bool:
        """Whether a join is the first of another start of the job, in which all count again.

        Without torchrun, a worker that returns begins a new start only if no other is running.
        Under torchrun any return does, and so does a new attempt name on a known node.
        """
        returns = earlier.state is not State.EXPECTED and not earlier.is_outdated
        if attempt is None:
            others = (member for member in self.members if member is not earlier)
            return returns and all(member.state is not State.RUNNING for member in others)
        current = (m.attempt for m in self.members if m.attempt and not m.is_outdated)
        return returns or any(node == attempt[0] and name != attempt[1] for node, name in current)

    def _run_of(self, process: Process, join: Join, seems_new: bool) -> str:
        if join.job:  # The launcher knows, so nothing need be guessed.
            return join.job
        if self.run and (join.is_restart or not seems_new):
            return self.run
        run, were_running = self.interrupted
        may_go_on = not self.run and (join.is_restart or not join.attempt)
        return run if may_go_on and process[0] in were_running else process[1].hex()

    def tick(self, now: float) -> Iterator[bytes]:
        """Gives absent workers up, and yields the peers to ping."""
        for peer, since in list(self.unreachable.items()):
            if now - since >= GRACE_S and now >= self._lenient_until:
                del self.unreachable[peer]
                self.lose(peer)
        if self._doubt_until is not None and now >= self._doubt_until:
            for worker, state in self._doubted.items():
                self.members[worker].state, self.members[worker].is_outdated = state, False
            self._doubted, self._doubt_until = {}, None
            self.awaited = set(self.having(State.EXPECTED, State.RUNNING))
        for member in self.members:
            is_due = now - member.pinged_at >= _PING_INTERVAL_S or member.peer in self.unreachable
            if member.state is State.RUNNING and is_due:
                member.pinged_at = now
                yield member.peer

    def lose(self, peer: bytes) -> None:
        for worker, member in enumerate(self.members):
            if member.peer == peer and member.state is State.RUNNING:
                self.set_state(worker, State.EXPECTED if member.is_outdated else State.LOST)

    def ping_at_once(self) -> None:
        for member in self.members:
            member.pinged_at = -math.inf

    def name_awaited(self, workers: Collection[int], now: float) -> str:
        """Gives text such as 'worker 3 (last heard 12 s ago), worker 5 (has not joined)'."""
        names = [
            f"worker {worker} (last heard {now - self.members[worker].requested_at:.0f} s ago)"
            if self.members[worker].has_joined
            else f"worker {worker} (has not joined)"
            for worker in sorted(workers)[:_MAX_NAMED]
        ]
        more = len(workers) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "")


def _replaced_error(worker: int) -> ConfigurationError:
    return ConfigurationError(
        f"another process has joined as worker {worker}. Give each process its own RANK "
        "or PADDLE_TRAINER_ID, and each job its own servers."
    )
