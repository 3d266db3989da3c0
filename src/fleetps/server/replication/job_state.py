"""What a shard knows of its job beside its tables, in the form in which a backup keeps it.

A request that waits is no part of it, since its worker sends it again to the next primary.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fleetps.coordinator.load_history import HistoryState
from fleetps.coordinator.membership import MembershipState
from fleetps.coordinator.registry import RegistrationState
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.protocol.specs import Bytes
from fleetps.server.checkpoints.autosave import Restored
from fleetps.server.checkpoints.fence import ITSELF, Phase
from fleetps.server.dispatcher import Dispatcher
from fleetps.server.session import Session, Sessions
from fleetps.storage.changes import ChangeTracker
from fleetps.storage.shard import Shard

_WORKER_STATE = "worker state "  # A section of this name and a file's name holds that file.


class _Rest(msgspec.Struct):
    barriers_passed: int
    policies: dict[str, str]  # Each optimizer's consistency.
    tracked: list[str]
    history: HistoryState
    leader: m.Process | None  # It has claimed a save or a load, and has yet to release it.
    worker_files: list[str]
    restored: Restored | None


class SectionWriter:
    """Gives the parts of the job's state that have changed since it was last asked."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._sent: dict[str, bytes] = {}
        self._worker_state: m.WorkerState | None = None

    def take(self) -> dict[str, Bytes]:
        dispatcher, registry = self._dispatcher, self._dispatcher.registry
        handlers, checkpoints = dispatcher.handlers, dispatcher.checkpoints
        parts = {
            "membership": dispatcher.membership.export(),
            "registry": {key: entry.export() for key, entry in registry.entries.items()},
            "rest": _Rest(
                handlers.barrier.passed,
                {key: policy.consistency for key, policy in handlers.policies.items()},
                list(dispatcher.shard.trackers),
                checkpoints.history.export(),
                None if checkpoints.fence.owner == ITSELF else checkpoints.fence.owner,
                list(registry.worker_state),
                checkpoints.autosave.restored,
            ),
        }
        encoded = {name: msgspec.msgpack.encode(part) for name, part in parts.items()}
        changed = (name for name, data in encoded.items() if data != self._sent.get(name))
        sections = {name: np.frombuffer(encoded[name], np.uint8) for name in changed}
        if registry.worker_state is not self._worker_state:
            sections |= {_WORKER_STATE + name: file for name, file in registry.worker_state.items()}
        self._sent, self._worker_state = encoded, registry.worker_state
        return sections


def marks_of(dispatcher: Dispatcher, worker: int, seqs: Iterable[int]) -> r.SessionMarks:
    """The worker's session, with the responses to those of its requests."""
    session = dispatcher.sessions[worker]
    policies = dispatcher.handlers.policies.items()
    return r.SessionMarks(
        session.process,
        dispatcher.waits.applied_through(session),
        session.acked,
        session.written,
        session.last_change,
        session.in_checkpoint,
        {key: policy.clocks[worker] for key, policy in policies if worker in policy.clocks},
        [_without_values(session.responses[seq][0]) for seq in seqs if seq in session.responses],
    )


def progress_of(dispatcher: Dispatcher) -> dict[str, tuple[float, int]]:
    policies, steps = dispatcher.handlers.policies, dispatcher.registry.global_steps
    return {
        key: (step, policies[key].floor if key in policies else 0) for key, step in steps.items()
    }


def whole_entry(dispatcher: Dispatcher) -> r.Entry:
    """An entry that changes no table, and gives a new backup all of the job's state."""
    sessions = [marks_of(dispatcher, w, s.responses) for w, s in dispatcher.sessions.items()]
    sections, counts = SectionWriter(dispatcher).take(), dispatcher.shard.counts
    return r.Entry([], sessions, progress_of(dispatcher), sections, counts, None)


def _without_values(response: m.Response) -> r.KeptResponse:
    if not isinstance(reply := response.reply, m.Pushed | m.Met):
        return r.KeptResponse(response, [])
    # After a barrier another worker may push at once, and all must leave it with equal weights.
    dense = list(reply.dense) if isinstance(reply, m.Met) else []
    bare = replace(reply, dense={}, rows=[], changes={})
    return r.KeptResponse(replace(response, reply=bare), dense)


class JobState:
    """It is only stored until the backup takes over, so following a step costs little."""

    def __init__(self) -> None:
        self._sections: dict[str, Bytes] = {}
        self._sessions: Sessions = {}
        self._clocks: dict[int, dict[str, int]] = {}
        self._progress: dict[str, tuple[float, int]] = {}

    def follow(self, entry: r.Entry, shard: Shard) -> None:
        """Takes up an entry whose changes the shard has made."""
        self._sections |= entry.sections
        self._progress, dense = entry.progress, dict[str, Any]()
        for marks in entry.sessions:
            worker = marks.process[0]
            session = self._sessions.get(worker)
            if session is None or session.process != marks.process:
                session = self._sessions[worker] = Session(marks.process, marks.in_checkpoint)
            session.written, session.last_change = marks.written, marks.last_change
            session.received, self._clocks[worker] = marks.done, marks.clocks
            for kept in marks.responses:
                response, reply = kept.response, kept.response.reply
                if kept.dense and isinstance(reply, m.Met):
                    keys = [key for key in kept.dense if key in shard.dense]
                    dense |= {key: shard.dense[key].pull() for key in keys if key not in dense}
                    with_dense = replace(reply, dense={key: dense[key] for key in keys})
                    response = replace(response, reply=with_dense)
                session.record(response.seq or 0, response, isinstance(reply, m.Pushed | m.Met))
            session.acknowledge(marks.acked)

    def read_membership(self) -> MembershipState | None:
        return self._read("membership", MembershipState) if self._sections else None

    def install(self, dispatcher: Dispatcher, now: float) -> None:
        """Makes a new dispatcher over the backup's tables go on where the primary ended."""
        if (membership := self.read_membership()) is None:
            return
        rest: _Rest = self._read("rest", _Rest)
        registry, handlers = dispatcher.registry, dispatcher.handlers
        dispatcher.membership.install(membership, now)
        for key, state in self._read("registry", dict[str, RegistrationState]).items():
            registry.add(key, state.parameters, state.author).install(state)
        registry.worker_state = {f: self._sections[_WORKER_STATE + f] for f in rest.worker_files}
        registry.global_steps |= {key: step for key, (step, _) in self._progress.items()}
        dispatcher.sessions |= self._sessions
        handlers.barrier.passed = rest.barriers_passed
        for key, consistency in rest.policies.items():
            policy = handlers.add_policy(key, consistency)
            policy.floor = self._progress.get(key, (0, 0))[1]
            policy.clocks = {w: clocks[key] for w, clocks in self._clocks.items() if key in clocks}
        # A geo worker that a tracker does not know is sent every row once.
        dispatcher.shard.trackers = {key: ChangeTracker() for key in rest.tracked}
        dispatcher.checkpoints.history.install(rest.history)
        dispatcher.checkpoints.autosave.restored = rest.restored
        if rest.leader:
            dispatcher.checkpoints.fence.enter(Phase.CLAIMED)
            dispatcher.checkpoints.fence.owner = rest.leader

    def _read(self, section: str, kind: Any) -> Any:
        return msgspec.msgpack.decode(self._sections[section].data, type=kind)
