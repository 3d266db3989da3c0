"""What a server does with checkpoints by itself: starting from one, and saving its own shards."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from fleetps.coordinator.membership import State
from fleetps.errors import CheckpointError, ServerUnavailableError
from fleetps.formats import folder
from fleetps.formats.checkpoint import CHECKPOINT, Checkpoint
from fleetps.protocol.messages import Counts, Reply, Restart
from fleetps.server.checkpoints import folders, saving, tasks
from fleetps.server.checkpoints.fence import ITSELF, Phase
from fleetps.server.checkpoints.loading import Loader
from fleetps.server.checkpoints.tasks import Task
from fleetps.server.checkpoints.transfers import Transfers
from fleetps.server.session import Session
from fleetps.util.locations import Location, real

log = logging.getLogger(__name__)

# A larger checkpoint is not read through at the start. Each server later reads only its share.
_CHECKED_AT_START_BYTES = 1 << 30


class Restored(NamedTuple):
    """The checkpoint that a shard has come back from."""

    name: str
    counts: Counts  # `loaded` is that checkpoint's own id.

    def is_untrained(self, counts: Counts) -> bool:
        return counts.updates == self.counts.updates

    def compare(self, seen: Counts, probe: int) -> Restart:
        """Says how much of what a worker has `seen` is not in the checkpoint."""
        saved = self.counts
        if seen.loads > saved.loads and seen.loaded != saved.loaded:
            raise ServerUnavailableError(
                f"this server came back from {self.name}, which is from before the job's last "
                "load_model. Restore a later one, or start the job again."
            )
        if seen.loads < saved.loads:  # The worker's counts are from before another worker's load.
            return Restart(probe, self.name, 0, 0)
        lost = max(0, seen.updates - saved.updates), max(0, seen.edits - saved.edits)
        return Restart(probe, self.name, *lost)


class Autosave:
    def __init__(self, transfers: Transfers, has_taken_over: bool) -> None:
        self.restored: Restored | None = None
        self._transfers, self._shard, self._options = transfers, transfers.shard, transfers.options
        self._origin = str(real(self._options.restore)) if self._options.restore else None
        # The shard's server before this one may not have saved its last changes.
        self._saved_state, self._loads = None if has_taken_over else self._state(), 0
        self._save_at: float | None = None

    @property
    def is_on(self) -> bool:
        return self._options.save_every_s is not None

    @property
    def has_news(self) -> bool:
        return self._shard.table_count > 0 and self._state() != self._saved_state

    def is_due(self, now: float, is_saving: bool) -> bool:
        """The interval counts from the end of the last own save."""
        if (every_s := self._options.save_every_s) is None:
            return False
        if self._save_at is None or is_saving:
            self._save_at = now + every_s
        # After a load, no older save is of any use.
        return (now >= self._save_at or self._shard.counts.loads > self._loads) and self.has_news

    def find_restorable(self) -> list[Location]:
        """The checkpoints that the shard could start from, with the best one last."""
        asked, root, shard = self._options.restore, self._options.folder, self._shard.id
        own = folders.saves_of(root, shard) if root and self.is_on else []
        if asked is None:
            return own
        found = [asked] if (asked / folder.MANIFEST).exists() else folders.own_saves(asked)
        found = found or folders.saves_of(asked, shard) or [folders.own_folder(asked, shard)]
        asked_at = self._read(found[-1]).saved_at if len(found) == 1 else 0
        # A supervisor repeats the command, and that must not undo what was trained since.
        return found + [save for save in own if self._descends(save, asked_at)]

    def restore(self, candidates: list[Location]) -> Task[Reply]:
        transfers, shard = self._transfers, self._shard
        for root in reversed(candidates):
            transfers.progress.begin(f"the load of {root}")
            try:
                saved = yield from tasks.call(transfers.files, self._read, root)
                loader = Loader(shard, transfers.registry, root, saved, None)
                yield from loader.check(transfers.files, transfers.progress)
                break
            except CheckpointError as error:
                if root is candidates[0]:
                    raise
                log.warning("tries the save before, since %s", error)
        yield from transfers.install(loader)
        transfers.history.extend(saved.loads)
        shard.counts = replace(shard.counts, loads=saved.era)
        for worker in saved.workers:
            process = worker.worker, bytes.fromhex(worker.incarnation)
            transfers.sessions[worker.worker] = Session(process, worker.seq)
        if saved.only is not None:  # It is an own save, so the job that made it may go on.
            running = {worker.worker for worker in saved.workers if worker.running}
            transfers.registry.membership.interrupted = saved.run, running
            shard.counts = replace(shard.counts, loaded=saved.loaded)
        counts = Counts(saved.updates, saved.edits, saved.era, saved.id)
        self.restored = Restored(folder.name_save(root, saved), counts)
        self._saved_state, self._loads = self._state(), saved.era
        log.info("shard %d of %d starts from %s", *shard.id, self.restored.name)
        transfers.abandon()
        return Reply()

    def save(self, is_last: bool) -> Task[Reply]:
        """After the last save, writes stay held, so that workers send them to the next server."""
        transfers, files, shard = self._transfers, self._transfers.files, self._shard.id
        assert self._options.folder is not None
        own, save_id = folders.own_folder(self._options.folder, shard), folder.new_id()
        yield from transfers.fence.claim(ITSELF)
        self._loads, self._save_at = self._shard.counts.loads, None
        try:
            root = yield from tasks.call(files, folders.next_own_save, own)
            yield from tasks.call(files, CHECKPOINT.prepare, root, save_id)
            transfers.fence.enter(Phase.HOLDING)
            state = self._state()
            part = yield from transfers.write_shard(root, save_id, streams=not is_last)
            if not is_last:
                transfers.fence.enter(Phase.CLAIMED)
            part.only, part.origin = shard.number, self._origin
            yield from tasks.call(
                files, saving.commit, root, [part], transfers.registry.worker_state
            )
            self._saved_state = state
            log.info("shard %d of %d saved %s", *shard, root)
        except Exception:
            transfers.fence.enter(Phase.CLAIMED)
            yield from tasks.call(files, folders.keep_last, own, self._options.keep)
            raise
        else:
            yield from tasks.call(files, folders.keep_last, own, self._options.keep)
        finally:
            if not is_last:
                transfers.abandon()
        return Reply()

    def _state(self) -> tuple[object, ...]:
        """Whenever this has changed, there is something new to save."""
        registry = self._transfers.registry
        ready = [key for key, entry in registry.entries.items() if entry.is_ready]
        return self._shard.counts, ready, registry.membership.having(State.STOPPED)

    def _descends(self, save: Location, since: float) -> bool:
        """Whether an own save was made after `since`, by a server with the same `--restore`."""
        try:
            saved = CHECKPOINT.read(save)
        except CheckpointError:
            return False
        return saved.origin == self._origin and saved.saved_at > since

    def _read(self, root: Location) -> Checkpoint:
        saved, shard = CHECKPOINT.read(root), self._shard.id
        if saved.only is not None and (saved.only, saved.servers) != shard:
            raise CheckpointError(
                f"{root} is the own save of server {saved.only} of {saved.servers}, but this is "
                f"server {shard.number} of {shard.total}. Restore that server's save, or one "
                "that save_persistables wrote."
            )
        return saved


def check_at_start(root: Location) -> None:
    """Checks a `--restore` folder. Own saves must wait, since no worker has named this server."""
    if not (folders.own_folders(root) or folders.own_saves(root)):
        saved = CHECKPOINT.read(root)
        is_small = sum(file.bytes for file in saved.files) <= _CHECKED_AT_START_BYTES
        folder.check_files(root, saved.id, saved.files, is_small)
