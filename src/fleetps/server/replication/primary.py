"""The copy of a shard that workers talk to. It answers only what its followers have too."""

from collections import defaultdict, deque
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from fleetps.coordinator.conditions import Call
from fleetps.coordinator.planning import CopyState
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.server.dispatcher import Dispatcher, Outgoing
from fleetps.server.options import Options
from fleetps.server.replication import changes, job_state
from fleetps.server.replication.copying import ShardReader
from fleetps.server.replication.links import RESEND_S, Links
from fleetps.storage.dense import Allocate
from fleetps.storage.observers import Applied
from fleetps.storage.shard import Shard

# A primary answers a lookup at once, and touches checkpoints, only if every follower has answered
# a message this recent. So one that has been replaced without knowing it does neither for long.
FRESH_S = 1.0
_PIECES_IN_FLIGHT = 4


@dataclass(slots=True)
class _Follower:
    since: int
    applied: int  # It has the log's entries up to here.
    heard_at: float  # When this server sent the latest message that it has answered.
    sent_at: float = float("-inf")
    resent_at: float = float("-inf")
    # While it is sent its first copy, the log does not wait for it.
    reader: ShardReader | None = None
    pieces: deque[r.Piece] = field(default_factory=deque)  # These are not acknowledged yet.
    pieces_sent: int = 0
    begins_at: int = 0  # Its first copy ends with this entry.
    has_copy: bool = True
    is_outdated: bool = False


class Primary(Dispatcher):
    """Each call gives an entry of the log, and holds its replies until all followers have that."""

    def __init__(
        self, shard: Shard, options: Options, files: Executor, links: Links, may_restore: bool
    ) -> None:
        super().__init__(shard, options, files, may_restore)
        self.index = 0  # That of the last entry.
        # The entries that some follower lacks. Their arrays may lie in a worker's shared block,
        # which stays as it is until the reply has gone, and so until every follower has them.
        self.tail: deque[r.Entry] = deque()
        self.problem: str | None = None
        self.why_stalled = ""  # What keeps the map from changing, if anything does.
        self._links = links
        self._followers: dict[str, _Follower] = {}
        self._withheld: deque[tuple[int, bytes, m.Response]] = deque()
        self._changes: list[r.Change] = []
        self._touched: dict[int, list[int]] = defaultdict(list)  # New responses' seqs, by worker.
        self._sections, self._has_news = job_state.SectionWriter(self), True
        self._awaited = self.membership.awaited

    @property
    def committed(self) -> int:
        return self.index - len(self.tail)

    @property
    def copied_bytes(self) -> int | None:
        """How much of the shard an incoming server has been sent, if there is one."""
        return next((f.reader.read_bytes for f in self._followers.values() if f.reader), None)

    @property
    def has_piece_due(self) -> bool:
        return any(map(self._takes_a_piece, self._followers.values()))

    def describe_copy(self) -> CopyState:
        incoming = self._followers.get(self._links.owners.incoming or "")
        fence = self.checkpoints.fence
        return CopyState(
            self.shard.nbytes,
            self.problem,
            may_move=not (self.checkpoints.is_busy or fence.owner or fence.holds_reads),
            may_copy=not fence.holds_reads,
            has_copied=bool(
                incoming and incoming.has_copy and self.committed >= incoming.begins_at
            ),
            outdated=[name for name, each in self._followers.items() if each.is_outdated],
        )

    def follow_map(self, links: Links, now: float) -> Outgoing:
        """Only the map ends the wait for a follower."""
        self._links, owners, before = links, links.owners, self._followers
        self._followers = {}
        for name in owners.followers:
            follower = before.get(name)
            if follower is None or follower.since != owners.since[name]:
                follower = _Follower(owners.since[name], self.committed, now - FRESH_S)
                if name == owners.incoming:
                    follower.reader, follower.has_copy = ShardReader(self.shard), False
                else:  # A first backup is empty, so it lacks what this server is restoring.
                    follower.is_outdated = self.checkpoints.fence.holds_reads
            self._followers[name] = follower
        if self._followers and not before:
            self.shard.observers.add(self._note_change)
            self._sections, self._has_news = job_state.SectionWriter(self), self.index > 0
        elif before and not self._followers:
            self.shard.observers.remove(self._note_change)
        return self._release()

    def step_down(self) -> None:
        """Its held replies are dropped, and the workers ask the next primary."""
        self.checkpoints.stop()
        self.shard.forget_readers()

    def handle(
        self, peer: bytes, message: m.FromWorker, allocate: Allocate, now: float
    ) -> Outgoing:
        request = message.request if type(message) is m.Envelope else None
        if self.problem or (isinstance(request, m.Transfer) and not self._is_fresh(now)):
            return []  # The worker sends it again.
        self._has_news |= type(message) is m.Probe and message.resume is not None
        outgoing = super().handle(peer, message, allocate, now)
        return self._replicate(outgoing, now, message if type(request) is m.Lookup else None)

    def work(self, now: float) -> Outgoing:
        self.checkpoints.is_paused = not self._is_fresh(now)
        return self._replicate(super().work(now), now)

    def run_due(self, now: float) -> Outgoing:
        return self._replicate(super().run_due(now), now)

    def tick(self, now: float) -> Outgoing:
        outgoing = [] if self.problem else self._replicate(super().tick(now), now)
        for name, follower in self._followers.items():
            if now - follower.sent_at >= RESEND_S and not follower.is_outdated:
                if not follower.has_copy:
                    ask = r.Piece(*self._links.header(name), follower.pieces_sent + 1, None, None)
                    outgoing.append((self._links.endpoint(name), ask))
                follower.sent_at = now
                if follower.reader is None:
                    outgoing.append(self._append(name, self.index + 1, None, now))
        return outgoing + self._release()

    def send_piece(self, now: float) -> Outgoing:
        """Takes the first copy of an incoming server one piece further."""
        outgoing: Outgoing = []
        for name, follower in self._followers.items():
            if (reader := follower.reader) and self._takes_a_piece(follower):
                try:
                    if reader.has_walked and not follower.pieces:
                        records, last = reader.read_last(self.index, job_state.whole_entry(self))
                        follower.reader, self._has_news = None, True
                        follower.applied = follower.begins_at = self.index
                    else:
                        records, last = reader.read_piece(), None
                except Exception as error:
                    follower.is_outdated = True
                    self._check_storage(m.Failure.of(error))
                    continue
                follower.pieces_sent, follower.sent_at = follower.pieces_sent + 1, now
                piece = r.Piece(*self._links.header(name), follower.pieces_sent, records, last)
                follower.pieces.append(piece)
                outgoing.append((self._links.endpoint(name), piece))
        return outgoing + self._release()

    def receive(self, ack: r.AboutShard, now: float) -> Outgoing:
        if type(ack) is not r.Ack or (follower := self._followers.get(ack.sender)) is None:
            return []
        name, outgoing = ack.sender, Outgoing()
        resends = ack.has_gap and now - follower.resent_at >= RESEND_S and not follower.is_outdated
        follower.resent_at = now if resends else follower.resent_at
        if not ack.is_of_log:
            while follower.pieces and follower.pieces[0].index <= ack.received:
                follower.pieces.popleft()
            return [(self._links.endpoint(name), piece) for piece in follower.pieces if resends]
        follower.pieces.clear()
        follower.has_copy, follower.applied = True, max(follower.applied, ack.applied)
        follower.heard_at = max(follower.heard_at, ack.sent_at)
        for index, entry in enumerate(self.tail if resends else (), self.committed + 1):
            if index > ack.received:
                outgoing.append(self._append(name, index, entry, now))
        return outgoing + self._release()

    def note_effect(self, call: Call[Any]) -> None:
        if self._followers:
            self._touched[call.worker].append(call.seq)
            self._has_news |= not isinstance(call.request, m.Update | m.Edit | m.Shrink)

    def _note_change(self, applied: Applied) -> None:
        if change := changes.to_log(applied, self.shard):
            self._changes.append(change)
            self._has_news |= type(change) is r.LoadCheckpoint
        for follower in self._followers.values():
            if follower.reader:
                follower.reader.note(applied)
                follower.is_outdated |= follower.reader.is_outdated

    def _takes_a_piece(self, follower: _Follower) -> bool:
        if (reader := follower.reader) is None or follower.is_outdated or self.problem:
            return False
        return len(follower.pieces) < (1 if reader.has_walked else _PIECES_IN_FLIGHT)

    def _replicate(self, outgoing: Outgoing, now: float, lookup: Any = None) -> Outgoing:
        """The reply to a `lookup` does not wait for entries, since it changes nothing."""
        if not self._followers:
            self.index = max(self.index, 1)  # An index of 0 stands for a shard that never served.
            return outgoing
        for _, message in outgoing:
            if type(message) is m.Response and type(message.reply) is m.Failure:
                self._check_storage(message.reply)
        if self.problem:
            return []
        is_fresh = self._is_fresh(now)
        has_responses = any(type(message) is m.Response for _, message in outgoing)
        ready = self._log(now, is_needed=has_responses and not is_fresh)
        for peer, message in outgoing:
            if type(message) is m.Report:
                self._add_withheld(peer, message, is_fresh)
            is_read = lookup and type(message) is m.Response and message.seq == lookup.seq
            if type(message) is not m.Response or (
                is_read and is_fresh and self._is_to(peer, lookup)
            ):
                ready.append((peer, message))
            else:
                assert isinstance(peer, bytes)
                self._withheld.append((self.index, peer, message))
        return ready + self._release()

    def _is_fresh(self, now: float) -> bool:
        waited = (f for f in self._followers.values() if not (f.reader or f.is_outdated))
        return all(now - follower.heard_at < FRESH_S for follower in waited)

    def _is_to(self, peer: bytes | str, request: m.FromWorker) -> bool:
        return self.membership.members[request.worker].peer == peer

    def _log(self, now: float, is_needed: bool) -> Outgoing:
        """Makes an entry of all that has happened since the last one."""
        self._has_news |= self.membership.awaited is not self._awaited
        if not (self._changes or self._touched or self._has_news or is_needed):
            return []
        entry = r.Entry(
            self._changes,
            [job_state.marks_of(self, worker, seqs) for worker, seqs in self._touched.items()],
            job_state.progress_of(self),
            self._sections.take() if self._has_news or self.index == 0 else {},
            self.shard.counts,
            None if self.checkpoints.fence.holds_reads else changes.count_rows(self.shard),
        )
        self._changes, self._has_news, self._awaited = [], False, self.membership.awaited
        self._touched.clear()
        self.index += 1
        self.tail.append(entry)
        names = [n for n, each in self._followers.items() if not (each.reader or each.is_outdated)]
        return [self._append(name, self.index, entry, now) for name in names]

    def _append(
        self, name: str, index: int, entry: r.Entry | None, now: float
    ) -> tuple[str, r.Append]:
        if (follower := self._followers[name]).has_copy:
            follower.sent_at = now
        append = r.Append(*self._links.header(name), index, entry, self.committed, now)
        return self._links.endpoint(name), append

    def _release(self) -> Outgoing:
        followers = self._followers.values()
        reached = min((f.applied for f in followers if f.reader is None), default=self.index)
        while self.committed < reached:
            self.tail.popleft()
        if self.problem or any(
            f.reader and f.reader.is_behind and not f.is_outdated for f in followers
        ):
            return []
        ready: Outgoing = []
        while self._withheld and self._withheld[0][0] <= self.committed:
            ready.append(self._withheld.popleft()[1:])
        return ready

    def _add_withheld(self, peer: bytes | str, report: m.Report, is_fresh: bool) -> None:
        """Keeps the worker from sending again what is only waiting for a follower."""
        if seqs := [response.seq or 0 for _, to, response in self._withheld if to == peer]:
            slowest = min(self._followers, key=lambda name: self._followers[name].heard_at)
            server = self._links.known.servers[slowest]
            report.held, report.is_stalled = report.held + seqs, not is_fresh
            report.waiting = (
                f"shard {report.shard} waits for its copy on {server}{self.why_stalled}"
            )

    def _check_storage(self, failure: m.Failure) -> None:
        if failure.kind == "StorageError" and self._links.owners.backups:
            self.problem = failure.message
