"""The stages of a save and of a load. One worker leads, and sends each stage to the shards.

A save is `ClaimSave`, `Hold`, `Save`, `Commit` and `Release`. A load is `ClaimLoad`, `Check`,
`Hold`, `Load` and `Release`. The claims and the commit go to the coordinator alone, which lets one
transfer go on at a time. The worker repeats `Hold` until all shards stand at one point of the job,
which is called the cut. `Save` takes a snapshot there, and lets writes go on while it is written.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import msgspec

from fleetps.coordinator.conditions import Call
from fleetps.coordinator.load_history import LoadHistory
from fleetps.coordinator.membership import State
from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError
from fleetps.formats import checkpoint, folder
from fleetps.formats.checkpoint import CHECKPOINT, Checkpoint
from fleetps.protocol import messages as m
from fleetps.protocol.placement import COORDINATOR
from fleetps.server.checkpoints import folders, saving, tasks
from fleetps.server.checkpoints.fence import Phase, WriteFence
from fleetps.server.checkpoints.loading import Loader
from fleetps.server.checkpoints.tasks import Task
from fleetps.server.consistency import Sync
from fleetps.server.options import Options
from fleetps.server.session import Sessions
from fleetps.server.waiting import ParkedRequests
from fleetps.storage.shard import Shard
from fleetps.util.locations import Location, is_shared

_CATCH_UP_S = 0.5  # A `Hold` waits this long for missing requests, and then says where it stands.


class Transfers:
    def __init__(
        self,
        shard: Shard,
        registry: ModelRegistry,
        sessions: Sessions,
        waits: ParkedRequests,
        options: Options,
        files: Executor,
    ) -> None:
        self.shard, self.registry, self.sessions = shard, registry, sessions
        self.options, self.files = options, files
        self.fence, self.history = WriteFence(registry), LoadHistory()
        self.progress = tasks.TransferProgress()
        self.now = 0.0  # The runner keeps it up to date.
        self._waits, self._membership = waits, registry.membership
        self._loader: Loader | None = None
        self._unfinished_save: Location | None = None  # The coordinator has it until the commit.
        self._stages: dict[type, Callable[[Any, m.Process], Task[m.Reply]]] = {
            m.ClaimCut: self._claim_cut,
            m.ClaimSave: self._claim_save,
            m.ClaimLoad: self._claim_load,
            m.Check: self._check,
            m.Hold: self._hold,
            m.Save: self._save,
            m.Commit: self._commit,
            m.Load: self._load,
            m.Release: self._release,
        }

    def start(self, call: Call[Any]) -> Task[m.Reply]:
        return self._stages[type(call.request)](call.request, call.process)

    def abandon(self) -> None:
        self._loader = self._unfinished_save = None
        self.progress.begin("a save or a load")
        self.fence.enter(Phase.IDLE)

    def write_shard(self, root: Location, save_id: str, streams: bool = False) -> Task[Checkpoint]:
        """Writes the tables as they are now. Returns the shard's part of the manifest.

        If it `streams` a snapshot of them, writes go on meanwhile. Otherwise they stay frozen.
        """
        self.fence.enter(Phase.FROZEN)
        self.progress.begin(f"the save to {root}")
        part = saving.describe(self.shard, self.registry, save_id)
        part.loads = self.history.loads
        for worker, session in self.sessions.items():
            seq = self._waits.applied_through(session)
            member = self._membership.find(session.process)
            runs = member is not None and member.state in (State.RUNNING, State.LOST)
            part.workers.append(checkpoint.SavedWorker(worker, session.process[1].hex(), seq, runs))
        thaw = self.fence.stream if streams else None
        yield from saving.write_pieces(self.shard, part, root, self.files, self.progress, thaw)
        return part

    def install(self, loader: Loader) -> Task[None]:
        self.progress.begin(f"the load of {loader.root}")
        try:
            yield from loader.install(self.files, self.progress)
        except Exception as error:
            failure = CheckpointError(
                f"{loader.root} passed its check, and then failed to load: {error} This server's "
                "tables are half loaded, so it serves no more. Restart it."
            )
            self.fence.fail(failure)
            raise failure from None

    def _claim(self, asked: m.Folder, process: m.Process) -> Task[Location]:
        root = folders.resolve(self.options, asked)
        yield from self._claim_cut(m.ClaimCut(), process)
        return root

    def _claim_cut(self, claim: m.ClaimCut, process: m.Process) -> Task[m.Reply]:
        yield from self.fence.claim(process)
        while any(entry.is_being_set for entry in self.registry.entries.values()):
            yield tasks.LATER
        return m.Reply()

    def _claim_save(self, claim: m.ClaimSave, process: m.Process) -> Task[m.Reply]:
        self._unfinished_save = root = yield from self._claim(claim.folder, process)
        yield from tasks.call(self.files, CHECKPOINT.prepare, root, claim.id)
        return m.Reply()

    def _claim_load(self, claim: m.ClaimLoad, process: m.Process) -> Task[m.Reply]:
        root = yield from self._claim(claim.folder, process)
        saved = yield from tasks.call(self.files, _read_whole, root)
        state = yield from tasks.call(self.files, checkpoint.read_worker_state, root, saved)
        run, last_change = self._membership.run, self.sessions[process[0]].last_change
        return m.Contents(
            str(root),
            saved.id,
            saved.declarations,
            {key: table.spec for key, table in saved.sparse.items()},
            state,
            is_loaded=self.history.is_repeat(saved, run, claim, process, last_change),
            has_moved_on=self.shard.counts.updates != saved.updates,
        )

    def _check(self, check: m.Check, process: m.Process) -> Task[m.Reply]:
        """Reads all that the load needs, and changes nothing."""
        yield from self._follow_claim(process)
        root = folders.resolve(self.options, check.folder)
        data, is_coordinator = folder.data_folder(root, check.id), self._is_coordinator
        if not (is_coordinator or (yield from tasks.call(self.files, is_shared, data))):
            raise CheckpointError(
                f"server {self.shard.memory.server} does not see {data}. If it is there for server "
                "0: servers on several machines need a shared folder, at the same path on each."
            )
        saved = yield from tasks.call(self.files, _read_whole, root)
        if saved.id != check.id:
            raise CheckpointError(f"{root} was saved to while it was read. Load it again.")
        loader = Loader(self.shard, self.registry, root, saved, check.plan)
        self.progress.begin(f"the check of {root}")
        yield from loader.check(self.files, self.progress)
        self._loader = loader
        return m.Reply()

    def _hold(self, hold: m.Hold, process: m.Process) -> Task[m.Reply]:
        if hold.is_load or hold.cut:
            self._require(process, self._loader if hold.is_load else self.fence.holds_writes)
        yield from self._follow_claim(process)
        self.fence.enter(Phase.HOLDING)
        self.fence.cut = {mark.process: mark.written for mark in hold.cut}
        self.fence.holds_waits, deadline = False, self.now + _CATCH_UP_S
        yield None  # The dispatcher now runs the requests within the cut that have come already.
        while self.now < deadline and any(map(self._is_behind, hold.cut)):
            yield tasks.LATER
        self.fence.holds_waits = True  # The marks must stay true until the next stage.
        return m.Marks([self._mark(session.process) for session in self.sessions.values()])

    def _is_behind(self, cut: m.Mark) -> bool:
        here = self._mark(cut.process)
        needed = cut.needed_on(self.shard.id.number)
        return cut.is_running and (here.reached < needed or 0 < here.parked == cut.parked)

    def _mark(self, process: m.Process) -> m.Mark:
        may_send = self._membership.runs(process) or self._membership.may_resume(process[0])
        session, parked = self.sessions.get(process[0]), self._waits.parked.get(process[0])
        if session is None or session.process != process:
            return m.Mark(process, 0, 0, may_send)
        mark = m.Mark(process, session.written, session.reached, may_send)
        if session.skipped[0] == session.written:
            mark.skipped = session.skipped[1]
        if parked and parked.call.process == process and isinstance(parked.condition, Sync):
            mark.parked = parked.call.seq
        return mark

    def _save(self, save: m.Save, process: m.Process) -> Task[m.Reply]:
        self._require(process, self.fence.phase is Phase.HOLDING)
        try:
            root = folders.resolve(self.options, save.folder)
            part = yield from self.write_shard(root, save.id, streams=True)
        finally:
            self.fence.enter(Phase.CLAIMED)
        return m.Saved(msgspec.msgpack.encode(part))

    def _commit(self, commit: m.Commit, process: m.Process) -> Task[m.Reply]:
        self._require(process, self._unfinished_save)
        parts = [msgspec.msgpack.decode(part, type=Checkpoint) for part in commit.parts]
        for parameters in parts[0].declarations.values():
            parameters[:] = [
                msgspec.structs.replace(p, name=commit.names.get(p.place, p.name))
                for p in parameters
            ]
        root, state = self._unfinished_save, commit.worker_state
        yield from tasks.call(self.files, saving.commit, root, parts, state)
        self.registry.worker_state, self._unfinished_save = state, None
        return m.Reply()

    def _load(self, load: m.Load, process: m.Process) -> Task[m.Reply]:
        self._require(process, self.fence.phase is Phase.HOLDING and self._loader)
        assert self._loader is not None
        self.history.begin({session.process: session.reached for session in self.sessions.values()})
        self.fence.enter(Phase.FROZEN)
        self.fence.enter(Phase.LOADING)
        yield from self.install(self._loader)
        self.fence.enter(Phase.CLAIMED)
        return m.Reply()

    def _release(self, release: m.Release, process: m.Process) -> Task[m.Reply]:
        """Ends the transfer, whatever became of it."""
        if self.fence.owner != process:
            return m.Reply()
        if release.has_loaded:
            load = checkpoint.SavedLoad(self._membership.run, self.shard.counts.loaded)
            self.history.complete(load, process)
            if release.worker_state is not None:  # It is in the terms of the model that loaded it.
                self.registry.worker_state = release.worker_state
        try:
            if self._unfinished_save:
                self.fence.enter(Phase.CLAIMED)
                yield from tasks.call(self.files, CHECKPOINT.tidy, self._unfinished_save)
        finally:
            self.abandon()
        return m.Reply()

    @property
    def _is_coordinator(self) -> bool:
        return self.shard.id.number == COORDINATOR

    def _follow_claim(self, process: m.Process) -> Task[None]:
        """Other shards accept the coordinator's choice, once their last owner has let go."""
        if self._is_coordinator:
            self._require(process, True)
        yield from self.fence.claim(process)

    def _require(self, process: m.Process, is_prepared: object) -> None:
        if self.fence.owner != process or not is_prepared:
            raise CheckpointError(
                f"this server gave the save or load up, since worker {process[0]} was cut off from "
                "it, or it was restarted. Make the call again."
            )


def _read_whole(root: Location) -> Checkpoint:
    saved = CHECKPOINT.read(root)
    if saved.only is not None and saved.servers > 1:
        raise CheckpointError(
            f"{root} is the own save of server {saved.only} of {saved.servers}, and has only its "
            "shard. Start that server with --restore, or load what save_persistables wrote."
        )
    saved.only = None
    return saved
