"""The copies of shards that one server holds. It makes, promotes and drops them as the map says."""

from concurrent.futures import Executor

from fleetps.coordinator.membership import State
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.protocol.placement import ShardId
from fleetps.server.dispatcher import Dispatcher, Outgoing
from fleetps.server.options import Options
from fleetps.server.replication import job_state
from fleetps.server.replication.backup import Backup
from fleetps.server.replication.links import Links
from fleetps.server.replication.primary import Primary
from fleetps.storage.memory import TableMemory
from fleetps.storage.shard import Shard


class Copies:
    def __init__(self, me: str, memory: TableMemory, options: Options, files: Executor) -> None:
        self.all: dict[int, Primary | Backup] = {}
        self.serving: dict[int, Dispatcher] = {}  # The primaries among them.
        self._me, self._memory, self._options, self._files = me, memory, options, files
        self._links: dict[int, Links] = {}
        self._may_have_work = False  # The loop asks at every turn, and mostly there is none.

    @property
    def idle_s(self) -> float | None:
        """How long the next call of `work` can wait, if there is any work."""
        if not self._may_have_work:
            return None
        copying = [
            c for c in self.all.values() if type(c) is Primary and c.copied_bytes is not None
        ]
        if any(copy.has_piece_due for copy in copying):
            return 0
        loading = [copy for copy in self.all.values() if type(copy) is Backup and copy.is_loading]
        self._may_have_work = bool(copying or loading)
        return (0.001 if all(copy.is_asleep for copy in loading) else 0) if loading else None

    def follow_map(self, known: ClusterMap, now: float) -> Outgoing:
        outgoing, self._may_have_work = Outgoing(), True
        for shard, owners in enumerate(known.shards):
            links, before = Links(known, shard, self._me), self._links.get(shard)
            if before and before.owners.since[self._me] != owners.since.get(self._me):
                self._drop(shard)
            if self._me not in owners.since:
                continue
            copy, self._links[shard] = self.all.get(shard), links
            if copy is None:
                tables = Shard(ShardId(shard, len(known.shards)), self._memory, is_in_cluster=True)
                copy = self.all[shard] = Backup(tables, self._options, self._files, links)
            elif type(copy) is Primary and before and before.owners.epoch != owners.epoch:
                copy = self._demote(copy, links)
            outgoing += copy.follow_map(links, now) + self._promote_if_ready(shard, now)
        return outgoing

    def receive(self, message: r.AboutShard, now: float) -> Outgoing:
        shard = message.shard
        if shard not in self.all or not self._links[shard].is_current(message):
            return []
        outgoing = (copy := self.all[shard]).receive(message, now)
        self._may_have_work |= type(copy) is Backup and copy.is_loading
        return (
            outgoing + self._promote_if_ready(shard, now) if type(message) is r.Tail else outgoing
        )

    def work(self, now: float) -> Outgoing:
        outgoing: Outgoing = []
        for shard, copy in list(self.all.items()):
            if isinstance(copy, Primary):
                outgoing += copy.send_piece(now) if copy.has_piece_due else []
            elif copy.is_loading:
                outgoing += copy.work() + self._promote_if_ready(shard, now)
        return outgoing

    def tick(self, now: float) -> Outgoing:
        """The server's loop ticks the primaries."""
        backups = (copy for copy in self.all.values() if type(copy) is Backup)
        return [message for backup in backups for message in backup.tick(now)]

    def tell_workers(self, shard: int) -> Outgoing:
        members, news = self.serving[shard].membership.members, m.NewMap(self._links[shard].known)
        return [(member.peer, news) for member in members if member.state is State.RUNNING]

    def _promote_if_ready(self, shard: int, now: float) -> Outgoing:
        backup, links = self.all[shard], self._links[shard]
        if not (isinstance(backup, Backup) and backup.may_serve):
            return []
        # A copy that has no entry has never served, so it starts as a new server does.
        primary = Primary(backup.shard, self._options, self._files, links, backup.index == 0)
        primary.index, primary.tail = backup.index, backup.tail
        backup.state.install(primary, now)
        self.all[shard] = self.serving[shard] = primary
        return primary.follow_map(links, now) + self.tell_workers(shard)

    def _demote(self, primary: Primary, links: Links) -> Backup:
        backup = self.all[links.shard] = Backup(primary.shard, self._options, self._files, links)
        del self.serving[links.shard]
        backup.index, backup.tail = primary.index, primary.tail
        backup.state.follow(job_state.whole_entry(primary), primary.shard)
        is_loading = primary.checkpoints.fence.holds_reads
        primary.step_down()
        if problem := primary.problem or ("it was in the middle of a load" if is_loading else None):
            backup.give_up(problem)
        return backup

    def _drop(self, shard: int) -> None:
        copy = self.all.pop(shard)
        del self._links[shard]
        if isinstance(copy, Primary):
            del self.serving[shard]
            copy.step_down()
        copy.shard.close()
