"""What each request does on a shard, once the dispatcher has let it run."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from fleetps.coordinator.collectives import Barrier
from fleetps.coordinator.conditions import Call, WaitCondition
from fleetps.coordinator.membership import Member, State
from fleetps.coordinator.registry import ModelRegistry
from fleetps.protocol import messages as m
from fleetps.server.checkpoints.autosave import Autosave
from fleetps.server.consistency import POLICIES, Policy
from fleetps.server.waiting import ParkedRequests
from fleetps.storage import sparse
from fleetps.storage.deltas import DeltaReader
from fleetps.storage.mutations import AddSparse, ApplyPush, SetPosition
from fleetps.storage.shard import Shard

Outcome = m.Reply | WaitCondition


class Handlers:
    def __init__(
        self, shard: Shard, registry: ModelRegistry, waits: ParkedRequests, autosave: Autosave
    ) -> None:
        self._shard, self._registry, self._waits, self._autosave = shard, registry, waits, autosave
        self._membership = registry.membership
        self._deltas = DeltaReader(shard)
        self.barrier = Barrier(self._membership, shard, self._progress)
        self.policies: dict[str, Policy] = {}  # By optimizer.
        self._handlers: dict[type, Callable[[Call[Any]], Outcome]] = {
            m.Join: self._welcome,
            m.Leave: self._leave,
            m.CountTables: lambda call: m.Number(shard.table_count),
            m.OpenTable: lambda call: shard.apply(AddSparse(call.request.key, call.request.spec)),
            m.TrackChanges: self._track_changes,
            m.Declare: registry.declare,
            m.Create: lambda call: self._create(call.process, call.request),
            m.Ready: self._ready,
            m.DropOptimizer: self._drop_optimizer,
            m.Lookup: self._lookup,
            m.Refresh: self._refresh,
            m.Update: self._update,
            m.Step: self._step,
            m.Meet: self._meet,
            m.ReadDense: self._read_dense,
            m.Scan: lambda call: shard.scan(call.request),
            m.ReadChanged: lambda call: shard.read_changed(call.request),
            m.ReadDelta: lambda call: self._deltas.read(call.request),
            m.Contains: self._contains,
            m.Describe: lambda call: shard.describe(call.request.key),
            m.WriteDense: self._edit,
            m.WriteRows: self._edit,
            m.RenormRows: self._edit,
            m.ResetState: self._edit,
            m.SetSteps: self._edit,
            m.Shrink: lambda call: shard.apply(call.request),
            m.ReadPositions: lambda call: m.Positions(dict(shard.positions)),
            m.SetPosition: self._set_position,
            m.ReadWorkerState: lambda call: m.Files(registry.worker_state),
        }

    def run(self, call: Call[Any]) -> Outcome:
        """Returns the reply, or the condition that the call must wait for."""
        return self._handlers[type(call.request)](call)

    def repeat(self, call: Call[Any]) -> Outcome:
        """Answers a request that has had its effect already, and whose reply was not kept."""
        request, member = call.request, self._membership.members[call.worker]
        if type(request) is m.Step:
            policy = self._policy_for(call)
            return policy.repeat(call) or policy
        if type(request) is m.Update:
            return self._shard.read(request.pull, call, m.Pushed())
        if type(request) is m.Meet:
            self.barrier.arrive(member, request)
            self.barrier.resume(member, member.barriers_passed + 1)
            return self.barrier.answer_late({call.worker: call})[call.worker]
        if type(request) is m.Shrink:
            return m.Number(0)
        return m.Reply() if request.effect is m.Effect.WRITE else self.run(call)

    def join(self, process: m.Process, peer: bytes, join: m.Join, now: float) -> Member:
        member = self._membership.join(process, peer, join, now)
        member.barriers_passed = member.first_barrier = self.barrier.passed
        return member

    def resume(self, peer: bytes, probe: m.Probe, resume: m.Resume, now: float) -> Member:
        """Takes in a process that had joined before this server was restarted."""
        shard, counts = self._shard, resume.counts or m.Counts()
        if (restored := self._autosave.restored) is None:
            shard.has_lost_tables |= shard.table_count == 0
            raise shard.lost_tables_error()
        restart = restored.compare(counts, probe.number)
        for request in resume.setup:
            if isinstance(request, m.Create):
                self._registry.resume(probe.process, request)
                self.add_policy(request.declaration.optimizer, request.declaration.consistency)
            elif isinstance(request, m.OpenTable):
                shard.apply(AddSparse(request.key, request.spec))
            else:
                shard.track_changes(request.key, probe.worker, has_missed_some=True)
        for key, progress in resume.progress.items():
            if policy := self.policies.get(key):  # Lost steps count, so no schedule goes back.
                policy.global_step = max(policy.global_step, progress.global_step)
                policy.floor = max(policy.floor, progress.floor)
        shard.counts = replace(shard.counts, loads=max(shard.counts.loads, counts.loads))
        member = self._membership.resume(probe.process, peer, resume, now)
        member.restart = restart
        self.barrier.resume(member, resume.barriers_passed)
        return member

    def add_policy(self, key: str, consistency: str) -> Policy:
        """A later job may go on in another mode. The coordinator has seen that workers agree."""
        if type(self.policies.get(key)) is not (kind := POLICIES[consistency]):
            steps = self._registry.global_steps
            self.policies[key] = kind(key, self._shard, steps, self._training, consistency)
        return self.policies[key]

    def _welcome(self, call: Call[m.Join]) -> m.Welcome:
        restored, counts = self._autosave.restored, self._shard.counts
        is_ready = any(entry.is_ready for entry in self._registry.entries.values())
        return m.Welcome(
            self._membership.run,
            self.barrier.passed,
            is_blank=self._shard.table_count == 0,
            is_filled=is_ready or counts.updates + counts.edits > 0,
            restored_from=restored.name if restored and restored.is_untrained(counts) else "",
            global_steps=self._registry.own_global_steps() if self._shard.spans else None,
        )

    def _leave(self, call: Call[m.Leave]) -> m.Reply:
        state = State.FAILED if call.request.has_failed else State.STOPPED
        self._membership.set_state(call.worker, state)
        for tracker in self._shard.trackers.values():
            tracker.forget(call.worker)
        return m.Reply()

    def _track_changes(self, call: Call[m.TrackChanges]) -> m.Reply:
        self._shard.track_changes(call.request.key, call.worker)
        return m.Reply()

    def _create(self, process: m.Process, request: m.Create) -> m.Pulled:
        self._registry.create(process, request)
        declaration = request.declaration
        progress = self.add_policy(declaration.optimizer, declaration.consistency).progress()
        updates = self._shard.counts.updates
        return m.Pulled(progress=progress, training=len(self._training()), updates=updates)

    def _ready(self, call: Call[m.Ready]) -> m.Reply:
        self._registry.mark_ready(call.process, call.request.key)
        return m.Reply()

    def _drop_optimizer(self, call: Call[m.DropOptimizer]) -> m.Reply:
        """A worker that was cut off must not drop the optimizer that took the same key since."""
        if call.request.barrier == self.barrier.passed:
            self._registry.drop(call.request.optimizer)
            self.policies.pop(call.request.optimizer, None)
        return m.Reply()

    def _lookup(self, call: Call[m.Lookup] | Call[m.Refresh]) -> m.Pulled:
        self._shard.check_pull(call.request.pull)
        return self._shard.read(call.request.pull, call, m.Pulled())

    def _refresh(self, call: Call[m.Refresh]) -> m.Pulled:
        progress = self.policies[call.request.optimizer].progress()
        return replace(self._lookup(call), progress=progress)

    def _update(self, call: Call[m.Update]) -> m.Pushed:
        self._shard.check(push := call.request.push, pull := call.request.pull)
        return self._shard.read(pull, call, self._shard.apply(ApplyPush(push, pull.dense), call))

    def _step(self, call: Call[m.Step]) -> Outcome:
        policy = self._policy_for(call)
        return policy.step(call) or policy

    def _policy_for(self, call: Call[m.Step]) -> Policy:
        """Checks a step, and notes its worker's progress for `fleetps status`."""
        step, member = call.request, self._membership.members[call.worker]
        self._shard.check(step.push, step.pull)
        policy = self.policies[step.stamp.optimizer]
        member.clock, member.stats = step.stamp.clock, step.stats or member.stats
        member.staleness = max(0.0, policy.global_step - step.stamp.seen)
        return policy

    def _meet(self, call: Call[m.Meet]) -> Barrier:
        self._shard.check_pull(call.request.pull)
        self.barrier.arrive(self._membership.members[call.worker], call.request)
        return self.barrier

    def _read_dense(self, call: Call[m.ReadDense]) -> m.Values:
        return m.Values(self._shard.dense[call.request.key].read(call.request.column))

    def _contains(self, call: Call[m.Contains]) -> m.Flags:
        table = self._shard.sparse[call.request.key]
        return m.Flags(sparse.contains(table, call.request.ids).tobytes())

    def _set_position(self, call: Call[m.SetPosition]) -> m.Reply:
        return self._shard.apply(SetPosition(call.worker, call.request.position))

    def _edit(self, call: Call[Any]) -> m.Reply:
        self._registry.check_edit(call.process, call.request.key)
        reply: m.Reply = self._shard.apply(call.request, call)
        return reply

    def _training(self) -> set[int]:
        return self._membership.awaited - self._waits.waiting_for(self.barrier).keys()

    def _progress(self, all_have_met: bool) -> dict[str, m.Progress]:
        progress: dict[str, m.Progress] = {}
        for policy in self.policies.values():
            if all_have_met:
                policy.level()
            progress |= policy.progress()
        return progress
