"""Decides the next version of a cluster's map, and says why. It has no state and no clock.

Every server calls `plan` with what it sees, and proposes the result to the register. Any proposal
is safe, however wrong the view behind it: a primary waits for each follower that the map names.
Failover, repair, growth and draining are all made of the same three steps. A server is sent a
copy and becomes a backup, a backup becomes the primary, and a backup is dropped.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from fleetps.protocol.cluster_map import ClusterMap, Owners, ServerEntry
from fleetps.util.text import name_bytes


class CopyState(NamedTuple):
    """How a server's own copy of a shard is."""

    nbytes: int = 0
    problem: str | None = None  # Why the copy is of no more use.
    may_move: bool = False  # It is a primary that serves, and is in no save or load.
    may_copy: bool = False  # It is a primary that serves, and is in no load.
    has_copied: bool = False  # Its incoming server has all that the backups have.
    outdated: Collection[str] = ()  # These followers must be sent a new copy.


@dataclass
class View:
    me: str
    entry: ServerEntry  # What the map should say of this server.
    copies: dict[int, CopyState] = field(default_factory=dict)
    down: dict[str, str] = field(default_factory=dict)  # Each with what shows it.
    gone: Collection[str] = ()  # These have refused connections for a while.
    free_bytes: dict[str, int] = field(default_factory=dict)  # Of the servers that it has heard.
    avoided: Collection[tuple[int, str]] = ()  # Shards, with servers that have just lost a copy.
    restorable: Collection[int] = ()  # Shards with no copy left, which it may start again.
    wanted_shards: int = 0  # Once a worker has come, the cluster needs that many.


class Reason(NamedTuple):
    text: str
    is_fault: bool = False


def plan(known: ClusterMap, view: View) -> tuple[ClusterMap, list[Reason]] | None:
    """Returns the version to propose with its reasons, or None if nothing is to be done."""
    planner = _Planner(known, view)
    planner.run()
    if not planner.reasons:
        return None
    proposed = replace(
        known,
        version=known.version + 1,
        servers=planner.servers,
        shards=tuple(planner.shards),
        has_lost_a_shard=known.has_lost_a_shard or planner.has_lost_a_shard,
    )
    return proposed, planner.reasons


def why_no_drain(known: ClusterMap, view: View) -> str | None:
    """Says why the other servers cannot take all of this one's copies, if they cannot."""
    planner = _Planner(known, view)
    others = [name for name in planner.usable() if name != view.me]
    room = {name: planner.room(name) for name in others}
    for shard, copy in sorted(view.copies.items(), key=lambda pair: -pair[1].nbytes):
        owners = known.shards[shard]
        if not others:
            return "no other server can take its shards. Start one with the same --cluster"
        if sum(name in others for name in owners.since) >= min(known.replicas, len(others)):
            continue
        target = max((name for name in others if name not in owners.since), key=room.__getitem__)
        if copy.nbytes > room[target]:
            return (
                f"shard {shard} takes {name_bytes(copy.nbytes)}, and the most that would be left "
                f"for it is {name_bytes(max(room[target], 0))}, on {known.servers[target]}. Start "
                "another server with the same --cluster"
            )
        room[target] -= copy.nbytes
    return None


def can_hand_on(known: ClusterMap, view: View) -> bool:
    """Whether a leaving server still has a copy that others will take, or do without."""
    planner = _Planner(known, view)
    usable = set(planner.usable()) - {view.me}
    return any(
        usable & owners.since.keys() or planner.candidates(shard)
        for shard, owners in enumerate(known.shards)
        if view.me in owners.since
    )


class _Planner:
    def __init__(self, known: ClusterMap, view: View) -> None:
        self.servers, self.shards = dict(known.servers), list(known.shards)
        self.reasons: list[Reason] = []
        self.has_lost_a_shard = False
        self._view, self._me = view, view.me
        self._replicas, self._version = known.replicas, known.version + 1
        gone = {name: "has ended" for name, entry in known.servers.items() if entry.is_gone}
        self._down = {name: why for name, why in (gone | view.down).items() if name != view.me}
        self._copies = Counter(name for owners in self.shards for name in owners.since)
        self._primaries = Counter(owners.primary for owners in self.shards)
        self._promised: Counter[str | None] = Counter()
        for owners in self.shards:
            self._promised[owners.incoming] += owners.incoming_bytes

    def run(self) -> None:
        self._register()
        if self._view.wanted_shards and not self.shards:
            return self._assign(self._view.wanted_shards)
        for shard, owners in enumerate(self.shards):
            if self._me == owners.primary:
                self._as_primary(shard, owners)
            elif self._me in owners.since:
                self._as_follower(shard, owners)
            else:
                self._if_orphaned(shard, owners)
        self._note_absent()

    def usable(self) -> list[str]:
        """The servers that run and stay, in the order of their indexes."""
        heard = (name for name in self.servers if name in self._view.free_bytes)
        names = (name for name in heard if name not in self._down and not self._leaves(name))
        return sorted(names, key=lambda name: self.servers[name].index)

    def room(self, name: str) -> int:
        return self._view.free_bytes[name] - self._promised[name]

    def candidates(self, shard: int) -> list[str]:
        """The servers that could take a copy, with the best one first."""
        owners, nbytes = self.shards[shard], self._view.copies.get(shard, CopyState()).nbytes
        able = [n for n in self.usable() if n not in owners.since and self.room(n) >= nbytes]
        first = self.servers[owners.primary].index
        return sorted(
            able,
            key=lambda name: (
                -self._count_machines([*(n for n in owners.holders if not self._leaves(n)), name]),
                self._copies[name],
                self.servers[name].index < first,
            ),
        )

    def _register(self) -> None:
        entry, held = self._view.entry, self.servers.get(self._me)
        if held and held == replace(entry, index=held.index):
            return
        for name, other in () if held else self.servers.items():
            if other.endpoint == entry.endpoint:
                self.servers[name] = replace(other, is_gone=True)
                self._down[name] = "has been restarted"
        taken = {e.index for name, e in self.servers.items() if name != self._me and not e.is_gone}
        index = next(i for i in itertools.count((held or entry).index) if i not in taken)
        self.servers[self._me] = entry = replace(entry, index=index)
        what = "hands its shards on" if entry.is_leaving else "is in the cluster"
        self.reasons.append(Reason(f"{entry} {what}"))

    def _assign(self, count: int) -> None:
        if not (names := self.usable()):
            return
        primaries = itertools.islice(itertools.cycle(names), count)
        self.shards = [Owners(name, {name: self._version}) for name in primaries]
        self._copies = Counter(owners.primary for owners in self.shards)
        for _, shard in itertools.product(range(self._replicas - 1), range(count)):
            for name in self.candidates(shard)[:1]:
                owners = self.shards[shard]
                since = owners.since | {name: self._version}
                self.shards[shard] = replace(owners, backups=(*owners.backups, name), since=since)
                self._copies[name] += 1
        self.reasons.append(Reason(f"the cluster has {count} shards, on {len(names)} servers"))

    def _as_follower(self, shard: int, owners: Owners) -> None:
        problem, why = self._view.copies[shard].problem, self._down.get(owners.primary)
        if problem:
            self._drop(shard, self._me, f"has a copy of no use, since {problem}", is_fault=True)
        elif why and self._me == owners.incoming:
            self._drop(shard, self._me, f"gets no more of its copy, since the primary {why}")
        elif why:
            self._hand_over(shard, self._me, f"{self.servers[owners.primary]} {why}", is_fault=True)
            self._drop(shard, owners.primary, None)

    def _as_primary(self, shard: int, owners: Owners) -> None:
        copy = self._view.copies[shard]
        if copy.problem:
            return self._resign(shard, owners, copy.problem)
        for name in owners.followers:
            if why := self._down.get(name):
                self._drop(shard, name, why, is_fault=True)
            elif name in copy.outdated or (name == owners.incoming and self._leaves(name)):
                self._drop(shard, name, "leaves" if self._leaves(name) else "needs a new copy")
        if self.shards[shard] != owners:
            return
        if owners.incoming and copy.has_copied:
            backups = (*owners.backups, owners.incoming)
            added = replace(owners, backups=backups, incoming=None, incoming_bytes=0)
            self._set(shard, added, f"has a backup on {self.servers[owners.incoming]}")
        elif not owners.incoming and copy.may_copy:
            self._place(shard, owners, copy)

    def _resign(self, shard: int, owners: Owners, problem: str) -> None:
        if able := [name for name in owners.backups if name not in self._down]:
            why = f"the copy of {self.servers[self._me]} is of no use: {problem}"
            self._hand_over(shard, able[0], why, is_fault=True)
            self._drop(shard, self._me, None)
        elif all(self.servers[name].is_gone for name in owners.backups):
            self._start_again(shard)

    def _place(self, shard: int, owners: Owners, copy: CopyState) -> None:
        """Takes one step towards enough copies, on different machines, evenly spread."""
        holders, candidates = owners.holders, self.candidates(shard)
        staying = [name for name in holders if not self._leaves(name)]
        heirs = [name for name in staying if name != self._me]
        heir = min(heirs, key=self._primaries.__getitem__, default=None)
        if len(staying) < self._replicas and candidates:
            self._copy_to(shard, candidates, "it has too few copies that stay")
        elif staying and (len(holders) > self._replicas or len(staying) < len(holders)):
            if (surplus := self._least_needed(holders)) != self._me:
                self._drop(shard, surplus, "is no longer needed")
            elif heir and copy.may_move:
                self._hand_over(shard, heir, f"{self.servers[self._me]} hands it on")
        elif not copy.may_move:
            return
        elif heir and self._primaries[self._me] >= self._primaries[heir] + 2:
            self._hand_over(shard, heir, "that spreads the primaries evenly")
        elif better := [name for name in candidates[:1] if self._improves(holders, name)]:
            self._copy_to(shard, better, "that spreads the copies better")

    def _improves(self, holders: Sequence[str], name: str) -> bool:
        """Whether the shard is better placed once that server has replaced one of its holders."""
        self._copies[name] += 1
        replaced = self._least_needed([*holders, name])
        self._copies[name] -= 1
        moving = (each for each in self.shards if len(each.since) > self._replicas)
        if replaced == name or any({name, replaced} & each.since.keys() for each in moving):
            return False  # The counts of a server that is in another move are about to change.
        after = [each for each in (*holders, name) if each != replaced]
        gain = self._count_machines(after) - self._count_machines(holders)
        return gain > 0 or (gain == 0 and self._copies[replaced] >= self._copies[name] + 2)

    def _least_needed(self, holders: Sequence[str]) -> str:
        def rank(name: str) -> tuple[int, ...]:
            others = [each for each in holders if each != name]
            spread = self._count_machines(others)
            return self._leaves(name), spread, self._copies[name], name != self._me

        return max(holders, key=rank)

    def _if_orphaned(self, shard: int, owners: Owners) -> None:
        if not all(self.servers[name].is_gone for name in owners.holders):
            return
        # On another machine the same endpoint proves nothing, so that server gets time to object.
        was, entry = self.servers[owners.primary], self._view.entry
        is_its_successor = (was.endpoint, was.machine) == (entry.endpoint, entry.machine)
        if not self._leaves(self._me) and (is_its_successor or shard in self._view.restorable):
            self._start_again(shard)

    def _start_again(self, shard: int) -> None:
        owners = Owners(self._me, {self._me: self._version}, epoch=self.shards[shard].epoch + 1)
        where, self.has_lost_a_shard = self.servers[self._me], True
        text = f"has no copy left. It starts again on {where}, from its last save if there is one"
        self._set(shard, owners, text, is_fault=True)

    def _note_absent(self) -> None:
        for name, why in self._down.items():
            if (entry := self.servers.get(name)) is None:
                continue
            if not self._copies[name]:
                del self.servers[name]
                self.reasons.append(Reason(f"{entry} {why}, and is out of the cluster"))
            elif name in self._view.gone and not entry.is_gone:
                self.servers[name] = replace(entry, is_gone=True)
                self.reasons.append(Reason(f"{entry} has ended, and still has shards", True))

    def _copy_to(self, shard: int, candidates: list[str], why: str) -> None:
        """A primary sends one copy at a time."""
        names = [name for name in candidates if (shard, name) not in self._view.avoided]
        if not names or any(each.primary == self._me and each.incoming for each in self.shards):
            return
        owners, name, nbytes = self.shards[shard], names[0], self._view.copies[shard].nbytes
        since = owners.since | {name: self._version}
        self._set(
            shard,
            replace(owners, incoming=name, incoming_bytes=nbytes, since=since),
            f"is copied to {self.servers[name]} ({name_bytes(nbytes)}), since {why}",
        )

    def _hand_over(self, shard: int, heir: str, why: str, is_fault: bool = False) -> None:
        """The old primary becomes a backup. A copy that it was sending is given up."""
        owners = self.shards[shard]
        backups = tuple(name for name in owners.holders if name != heir)
        since = {name: owners.since[name] for name in owners.holders}
        text = f"is now served by {self.servers[heir]}, since {why}"
        self._set(shard, Owners(heir, since, backups, owners.epoch + 1), text, is_fault)

    def _drop(self, shard: int, name: str, why: str | None, is_fault: bool = False) -> None:
        owners = self.shards[shard]
        since = {each: version for each, version in owners.since.items() if each != name}
        owners = replace(owners, since=since, backups=tuple(n for n in owners.backups if n != name))
        if name == owners.incoming:
            owners = replace(owners, incoming=None, incoming_bytes=0)
        self._set(shard, owners, why and f"leaves {self.servers[name]}, which {why}", is_fault)

    def _set(self, shard: int, owners: Owners, text: str | None, is_fault: bool = False) -> None:
        before, self.shards[shard] = self.shards[shard], owners
        self._copies.subtract(list(before.since))
        self._copies.update(list(owners.since))
        self._primaries.subtract([before.primary])
        self._primaries.update([owners.primary])
        if text:
            self.reasons.append(Reason(f"shard {shard} {text}", is_fault))

    def _leaves(self, name: str) -> bool:
        return self.servers[name].is_leaving

    def _count_machines(self, names: Sequence[str]) -> int:
        return len({self.servers[name].machine for name in names})
