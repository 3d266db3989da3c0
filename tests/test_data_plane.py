"""The native data plane answers as the dispatcher does, and leaves it all that is unusual."""

import copy
import random
from collections import deque

import msgspec
import numpy as np
import pytest
import torch
from nodes import KEY, TO_SERVER, TO_WORKER, new_node
from support import Net, assert_same, batches, plain_step
from torch import optim

import fleetps
from fleetps import fleet
from fleetps.client.status import ask
from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.protocol.specs import ParameterSpec, TableSpec
from fleetps.server.loop import Loop
from fleetps.transport import codec
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.zmq_server import Received

WORKERS, SIZES, OTHER = 2, [3, 9000, 1], "optimizer 1"
SPECS = {
    "a": TableSpec("a", 4, init_scale=0.1),
    "b": TableSpec("b", 4, max_rows=16, row_dtype="bfloat16"),
    "c": TableSpec("c", 300, count_filter=2),
}
SETTINGS = [("adam", {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "maximize": True})]


class Server:
    """A real loop on the test's clock, with or without its data plane."""

    def __init__(self, can_run_plane, **options):
        self.can_run_plane, self.time, self.natively = can_run_plane, 1.0, 0
        self._inbox, self._sent, self.node = deque(), [], new_node(**options)
        self.loop = Loop(self.node, self, lambda: 0)

    def take(self, peer, frames):
        """Returns what it sends, as bytes that are equal only for equal messages."""
        self._inbox.append((peer, [bytearray(frame) for frame in frames]))
        self.loop.run_once(0)
        return self.idle(0)

    def idle(self, seconds):
        self.time += seconds
        self.loop.run_once(0)
        sent, self._sent = self._sent, []
        return sorted(sent, key=lambda pair: pair[0])

    def state(self):
        self.idle(1)
        dispatcher = self.node.shards[0]
        shard, status = dispatcher.shard, self.loop.status()
        dense = {k: (t.dump(0, t.size), t.steps, t.moved) for k, t in shard.dense.items()}
        rows = {key: table.dump(0, table.end) for key, table in shard.sparse.items()}
        seqs = [
            (s.received, s.acked, s.written, s.last_change, s.skipped)
            for s in dispatcher.sessions.values()
        ]
        steps = dispatcher.registry.global_steps
        return dense, rows, seqs, steps, shard.positions, status["workers"], status["updates"]

    def now(self):
        return self.time

    def receive(self, timeout_s):
        return self.unpack(*self._inbox.popleft()) if self._inbox else None

    def unpack(self, peer, frames):
        try:
            return Received(peer, TO_SERVER.decode(frames))
        except codec.MalformedMessageError:
            return None

    def run_plane(self, plane, until, bounds_s):
        before = plane.admitted
        if self._inbox:
            plane.serve(*self._inbox.popleft(), self.time, self._send_frames)
        plane.run_due(self.time, self._send_frames)
        self.natively += plane.admitted - before
        return [0] * (len(bounds_s) + 1), 0.0

    def lend_blocks(self, plane):
        pass

    def frames_in_block(self, peer, shard, seq):
        return None

    def forget_request(self, peer, shard, seq):
        pass

    def send(self, peer, message):
        return self._send_frames(peer, codec.encode(message))

    def _send_frames(self, peer, frames):
        message = TO_WORKER.decode([bytearray(frame) for frame in frames])
        self._sent.append((peer, msgspec.msgpack.encode(message, enc_hook=np.ndarray.tobytes)))
        return True


class Twins:
    """Sends the same frames to a server that has the data plane, and to one that has none."""

    def __init__(self, seed, looks_ahead=True, **options):
        self.looks_ahead = looks_ahead
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.native, self.plain = Server(True, **options), Server(False, **options)
        self.seqs = [0] * WORKERS
        for worker in range(WORKERS):
            self.send(worker, m.Join(Placement.one_shard_each(1), 0, WORKERS))
            for key in KEY, OTHER:
                parameters = [ParameterSpec(str(n), key, "dense", [n], "") for n in SIZES]
                sparse = {name: (spec, 0) for name, spec in SPECS.items()}
                self.send(
                    worker, m.Create(key, m.Declaration(key, "async", parameters, {key: 2}, sparse))
                )

    def frames(self, worker, request):
        seq = self.seqs[worker] = self.seqs[worker] + 1
        acked, is_rounded = max(0, seq - self.rng.choice([4, 9])), self.rng.random() < 0.2
        sent = m.Envelope(worker, b"first", 0, 0, seq, seq - 1, acked, request, is_rounded)
        sent.skipped = {1: seq // 2} if seq % 3 else {}
        return [bytes(frame) for frame in codec.encode(sent)]

    def send(self, worker, request):
        return self.deliver(worker, self.frames(worker, request))

    def deliver(self, worker, frames):
        sent = self.plain.take(b"%d" % worker, frames)
        assert self.native.take(b"%d" % worker, frames) == sent
        return sent

    def idle(self, seconds):
        assert self.native.idle(seconds) == self.plain.idle(seconds)

    def check_state(self):
        np.testing.assert_equal(self.native.state(), self.plain.state())

    def rows(self):
        keys = self.rng.sample(list(SPECS), self.rng.randint(1, len(SPECS)))
        counts = [self.rng.choice([0, 1, 40]) for _ in keys]
        ids = [self.numbers.choice(90, count, replace=False) - 5 for count in counts]
        return keys, counts, np.concatenate(ids)

    def pull(self, dense=()):
        parts = range(self.rng.randrange(3))
        rows = [
            m.RowPull(*self.rows(), self.rng.random() < 0.5, self.rng.randrange(3)) for _ in parts
        ]
        return m.Pull(list(dense), rows)

    def step(self, scale=1.0):
        rng, key = self.rng, self.rng.choice([KEY, KEY, OTHER])

        def gradients(count):
            return (self.numbers.uniform(-1, 1, count) * scale).astype(np.float32)

        flags = bytes([1, rng.random() < 0.7, key == KEY and rng.random() < 0.2])
        size = sum(size for size, flag in zip(SIZES, flags, strict=True) if flag)
        keys, counts, ids = self.rows()
        floats = sum(SPECS[name].dim * count for name, count in zip(keys, counts, strict=True))
        group = rng.choice([0, 0, None])
        dense = [m.DensePush(key, group, flags, gradients(size))]
        rows = [m.RowPush(keys, counts, group, ids, gradients(floats), rng.random() < 0.1)]
        push = m.Push(SETTINGS, dense, rows) if rng.random() < 0.9 else m.Push()
        stamp = m.Stamp(key, int(bool(push)), rng.randrange(30), rng.randrange(1 << 40), -3)
        stamp.lookahead = rng.random() < 0.5 and self.looks_ahead
        stamp.position = rng.choice([None, rng.randbytes(3)])
        stats = rng.choice([None, m.Stats(5, rng.random(), 2.0, 3.0, 4.0, 0.0, 0.5, None)])
        return m.Step(self.pull([key] * (rng.random() < 0.9)), push, stamp, rng.randrange(3), stats)

    def play(self, turns, scale=1.0):
        rng, sent = self.rng, []
        for _ in range(turns):
            worker, chance = rng.randrange(WORKERS), rng.random()
            if chance < 0.1 and sent:
                self.deliver(*rng.choice(sent[-6:]))
            elif chance < 0.2:
                self.idle(rng.choice([0.002, 0.02, 0.2]))
            elif chance < 0.25:
                self.send(worker, m.Describe("a"))
            else:
                lookup = m.Lookup(self.pull(), rng.random() < 0.8)
                sent.append(
                    (worker, self.frames(worker, self.step(scale) if chance < 0.65 else lookup))
                )
                self.deliver(*sent[-1])
        self.check_state()


@pytest.mark.parametrize("seed", range(8))
def test_its_replies_and_tables_equal_the_dispatchers_to_the_bit(seed):
    twins = Twins(seed)
    twins.play(200)
    assert twins.native.natively > 100


def test_so_do_its_reports_of_weights_that_overflow():
    """Such a step is answered as a repeat is, with weights that do not look ahead."""
    twins = Twins(0, looks_ahead=False)
    twins.play(150, scale=3e38)
    assert twins.native.natively > 50


@pytest.mark.parametrize("spills", [False, True], ids=["full", "spilled"])
def test_so_does_a_server_whose_memory_runs_out(spills, tmp_path):
    twins = Twins(1, False, max_memory_bytes=400_000, spill_folder=tmp_path if spills else None)
    twins.play(300)
    table = twins.native.node.shards[0].shard.sparse["c"]
    assert twins.native.natively > 5
    assert table.disk_rows if spills else len(table) < 90


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_message_does_what_it_does_to_the_dispatcher(seed):
    twins = Twins(seed, looks_ahead=False)  # A damaged learning rate may overflow.
    for _ in range(150):
        rng, request = twins.rng, twins.step()
        request.lookups = 0
        header, *arrays = frames = twins.frames(0, request)
        damaged = bytearray(header)
        # The envelope is left alone, since a wrong seq would end the worker's part in the test.
        at = rng.choice([rng.randrange(36, min(len(header), 250)), -rng.randint(1, 60)])
        damaged[at] = rng.choice([0, 1, 0xC0, 0xFF, rng.randrange(256)])
        twins.deliver(0, rng.choice([[damaged, *arrays]] * 5 + [[header[:at], *arrays], [header]]))
        twins.deliver(0, frames)
        twins.send(1, m.Lookup(m.Pull()))
    twins.check_state()
    assert twins.native.natively > 50


def test_it_applies_nothing_of_a_step_with_a_nan():
    twins = Twins(0)
    twins.play(20)
    while not (step := twins.step()).push:
        pass
    step.push.dense[0].values[0], step.lookups = np.nan, 0
    before = twins.native.state()[:2]
    assert b"not finite" in twins.send(0, step)[-1][1]
    np.testing.assert_equal(twins.native.state()[:2], before)


@pytest.mark.parametrize("shares_memory", ["0", "1"])
@pytest.mark.parametrize(
    "rule", [optim.SGD, optim.Adagrad, fleetps.optim.RowwiseAdagrad], ids=lambda rule: rule.__name__
)
def test_it_serves_nearly_all_of_a_real_job(processes, monkeypatch, rule, shares_memory):
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", shares_memory)
    fleet.init(servers=(endpoints := processes.serve()))
    model = Net()
    model.wide = torch.nn.Parameter(torch.ones(20_000))  # It needs a frame or a block.
    oracle = copy.deepcopy(model)
    plain, inner = (rule(each.parameters(), lr=0.1) for each in (oracle, model))
    optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(max_pending=0))
    for batch in batches(40):
        optimizer.minimize(model(batch) + model.wide.square().mean())
        plain_step(oracle(batch) + oracle.wide.square().mean(), plain)
    assert_same(model, oracle)
    (status,) = ask([Endpoint.parse(endpoints[0], "the server")], 30)
    assert 70 <= status["native_requests"] <= status["requests"]["exchange"]["count"] <= 90
