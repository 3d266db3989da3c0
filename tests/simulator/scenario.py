"""One job through faults, and the checks of its guarantees afterwards."""

import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import safetensors.numpy

from fleetps import CheckpointError, fleet
from fleetps.launch.launchers import Launcher
from fleetps.launch.ranks import Rank, Role
from fleetps.launch.start import Launch
from fleetps.persistence import checkpoint
from fleetps.protocol.placement import WEIGHTS_A_SHARD, Placement
from fleetps.server import bypass
from fleetps.server.options import Options
from fleetps.training.job import Job
from fleetps.training.optimizer import DistributedOptimizer
from simulator import model
from simulator.model import BOUNDED, OWN, STEPS, STOCK, Model, Rows
from simulator.world import Process, Server, World

MODES = ("async", "bounded", "sync", "geo")
MEET_AFTER, ENDS_WITHIN_S = 3, 60
LAUNCH = Launch(Launcher("the simulator", 0, 1), timeout_s=1)


class Scenario:
    world_type, process_type = World, Process

    def __init__(self, seed, folder):
        self.world = world = self.world_type(seed)
        self.folder, self.mode, rng = folder, MODES[seed % len(MODES)], world.rng
        self.workers, servers = rng.choice([2, 2, 3]), rng.choice([1, 2, 2, 2, 3, 4])
        owners = [*range(servers), *rng.choices(range(servers), k=rng.choice([0, 0, 0, 1, 2]))]
        world.placement = Placement(tuple(rng.sample(owners, len(owners))), rng.randrange(3))
        self.bound = {"bounded": rng.randrange(3), "sync": 0}.get(self.mode)
        self.strategy = fleet.DistributedStrategy(
            mode="async" if self.mode == "bounded" else self.mode,
            max_staleness=self.bound if self.mode == "bounded" else None,
            max_pending=rng.randrange(3),
            k_steps=2,
        )
        world.loss, world.duplication, world.delay = (rng.choice([0, 0.05, 0.25]) for _ in range(3))
        world.calm_at = rng.uniform(1, 10)
        self.has_named_tables, self.rolls_back = rng.random() < 0.4, rng.random() < 0.12
        # Each fault has this chance of coming when some worker is about to take a step.
        chances = {self.cut_off: 0.6, self.kill: 0.35, self.stop_server: 0.25, self.crash: 0.12}
        self.plot = [
            (rng.randrange(self.workers), rng.randrange(STEPS), fault)
            for fault, chance in chances.items()
            for _ in range(1 + (fault == self.cut_off))
            if rng.random() < chance and not (self.rolls_back and fault != self.cut_off)
        ]
        restarts = [step for _, step, fault in self.plot if fault in (self.stop_server, self.crash)]
        self.saves_at = rng.randrange(STEPS) if rng.random() < 0.15 else None
        if restarts and rng.random() < 0.5:  # A save right after a restart finds workers away.
            self.saves_at = min(restarts[0] + rng.randrange(2), STEPS - 1)
        self.start_servers(servers, keeps_saves=bool(restarts))
        # With the long patience, faults and saves come while a push is delayed for a lookup.
        self.patience_s = rng.choice([bypass.PATIENCE_S, 0.3])
        self.reads_rows = self.mode in ("async", "bounded") and rng.random() < 0.4
        self.weights_a_shard = (WEIGHTS_A_SHARD, 64)[seed // 4 % 2]
        self.begun = [0] * self.workers
        self.may_be_lost = np.zeros((self.workers, STEPS), bool)
        self.has_crashed = False
        self.killed, self.ended, self.stale, self.saved = set(), set(), [], None

    def start_servers(self, count, keeps_saves):
        options = Options(folder=self.folder, save_every_s=0.3 if keeps_saves else None, keep=1)
        self.world.servers += [Server(self.world, index, options) for index in range(count)]

    def is_over(self):
        return len(self.ended) == self.workers

    def play(self):
        """Raises an AssertionError that says which guarantee was broken."""
        world = self.world
        for worker in range(self.workers):
            world.after(world.rng.choice([0, 0, 1]), self.process_type, world, worker, self.script)

        def errors():
            return [process.error for process in world.processes.values() if process.error]

        if self.has_named_tables:  # Their checks need a part of the other tables on each shard.
            self.weights_a_shard = 1
        with (
            mock.patch.object(bypass, "PATIENCE_S", self.patience_s),
            mock.patch("fleetps.protocol.placement.WEIGHTS_A_SHARD", self.weights_a_shard),
        ):
            has_ended = world.run(lambda: errors() or self.is_over(), ENDS_WITHIN_S)
        if errors():
            raise AssertionError(f"a worker raised {errors()[0]!r}") from errors()[0]
        assert has_ended, f"the job hangs, with steps {self.begun} begun"
        self.read_tables()
        self.check_each_push_counts_once()
        if self.has_named_tables:
            self.check_order_and_admission()
            self.check_eviction()
        calm = set(range(self.workers)) - self.killed - world.given_up
        if not self.has_crashed:
            stale = [each for each in self.stale if {each[0], each[2]} <= calm]
            assert not stale, f"too stale (worker, its step, other worker): {stale}"
        if self.saved is not None and not self.has_crashed:
            torn = self.saved[sorted(calm)].min(2) != self.saved[sorted(calm)].max(2)
            assert not torn.any(), "the checkpoint has a push on one shard and not on another"
        return world.faults

    def script(self, process):
        worker, rng, placement = process.worker, self.world.rng, process.client.placement
        connection = SimpleNamespace(
            client=process.client, launch=LAUNCH, close=process.close, note_finishing=int
        )
        rank = Rank(Role.WORKER, worker, self.workers, placement.server_count)
        job = Job(rank, self.strategy, connection)
        net = Model(process, self.workers, placement.shard_count, self.has_named_tables)
        optimizer = DistributedOptimizer(net.optimizer, self.strategy, job)
        for step in range(self.begun[worker], STEPS):
            self.begun[worker] += 1
            for due in [each for each in self.plot if each[:2] == (worker, step)]:
                self.world.after(rng.uniform(0, 0.3), due[2], process)
            process.compute(rng.choice([0.001, 0.01, 0.1, 0.4]))
            if self.reads_rows:
                self.note_rows(worker, step, net.table(net.ids).detach().flatten(2))
            optimizer.minimize(net.loss(worker, step))
            if self.bound is not None:
                lacks = (net.dense[:, :, : max(0, step + 1 - self.bound)] == 0).any(2).any(0)
                self.stale += [(worker, step, other) for other in lacks.nonzero()[:, 0].tolist()]
            if (worker, step) == (0, self.saves_at):
                self.save(job)
            if step + 1 == MEET_AFTER:
                self.meet(job)
                if self.rolls_back:
                    self.roll_back(job, optimizer, net)
        job.stop()
        self.ended.add(worker)

    def meet(self, job):
        job.barrier()

    def roll_back(self, job, optimizer, net):
        """Takes an earlier step again, which the checks would see unless the load undoes it."""
        checkpoint.save(job, "earlier")
        job.barrier()
        optimizer.minimize(net.loss(job.rank.index, 0))
        job.barrier()
        assert not any(checkpoint.load(job, "earlier", strict=True))
        self.world.faults["load"] += 1

    def note_rows(self, worker, step, rows):
        """`rows` are those of a training lookup before that step, by worker and step."""
        lacks = (rows == 0).any(2)
        if lacks[worker, : max(0, step - self.strategy.max_pending)].any():
            self.stale.append((worker, step, worker))
        if self.bound is not None:
            others = lacks[:, : max(0, step - self.bound)].any(1).nonzero()[:, 0]
            self.stale += [(worker, step, other) for other in others.tolist()]

    def save(self, job):
        try:
            checkpoint.save(job, "whole")
        except CheckpointError:
            assert 0 in self.world.given_up or self.has_restart(), "a calm save failed"
            return
        self.world.faults["save after a restart" if self.has_restart() else "save"] += 1
        manifest = json.loads((self.folder / "whole" / "manifest.json").read_text())
        data = self.folder / "whole" / f"shards-{manifest['id']}"
        files = [data / file["name"] for file in manifest["files"] if file["table"] == STOCK]
        self.saved = self.counts([Rows(**safetensors.numpy.load_file(file)) for file in files])

    def has_restart(self):
        return self.world.faults["server death"] or any(s.is_stopping for s in self.world.servers)

    def cut_off(self, process):
        world = self.world
        lasts_s = 0.5 if self.rolls_back else world.rng.choice([0.5, 3, 6])
        for server in world.rng.sample(world.servers, world.rng.randint(1, len(world.servers))):
            world.cut_until[process.worker, server.index] = world.now + lasts_s
        world.note_fault("partition", lasts_s)

    def kill(self, process):
        if process.is_alive:
            worker, away_s = process.worker, self.world.rng.uniform(0.6, 4)
            process.kill()
            self.killed.add(worker)
            self.may_be_lost[worker, max(0, self.begun[worker] - 4) : self.begun[worker]] = True
            self.world.note_fault("worker death", away_s)
            self.world.after(away_s, self.process_type, self.world, worker, self.script)

    def stop_server(self, _):
        """The server stops as on SIGTERM, which loses nothing."""
        server = self.world.rng.choice(self.world.servers)
        server.is_stopping = server.node is not None

    def crash(self, _):
        server, down_s = self.world.rng.choice(self.world.servers), self.world.rng.uniform(0.1, 3)
        shards = self.world.placement.shards_of(server.index)
        if server.node and all(self.has_saved_the_model(shard.number) for shard in shards):
            server.kill(down_s)
            self.has_crashed = True
            self.may_be_lost |= np.arange(STEPS) < np.array(self.begun)[:, None]

    def has_saved_the_model(self, shard):
        saves = self.folder.glob(f"server-{shard}-*/*/manifest.json")
        return any(b"optimizer 0, group" in save.read_bytes() for save in saves)

    def find_shards(self):
        """A server that is down has its tables on the disk, so it is started to read them."""
        shards = {}
        for server in self.world.servers:
            if server.node is None:
                server.start()
            server.node.adopt(self.world.placement, server.index)
            while any(
                each.checkpoints.fence.drops_requests() for each in server.node.shards.values()
            ):
                server.loop.run_once(0)
            shards |= {number: each.shard for number, each in server.node.shards.items()}
        return [shards[number] for number in sorted(shards)]

    def read_tables(self):
        self.shards = shards = self.find_shards()
        dense = np.concatenate(
            [table.read(0) for shard in shards for table in shard.dense.values()]
        )
        self.dense = dense.reshape(len(shards), self.workers, STEPS)
        self.world.faults["small table"] += bool(shards[0].spans)
        self.rows = {
            key: [Rows(*shard.sparse[key].dump(0, shard.sparse[key].end)) for shard in self.shards]
            for key in self.shards[0].sparse
        }

    def counts(self, pieces):
        """How many updates each step's rows have had."""
        counts = np.zeros(self.workers * STEPS * model.ROWS_A_STEP, int)
        for piece in pieces:
            counts[piece.ids] = piece.usage[:, 1]
        return counts.reshape(self.workers, STEPS, -1)

    def check_each_push_counts_once(self):
        counts, dense = self.counts(self.rows[STOCK]), self.dense
        assert counts.max() <= 1, f"a push was applied {counts.max()} times"
        assert dense.max() <= 1 + 1e-6, f"a push was applied {dense.max()} times"
        lost = ((counts.min(2) == 0) | (dense.min(0) <= 0)) & ~self.may_be_lost
        assert not lost.any(), f"pushes were lost (worker, step): {np.argwhere(lost).tolist()}"

    def check_order_and_admission(self):
        """A sync round scales a gradient by its number of workers, which the dense weight shows."""
        whole = [worker for worker in range(self.workers) if not self.may_be_lost[worker].any()]
        found = {}
        for shard, piece in enumerate(self.rows[OWN]):
            found |= {row: (shard, values[0]) for row, values in zip(*piece[::2], strict=True)}
        for worker in whole:
            for row in range(worker * model.OWN_ROWS, (worker + 1) * model.OWN_ROWS):
                assert row in found, f"row {row} was never admitted"
                shard, value = found[row]
                scales = self.dense[shard, worker] if self.mode == "sync" else np.ones(STEPS)
                expected = model.own_row_in_torch(scales)
                assert abs(value - expected) < 1e-4, (
                    f"pushes were out of order: {value}, {expected}"
                )
                self.world.faults["ordered row"] += 1

    def check_eviction(self):
        """Each shard keeps its share of `max_rows`, and they are the rows that it updated last."""
        for shard, kept, stock in zip(
            self.shards, self.rows[BOUNDED], self.rows[STOCK], strict=True
        ):
            share = (model.MAX_ROWS + shard.id.number) // shard.id.total
            assert kept.usage[:, 1].max(initial=1) == 1, "a push was applied 2 times or more"
            if self.mode == "geo":  # There the stock table's rows come at other times.
                assert len(kept.ids) <= share, "a table has more than max_rows"
                continue
            updated_at = np.sort(stock.usage[stock.usage[:, 1] > 0, 0])
            assert sorted(kept.usage[:, 0]) == updated_at[-share:].tolist(), "wrong rows evicted"
            self.world.faults["eviction"] += len(updated_at) > share
