"""A copy of a shard that follows its primary's log, and is ready to take over."""

import itertools
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future

from fleetps.coordinator.membership import Membership, State
from fleetps.coordinator.planning import CopyState
from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError, FleetError
from fleetps.formats.checkpoint import CHECKPOINT
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.server.checkpoints import folders, tasks
from fleetps.server.checkpoints.loading import Loader
from fleetps.server.dispatcher import Outgoing
from fleetps.server.options import Options
from fleetps.server.replication import changes, copying
from fleetps.server.replication.job_state import JobState
from fleetps.server.replication.links import RESEND_S, Links
from fleetps.storage.shard import Shard


class Backup:
    """The logs of all copies are always beginnings of one sequence.

    That holds because a new primary first takes whatever any backup has beyond its own log.
    """

    def __init__(self, shard: Shard, options: Options, files: Executor, links: Links) -> None:
        self.shard, self.state = shard, JobState()
        self.index = 0  # That of the last entry that it has applied.
        self.tail: deque[r.Entry] = deque()  # The last of those, which another copy may lack.
        self.problem: str | None = None
        self._options, self._files, self._links = options, files, links
        # It counts the pieces of the first copy, and is None once that is whole.
        self._pieces: int | None = 0 if links.me == links.owners.incoming else None
        self._unapplied: deque[r.Entry] = deque()
        self._load: tasks.Task[None] | None = None  # The first of those waits for this.
        self._pause: tasks.Pause = None
        self._sent_at = float("-inf")
        self._asked_at = float("-inf")
        self._answered: set[str] = set()  # The backups whose tails it has, as the new primary.

    @property
    def is_whole(self) -> bool:
        return self._pieces is None

    @property
    def is_loading(self) -> bool:
        return self._load is not None

    @property
    def is_asleep(self) -> bool:
        return isinstance(self._pause, Future) and not self._pause.done()

    @property
    def may_serve(self) -> bool:
        owners = self._links.owners
        has_all = self._answered.issuperset(owners.backups) and not self._unapplied
        return self._links.me == owners.primary and has_all and not self.problem

    def describe_copy(self) -> CopyState:
        return CopyState(self.shard.nbytes, self.problem)

    def workers_having(self, *states: State) -> list[int]:
        membership = self.state.read_membership()
        members = membership.members if membership else []
        return [worker for worker, member in enumerate(members) if member.state in states]

    def follow_map(self, links: Links, now: float) -> Outgoing:
        if links.owners.epoch != self._links.owners.epoch:
            self._answered.clear()
            self._asked_at = self._sent_at = float("-inf")
        self._links = links
        return self.tick(now)

    def tick(self, now: float) -> Outgoing:
        """Once the map names it the primary, it asks the backups for what it may lack."""
        links, owners = self._links, self._links.owners
        if links.me != owners.primary or self.problem or now - self._asked_at < RESEND_S:
            return []
        self._asked_at, outgoing = now, Outgoing()
        for name in (name for name in owners.backups if name not in self._answered):
            ask = r.AskTail(*links.header(name), self._received)
            outgoing += [(links.endpoint(name), each) for each in (m.NewMap(links.known), ask)]
        return outgoing

    def receive(self, message: r.AboutShard, now: float) -> Outgoing:
        if self.problem:
            return []
        try:
            return self._receive(message)
        except Exception as error:
            self.give_up(m.Failure.of(error).message)
            return []

    def work(self) -> Outgoing:
        """Takes a load one piece further."""
        try:
            self._apply()
        except Exception as error:
            self.give_up(m.Failure.of(error).message)
        is_done = not (self._load or self.problem or self._links.me == self._links.owners.primary)
        return self._acknowledge(False) if is_done else []

    def give_up(self, problem: str) -> None:
        """It frees its memory at once, and answers nothing until the map has dropped it."""
        self.problem, self._load, self._pause = problem.rstrip("."), None, None
        self._unapplied.clear()
        self.tail.clear()
        self.shard.close()

    @property
    def _received(self) -> int:
        return self.index + len(self._unapplied)

    def _receive(self, message: r.AboutShard) -> Outgoing:
        if type(message) is r.Piece:
            if self._pieces == message.index - 1 and message.records is not None:
                self._write_piece(message)
            return self._acknowledge(self._pieces is not None and self._pieces < message.index - 1)
        if self._pieces is not None:
            return []
        if type(message) is r.Append:
            self._sent_at = max(self._sent_at, message.sent_at)
            self._take(message.index, [message.entry] if message.entry else [])
            while self.tail and self.index - len(self.tail) < message.committed:
                self.tail.popleft()
            return self._acknowledge(self._received < message.index - 1)
        if type(message) is r.AskTail:
            first = max(message.index, self.index - len(self.tail)) + 1
            known = itertools.chain(self.tail, self._unapplied)
            entries = list(itertools.islice(known, first - 1 - self.index + len(self.tail), None))
            return self._to_primary(r.Tail(*self._links.header(self._links.me), first, entries))
        if type(message) is r.Tail:
            if message.entries and message.first > self._received + 1:
                raise FleetError("it lacks entries that were committed")
            self._take(message.first, message.entries)
            self._answered.add(message.sender)
        return []

    def _write_piece(self, piece: r.Piece) -> None:
        copying.write_piece(self.shard, piece)
        self._pieces = None if piece.last else piece.index
        if piece.last:
            self.index = piece.last.index
            self.state.follow(piece.last.entry, self.shard)

    def _take(self, first: int, entries: Iterable[r.Entry]) -> None:
        for index, entry in enumerate(entries, first):
            if index == self._received + 1:
                self._unapplied.append(entry)
        if self._load is None:
            self._apply()

    def _apply(self) -> None:
        while self._unapplied and not self.is_asleep:
            entry = self._unapplied[0]
            task, self._load = self._load or self._make_changes(entry), None
            for self._pause in task:
                self._load = task
                return
            self._pause, rows = None, changes.count_rows(self.shard)
            if self.shard.counts != entry.counts or entry.rows not in (None, rows):
                raise FleetError(
                    f"it has {rows:,} rows after {self.shard.counts}, and its primary has "
                    f"{entry.rows} after {entry.counts}"
                )
            self.state.follow(entry, self.shard)
            self.index += 1
            self.tail.append(self._unapplied.popleft())

    def _make_changes(self, entry: r.Entry) -> tasks.Task[None]:
        for change in entry.changes:
            if type(change) is r.LoadCheckpoint:
                yield from self._load_checkpoint(change)
            else:
                changes.apply(change, self.shard)

    def _load_checkpoint(self, load: r.LoadCheckpoint) -> tasks.Task[None]:
        """The registry is of no account here, since the same entry brings the primary's."""
        root = folders.resolve(self._options, m.Folder(load.root, "/"))
        saved = yield from tasks.call(self._files, CHECKPOINT.read, root)
        if saved.id != load.id:
            raise CheckpointError(f"{root} was saved to before this server had loaded it")
        saved.only, registry = None, ModelRegistry(Membership(), self.shard)
        loader = Loader(self.shard, registry, root, saved, load.plan)
        yield from loader.check(self._files, progress := tasks.TransferProgress())
        yield from loader.install(self._files, progress)

    def _acknowledge(self, has_gap: bool) -> Outgoing:
        header, pieces = self._links.header(self._links.me), self._pieces
        if pieces is not None:
            return self._to_primary(r.Ack(*header, False, pieces, pieces, has_gap, 0))
        counts = self._received, self.index
        return self._to_primary(r.Ack(*header, True, *counts, has_gap, self._sent_at))

    def _to_primary(self, message: r.Ack | r.Tail) -> Outgoing:
        return [(self._links.endpoint(self._links.owners.primary), message)]
