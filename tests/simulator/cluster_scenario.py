"""The same job on servers that die, freeze, come and go. No answered push may be lost."""

from unittest import mock

import numpy as np

from fleetps import FleetError
from fleetps.protocol import messages as m
from fleetps.server.options import Options
from fleetps.server.replication import cluster, copying
from simulator.cluster_world import REGISTER, ClusterProcess, ClusterServer, ClusterWorld
from simulator.model import STEPS
from simulator.scenario import Scenario

FAILOVER_S = 2


class ClusterScenario(Scenario):
    world_type, process_type = ClusterWorld, ClusterProcess

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        world, rng = self.world, self.world.rng
        if rng.random() < 0.6:  # The workers themselves have no fault.
            self.plot = []
        self.plot = [each for each in self.plot if each[2] in (self.cut_off, self.kill)]
        if rng.random() < 0.5:
            world.loss = world.duplication = world.delay = 0
        self.has_named_tables, self.rolls_back = rng.random() < 0.6, rng.random() < 0.2
        self.saves_at = rng.randrange(STEPS) if rng.random() < 0.3 else None
        faults = [self.kill_server] * 3 + [self.freeze, self.break_one_way, self.split, self.split]
        faults += [self.add_server, self.add_server, self.drain, self.drain, self.stop_register]
        self.meeting_faults = [rng.choice(faults) for _ in range(rng.choice([0, 0, 1, 2]))]
        if self.rolls_back:  # A worker that is given up would train on through the load.
            self.plot, faults = [], [each for each in faults if each != self.split]
            self.meeting_faults = [rng.choice(faults)]
        steps = [*range(STEPS), *[self.saves_at] * 3 * (self.saves_at is not None)]
        for _ in range(rng.randint(1, 4)):
            self.plot.append((rng.randrange(self.workers), rng.choice(steps), rng.choice(faults)))

    def start_servers(self, count, keeps_saves):
        rng = self.world.rng
        self.replicas = rng.choice([1, 2, 2, 2, 2, 3])
        shards = rng.choice([1, 2, 2, 3, 4])
        self.options = Options(
            folder=self.folder, shards=shards, failover_s=FAILOVER_S, max_memory_bytes=1 << 30
        )
        self.world.found(self.replicas)
        for _ in range(self.replicas + rng.randrange(2)):
            self.add_server(None)

    def play(self):
        piece_bytes = self.world.rng.choice([64, 512, 1 << 20])
        with (
            mock.patch.object(copying, "PIECE_BYTES", piece_bytes),
            mock.patch.object(cluster, "SETTLE_S", 0.1),
        ):
            faults = super().play()
        faults["failover or move"] += sum(each.epoch for each in self.world.register.map.shards)
        return faults

    def is_over(self):
        """The workers have ended, and each shard has all its copies again, with nothing to send."""
        world, known = self.world, self.world.register.map
        if len(self.ended) < self.workers:
            return False
        running = {server.name: server.node.cluster for server in world.running()}
        if any(each.entry.is_leaving or each.known != known for each in running.values()):
            return False
        for shard, owners in enumerate(known.shards):
            if owners.incoming or not running.keys() >= owners.since.keys():
                return False
            primary = running[owners.primary].copies.serving.get(shard)
            if (
                len(owners.holders) != min(self.replicas, len(running))
                or not primary
                or primary.tail
            ):
                return False
        return True

    def meet(self, job):
        world, worker = self.world, job.rank.index
        for fault in self.meeting_faults if worker == 0 else ():
            longest_s = 1.5 if self.rolls_back else world.rng.choice([0.004, 0.3])
            world.after(world.rng.uniform(0, longest_s), fault, None)
        number = ([1], np.array([1 << worker]))
        try:
            total = job.collective(m.Meet("all_reduce", m.Pull(), "sum", number)).values[0][1]
        except FleetError:
            total = None
        if not (self.killed or world.given_up):
            assert total == (1 << self.workers) - 1, f"a collective gave {total}"
        if self.rolls_back:  # A geo worker's local steps must be in the checkpoint.
            job.barrier()

    def has_restart(self):
        return False  # No failover may make a save fail.

    def find_shards(self):
        copies = {server.name: server.node.cluster.copies.all for server in self.world.running()}
        shards = []
        for number, owners in enumerate(self.world.register.map.shards):
            primary, *backups = (copies[name][number].shard for name in owners.holders)
            for backup in backups:
                assert contents(backup) == contents(primary), f"the copies of shard {number} differ"
                self.world.faults["equal copies"] += 1
            shards.append(primary)
        return shards

    def kill_server(self, _):
        """It takes only a server whose every shard has another copy."""
        world, rng = self.world, self.world.rng
        names = {server.name for server in world.running() if not server.is_stopping}
        shards = world.register.map.shards
        able = [
            server
            for server in world.running()
            if shards
            and all(
                names & set(owners.holders) - {server.name}
                for owners in shards
                if server.name in owners.holders
            )
        ]
        if able and not any(server.is_stopping for server in world.running()):
            (server := rng.choice(able)).end(refuses=rng.random() < 0.7)
            world.note_fault("server death")
            if rng.random() < 0.6:
                world.note_fault("restart", down_s := rng.uniform(0.05, 3))
                world.after(down_s, server.start)

    def freeze(self, _):
        server, lasts_s = self.world.rng.choice(self.world.running()), self.duration()
        server.frozen_until = self.world.now + lasts_s
        self.world.note_fault("freeze", lasts_s)

    def break_one_way(self, _):
        world, lasts_s = self.world, self.duration()
        sender, receiver = (world.rng.choice(world.running()).index for _ in range(2))
        world.broken_until[sender, receiver] = world.now + lasts_s
        world.note_fault("one-way partition", lasts_s)

    def split(self, _):
        """One server and some workers reach only each other."""
        world, lasts_s = self.world, self.duration()
        alone, until = world.rng.choice(world.running()).index, world.now + lasts_s
        others = [server.index for server in world.servers if server.index != alone]
        for other in [*others, REGISTER]:
            world.broken_until[alone, other] = world.broken_until[other, alone] = until
        for process in world.processes.values():
            is_with_it = world.rng.random() < 0.5
            world.broken_until[process.peer, REGISTER] = until * is_with_it
            for server in others if is_with_it else [alone]:
                world.cut_until[process.worker, server] = until
        world.note_fault("split", lasts_s)

    def add_server(self, _):
        world = self.world
        machine = f"machine {world.rng.randrange(3)}"
        world.servers.append(ClusterServer(world, len(world.servers), self.options, machine))
        world.faults["join"] += world.now > 0

    def drain(self, _):
        """As `fleetps drain` does. The server ends only if it has handed everything on."""
        world = self.world
        if len(staying := [s for s in world.running() if not s.node.cluster.entry.is_leaving]) > 1:
            world.rng.choice(staying).node.departure.drain(world.now)

    def stop_register(self, _):
        self.world.register_down_until = self.world.now + (lasts_s := self.duration())
        self.world.note_fault("register stopped", lasts_s)

    def duration(self):
        return self.world.rng.choice([0.5, 2.5, 3.5, 6])


def contents(shard):
    """Every bit that a copy holds."""
    found = {"counts": shard.counts, "positions": shard.positions, "specs": shard.specs}
    for key, table in shard.dense.items():
        found[key] = table.dump(0, table.size).tobytes(), table.steps.tobytes(), table.moved
    for key, table in shard.sparse.items():
        waiting = [table.dump_waiting(part)[0] for part in range(256 if table.waiting else 0)]
        ids = np.sort(np.concatenate([table.scan(0, table.end), *waiting]))
        found[key] = table.step, ids.tobytes(), *(a.tobytes() for a in table.read_records(ids))
    return found
