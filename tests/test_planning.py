"""The plans that servers make for a cluster, with no server behind them."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fleetps.coordinator import planning
from fleetps.protocol.cluster_map import ClusterMap, ServerEntry

SHARD_BYTES = 10


class Planned:
    """Every copy is made at once, and every server sees the same."""

    def __init__(self, replicas, shards, machines, rng):
        self.known, self._shards, self._rng = ClusterMap(1, 0, replicas, "", ""), shards, rng
        self.entries, self.dead, self.limits, self.copied = {}, {}, {}, 0
        for machine in machines:
            self.add(machine)
        self.settle(wanted_shards=0)
        self.settle()

    def add(self, machine, limit=10**6):
        name = str(len(self.limits))
        self.entries[name], self.limits[name] = ServerEntry(0, f"host{name}:1", machine), limit
        return name

    def kill(self, name):
        del self.entries[name]
        self.dead[name] = "has ended"

    def view(self, name, wanted_shards=0):
        held = Counter(each for owners in self.known.shards for each in owners.holders)
        free = {each: self.limits[each] - SHARD_BYTES * held[each] for each in self.entries}
        copy = planning.CopyState(SHARD_BYTES, may_move=True, may_copy=True, has_copied=True)
        copies = {n: copy for n, owners in enumerate(self.known.shards) if name in owners.since}
        down = {each: why for each, why in self.dead.items() if each in self.known.servers}
        view = planning.View(name, self.entries[name], copies, down, down, free)
        view.wanted_shards = wanted_shards
        return view

    def settle(self, wanted_shards=None):
        """Returns the fewest copies that any shard had on the way."""
        fewest, wanted = self.known.replicas, self._shards if wanted_shards is None else 0
        for _ in range(2000):
            names = self._rng.sample(sorted(self.entries), len(self.entries))
            plans = (planning.plan(self.known, self.view(name, wanted)) for name in names)
            if (plan := next(filter(None, plans), None)) is None:
                return fewest
            self.known = plan[0]
            self.copied += sum("is copied to" in reason.text for reason in plan[1])
            fewest = min([fewest, *(len(owners.holders) for owners in self.known.shards)])
        raise AssertionError("the servers never stop moving shards")

    def check(self):
        staying = {name: e.machine for name, e in self.entries.items() if not e.is_leaving}
        copies = min(self.known.replicas, len(staying))
        for owners in self.known.shards:
            assert len(owners.since) == len(owners.holders) == copies
            machines = {staying[name] for name in owners.holders}
            assert len(machines) == min(copies, len(set(staying.values())))
        if len(set(staying.values())) in (1, len(staying)):  # No machine forces an uneven spread.
            held = [sum(name in owners.since for owners in self.known.shards) for name in staying]
            assert max(held) - min(held) <= 1


MACHINES = st.sampled_from("abcdef")


@settings(max_examples=150)
@given(
    st.integers(1, 3),
    st.integers(1, 12),
    st.lists(MACHINES, min_size=1, max_size=5),
    st.lists(st.tuples(st.sampled_from(["join", "drain", "kill"]), MACHINES), max_size=5),
    st.integers(0, 1000).map(random.Random),
)
def test_plans_end_with_whole_and_even_copies_and_a_move_never_lessens_them(
    replicas, shards, machines, events, rng
):
    cluster = Planned(replicas, shards, machines, rng)
    cluster.check()
    for event, machine in events:
        before, name = len(cluster.entries), rng.choice(sorted(cluster.entries))
        if event == "join" or before == 1:
            cluster.add(machine)
            assert cluster.settle() >= min(replicas, before)
        elif event == "drain" or replicas == 1:
            assert planning.why_no_drain(cluster.known, cluster.view(name)) is None
            cluster.entries[name] = replace(cluster.entries[name], is_leaving=True)
            assert cluster.settle() >= min(replicas, before - 1)
            assert not any(name in owners.since for owners in cluster.known.shards)
            cluster.kill(name)
        else:
            cluster.kill(name)
        cluster.settle()
        cluster.check()
        assert cluster.known.servers.keys() == cluster.entries.keys()
        assert not cluster.known.has_lost_a_shard


def test_a_new_server_takes_only_its_share_and_only_what_fits():
    cluster = Planned(2, 12, "abc", random.Random(0))
    cluster.add("d")
    cluster.settle()
    assert cluster.copied == 6
    small = cluster.add("e", limit=2.5 * SHARD_BYTES)
    cluster.settle()
    assert sum(small in owners.since for owners in cluster.known.shards) == 2


def test_a_server_with_anothers_endpoint_takes_its_shards_at_once_only_on_its_machine():
    for machine, takes_them in (("a", True), ("b", False)):
        cluster = Planned(1, 2, "a", random.Random(0))
        name = cluster.add(machine)
        cluster.entries[name] = replace(cluster.entries[name], endpoint="host0:1")
        proposed, _ = planning.plan(cluster.known, cluster.view(name))
        assert [owners.primary == name for owners in proposed.shards] == [takes_them] * 2
