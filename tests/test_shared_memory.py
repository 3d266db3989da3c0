"""Blocks of memory in place of array frames, between a worker and the servers of its machine."""

import contextlib
import copy
import fcntl
import gc
import os
import re
import signal
import struct
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import zmq
from nodes import TO_SERVER, TO_WORKER
from proxy import Proxy
from support import JOBS, assert_same, exact, plain_step, wait_until
from test_bypass import serve
from test_faults import OWN_SAVES, Counter, stop
from test_strangers import CURVE, PLAIN
from torch import nn, optim

from fleetps import ConfigurationError, SparseEmbedding, SparseEmbeddingBag, _native, fleet
from fleetps.protocol import messages as m
from fleetps.transport import blocks, codec, shared_memory

OFF = {"FLEETPS_SHARED_MEMORY": "0"}
SIZE = 50_000  # Floats: enough to be worth sharing, on each of two servers.


@pytest.fixture
def ours():
    """Returns a function that leaves out the blocks which other tests' remains still hold."""
    held = mapped() | descriptors()
    return lambda names: names - held


def mapped(pid="self"):
    return set(re.findall(r"memfd:fleetps-(\w+)", Path(f"/proc/{pid}/maps").read_text()))


def descriptors(pid="self"):
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(fd))
    return set(re.findall(r"memfd:fleetps-(\w+)", " ".join(links)))


@pytest.fixture
def watched(processes):
    """Returns a function that joins this process to a server, through a proxy that it returns."""

    def join(**variables):
        proxy = stack.enter_context(contextlib.closing(Proxy(*processes.serve(**variables))))
        fleet.init(servers=proxy.endpoint)
        stack.callback(fleet.stop_worker)
        return proxy

    with contextlib.ExitStack() as stack:
        yield join


def shares(proxy, counter):
    """Whether steps stay off the network, after three in which they may begin to."""
    counter.step(3)
    counter.counts()
    before = len(proxy.carried)
    counter.step(2)
    counter.table.num_rows()
    return len(proxy.carried) - before < counter.dense.nbytes


@pytest.mark.parametrize(
    ("worker", "server", "is_shared"),
    [
        ({}, {}, True),
        (OFF, {}, False),
        ({}, OFF, False),
        (PLAIN, PLAIN, True),
        (CURVE, CURVE, True),
    ],
    ids=["default", "off-on-the-worker", "off-on-the-server", "secret", "encrypted"],
)
def test_steps_stay_off_the_network_unless_either_side_says_no(
    processes, watched, monkeypatch, ours, worker, server, is_shared
):
    for name, value in worker.items():
        monkeypatch.setenv(name, value)
    proxy, counter = watched(**server), Counter(SIZE)
    assert shares(proxy, counter) == is_shared
    assert bool(mapped(processes.started[0].pid)) == is_shared
    assert bool(ours(mapped())) == (worker != OFF)
    assert counter.counts() == ([5], [5])


def test_a_delayed_push_that_the_data_plane_takes_over_is_answered_in_its_block(processes):
    """This server ticks very often, so its plane closes and opens again while a push waits."""
    setup = "from fleetps.server import data_plane, loop"
    setup += "; data_plane._MAX_BACKOFF, loop._TICK_S = 0, 0.001"
    with contextlib.closing(Proxy(serve(processes, patience_s=0.2, setup=setup))) as proxy:
        fleet.init(servers=proxy.endpoint)
        counter = Counter(SIZE)
        counter.step(3)
        counter.counts()
        before = len(proxy.carried)
        for _ in range(10):
            counter.step()
            time.sleep(0.01)
        counter.table.num_rows()
        carried, counts = len(proxy.carried) - before, counter.counts()
        fleet.stop_worker()
    assert carried < counter.dense.nbytes
    assert counts == ([13], [13])


def test_a_python_that_has_no_names_for_memfds_shares_too(processes):
    """As conda's, which is built for an old glibc."""
    strip = """import fcntl, os
for module in (os, fcntl):
    for name in dir(module):
        if "SEAL" in name or name.startswith(("MFD_", "memfd_")): delattr(module, name)
"""
    serve = "-c", f"{strip}import fleetps.__main__", "serve", "--bind", "127.0.0.1:0"
    server = processes.python(*serve)
    script = f"""{strip}
import torch
from fleetps import fleet
fleet.init(servers={server.endpoint!r})
weight = torch.nn.Parameter(torch.zeros({SIZE}))
optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight], lr=1.0))
for _ in range(5): optimizer.minimize(weight.sum())
assert open("/proc/{server.pid}/maps").read().count("memfd:fleetps") > 1
"""
    processes.python("-c", script).finish()


def test_a_bad_value_of_the_variable_is_named_on_both_sides(processes, monkeypatch):
    told = "FLEETPS_SHARED_MEMORY is 'maybe'. Set it to 1 or 0"
    serve = "-m", "fleetps", "serve", "--bind", "127.0.0.1:0"
    output = processes.python(*serve, FLEETPS_SHARED_MEMORY="maybe").finish(False)
    assert output.startswith(f"fleetps: {told}")
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", "maybe")
    for servers in (processes.serve(), 1):
        with pytest.raises(ConfigurationError, match=told):
            fleet.init(servers=servers)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(6000, 64, mode="sum", sparse=True)
        self.hidden = nn.Linear(64, 300)

    def forward(self, ids):
        weights = self.hidden.bias[:2].sigmoid().expand(ids.shape)  # Backward reads the rows.
        return self.hidden(self.bags(ids, per_sample_weights=weights)).tanh().square().mean()


@pytest.mark.parametrize(
    ("where", "mode", "switch"),
    [("embedded", "async", "1"), ("apart", "async", "1"), ("apart", "async", "0"),
     ("apart", "sync", "1"), ("apart", "geo", "1")],
)  # fmt: skip
def test_training_equals_plain_torch_as_batches_outgrow_their_blocks(
    processes, monkeypatch, ours, where, mode, switch
):
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", switch)
    fleet.init(servers=1 if where == "embedded" else processes.serve(2))
    model = Wide()
    oracle = copy.deepcopy(model)
    plain = optim.SGD(oracle.parameters(), lr=0.5)
    inner = optim.SGD(model.parameters(), lr=0.5)
    optimizer = fleet.distributed_optimizer(inner, exact(mode=mode, k_steps=1))
    for size in (100, 100, 100, 1500, 10, 1500, 100):
        parts = torch.randint(6000, (3, size, 2))
        optimizer.minimize(sum(map(model, parts)))
        plain_step(sum(map(oracle, parts)), plain)
    assert bool(ours(mapped())) == (switch == "1")
    fleet.stop_worker()
    assert_same(model, oracle)


def test_tensors_above_a_frames_size_cross_the_network_whole(processes, monkeypatch):
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", "0")
    fleet.init(servers=processes.serve())
    weights = [nn.Parameter(torch.zeros(size)) for size in (7, codec.MAX_FRAME_BYTES // 4 + 5)]
    optimizer = fleet.distributed_optimizer(optim.SGD(weights, lr=1.0, maximize=True), exact())
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    optimizer.step()
    assert all(torch.equal(weight, weight.grad) for weight in weights)


def test_rows_that_a_graph_keeps_stay_as_they_are_and_take_few_descriptors(ours):
    fleet.init(servers=1)
    bags = SparseEmbeddingBag("t", 64, init_scale=1)
    ids = torch.arange(60 * 200).view(60, 1, 200)
    weights = torch.ones(ids.shape, requires_grad=True)
    pooled = [bags(i, per_sample_weights=w) for i, w in zip(ids, weights, strict=True)]
    assert 2 < len(ours(descriptors())) < 20
    torch.cat(pooled).sum().backward()
    torch.testing.assert_close(weights.grad, SparseEmbedding("t", 64, init_scale=1)(ids).sum(-1))


@pytest.mark.parametrize("mode", ["async", "bounded", "sync", "geo"])
def test_what_a_server_keeps_of_one_worker_is_whole_when_another_needs_it(processes, mode):
    """Each step has ids of its own, and the first worker is ahead as far as the mode lets it."""
    script = """
def step():
    optimizer.minimize(dense[:, rank].sum() + table(wide[rank, number]).sum())
wide = torch.arange(1000, 1000 + 2 * 8 * 3000).view(2, 8, -1)
if mode == "geo":
    table = torch.nn.Embedding.from_pretrained(torch.zeros(49000, 2), freeze=False, sparse=True)
    optimizer.add_param_group({"params": [table.weight]})
fleet.barrier_worker()
if rank and mode in ("async", "geo"): wait_for("ahead")
"""
    check = """
mark("ahead"); fleet.barrier_worker()
assert "memfd:fleetps" in Path("/proc/self/maps").read_text()
for each in table(wide).detach().flatten(0, 1):
    assert len(each.unique()) == 1 and each[0, 0] in {"sync": [0.5], "geo": [0.5, 1]}.get(mode, [1])
"""
    arguments = JOBS / "traced.py", mode, 8, f"0={script}", f"end={check}"
    for worker in processes.workers(2, processes.serve(), *arguments):
        worker.finish()


@pytest.mark.parametrize(
    "strategy",
    [{"max_pending": 2}, {"mode": "sync", "wire_dtype": "bfloat16"}],
    ids=["async", "sync"],
)
def test_what_is_lost_goes_again_without_its_block_and_sharing_resumes(watched, strategy):
    proxy, counter = watched(), Counter(SIZE, **strategy)
    for lost in ("request", "reply"):
        assert shares(proxy, counter)
        proxy.lose_next(lost)
        counter.step(3)
    assert shares(proxy, counter)
    assert proxy.breaks == 2
    assert counter.counts() == ([21], [21])


def test_a_restarted_server_gets_the_pushes_in_flight_and_shares_again(processes):
    endpoints = processes.serve(1, *OWN_SAVES, "inf")
    fleet.init(servers=endpoints)
    counter = Counter(SIZE, max_pending=3)
    counter.step(5)
    counter.counts()
    assert len(mapped(processes.started[0].pid)) > 1
    stop(processes.started[0], signal.SIGTERM)
    for _ in range(3):
        counter.optimizer.minimize(counter.dense.sum())
    processes.serve(1, *OWN_SAVES, "inf", port=endpoints[0].split(":")[1])
    counter.step(5)
    assert counter.counts() == ([13], [10])
    assert len(mapped(processes.started[1].pid)) > 1


def test_a_server_that_cannot_open_a_block_is_sent_frames(processes, watched, monkeypatch):
    """As on another machine, where the worker's pid is some other process's."""
    proxy, server, create = watched(), processes.started[0].pid, shared_memory.create

    def elsewhere(nbytes):
        fd, address, memory = create(nbytes)
        return fd, struct.pack("<I", server) + address[4:], memory

    monkeypatch.setattr(shared_memory, "create", elsewhere)
    counter = Counter(SIZE)
    assert not shares(proxy, counter)
    assert not mapped(server)
    assert counter.counts() == ([5], [5])


def test_a_server_that_opens_offers_and_no_larger_block_costs_few_resends(monkeypatch):
    attach, refused = shared_memory.attach, []

    def only_offers(address):
        block = attach(address)
        return block if block is None or len(block) == 1 else refused.append(address)

    monkeypatch.setattr(shared_memory, "attach", only_offers)
    fleet.init(servers=1)
    counter = Counter(SIZE, max_pending=0)
    counter.step(40)
    assert counter.counts() == ([40], [40])
    assert 2 <= len(refused) <= 6


def test_a_worker_that_cannot_make_a_block_says_so_once_and_sends_frames(processes):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for _ in range(40): table(torch.arange(10_000))
"""
    (worker,) = processes.workers(
        1, processes.serve(), JOBS / "traced.py", "async", 3, f"1={script}"
    )
    assert worker.finish().count("shares no more memory") == 1
    assert processes.results(1)[0]["rows"] == [[3]]


def test_blocks_are_used_again_and_given_back_on_both_sides(processes, ours):
    fleet.init(servers=processes.serve())
    counter, server = Counter(SIZE, max_pending=8), processes.started[0].pid
    for _ in range(20):
        counter.optimizer.minimize(counter.dense.sum())
    busy = ours(descriptors())
    assert len(busy) > 8
    fleet.distributed_optimizer(counter.optimizer, exact())
    counter.step(150)
    calm = ours(descriptors())
    assert len(calm) <= 5
    assert calm < busy
    wait_until(lambda: mapped(server) <= calm, "the server lets go of the others")
    assert not descriptors(server)
    fleet.stop_worker()
    assert not ours(descriptors())
    wait_until(lambda: not mapped(server), "the server lets go of all")
    del counter
    gc.collect()
    assert not ours(mapped())


def test_a_server_lets_go_of_a_killed_workers_blocks_though_its_child_lives(processes):
    script = """
for _ in range(5): table(torch.arange(10_000))
os.fork() or time.sleep(240)
mark("shared"); wait_for("never")
"""
    (worker,) = processes.workers(
        1, processes.serve(), JOBS / "traced.py", "async", 1, f"0={script}"
    )
    wait_until((processes.folder / "shared").exists, "the worker trains")
    server, children = processes.started[0].pid, psutil.Process(worker.pid).children()
    try:
        assert len(mapped(server)) > 1
        stop(worker)
        wait_until(lambda: not mapped(server), "the server lets go")
    finally:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def test_loaders_that_fork_and_end_between_steps_leave_the_blocks_alone(watched):
    proxy, counter = watched(), Counter(SIZE, max_pending=2)
    assert shares(proxy, counter)
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        for _ in loader:
            counter.step()
    assert shares(proxy, counter)
    assert counter.counts() == ([16], [16])


def paired():
    """A worker's and a server's blocks, once they have agreed to share."""
    worker, server = blocks.WorkerBlocks(True), blocks.ServerBlocks()
    worker.pack(request(0))
    assert worker.unpack([server.unpack(b"a", [worker.offer()])]) == m.Ping()
    return worker, server


def request(seq, size=10_000):
    rows = m.RowPush(["t"], [9], None, np.arange(9), np.full(size, seq, np.float32))
    return m.Envelope(0, b"a", 0, 0, seq, 0, 0, m.Update(m.Pull(), m.Push(rows=[rows])))


def response(seq, size):
    return m.Response(0, seq, m.Values(np.full(size, seq, np.float32)))


def pushed(envelope):
    return envelope.request.push.rows[0]


def test_the_first_copy_of_a_request_that_went_again_is_still_whole_and_harms_no_later_one():
    worker, server = paired()
    first = worker.pack(request(1))
    (held, _), again = server.unpack(b"a", list(first.frames)), worker.unshared(first)
    del first
    worker.unpack([server.unpack(b"a", [next_offer(worker)])])
    second, _ = server.unpack(b"a", list((kept := worker.pack(request(2))).frames))
    assert kept.address
    assert worker.unpack(server.pack(b"a", response(1, 20_000))) == m.Ping()
    assert set(pushed(held).values) == set(pushed(TO_SERVER.decode(again.frames)).values) == {1}
    assert set(pushed(second).values) == {2}


def next_offer(worker):
    return next(filter(None, (worker.offer() for _ in range(100))))


@pytest.mark.parametrize(("there", "back"), [(10, 10**6), (10**6, 10), (10**6, 10**6)])
def test_what_outgrows_a_block_goes_in_frames_and_the_next_block_has_room(there, back):
    worker, server = paired()
    frames = []
    for seq in (1, 2):
        packed = worker.pack(request(seq, there))
        got = pushed(server.unpack(b"a", list(packed.frames))[0])
        assert (got.values == np.full(there, seq)).all()
        assert got.ids.tolist() == [*range(9)]
        reply = server.pack(b"a", response(seq, back))
        frames.append(len(packed.frames) + len(reply))
        assert (worker.unpack(reply).reply.values == np.full(back, seq)).all()
        again = pushed(TO_SERVER.decode(worker.unshared(packed).frames))
        assert (again.values == np.full(there, seq)).all()
        worker.unpack([server.unpack(b"a", [next_offer(worker)])])
    assert frames[0] > frames[1] == 2


def test_a_block_that_one_large_message_needed_is_given_up_for_a_small_one():
    worker, _ = paired()
    sizes = [10**6] * 2 + [10_000] * 2 * blocks._IDLE_REQUESTS
    room = [len(worker.pack(request(1, size)).lease) for size in sizes]
    assert room[-1] == room[0] < 4 * 10**6 < room[2]


def test_a_block_that_could_shrink_under_its_reader_is_not_opened(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "fcntl", lambda *_: 0)
        fd, address, _ = shared_memory.create(4096)
    assert shared_memory.is_open(address)
    assert shared_memory.attach(address) is None
    os.close(fd)


def test_a_damaged_tag_is_refused_or_dropped_and_the_server_lives_on(processes, tmp_path):
    (endpoint,) = processes.serve()
    fd, address, memory = shared_memory.create(4096)
    pid, _, name = struct.unpack("<II16s", address)
    lookup = m.Lookup(m.Pull(rows=[m.RowPull(["t"], [16], np.arange(16), False)]))
    (head,) = codec.encode(m.Envelope(0, b"a", 0, 0, 1, 0, 0, lookup), _native.Arena(memory, 0))

    def tag(address=address, used=128):
        return shared_memory.tag(address, used)

    def placed(start, nbytes):
        return tag() + head.replace(struct.pack("=QQ", 0, 128), struct.pack("=QQ", start, nbytes))

    with (
        zmq.Context() as context,
        context.socket(zmq.DEALER) as dealer,
        open(tmp_path / "plain", "wb") as plain,
    ):
        dealer.rcvtimeo, dealer.linger = 30_000, 0
        dealer.connect(f"tcp://{endpoint}")
        for wrong in ((pid, fd, bytes(16)), (pid, plain.fileno(), name), (2**32 - 1, fd, name)):
            dealer.send(tag(struct.pack("<II16s", *wrong)))
            dealer.send(tag(struct.pack("<II16s", *wrong)) + head)
        dealer.send(tag())
        assert dealer.recv() == tag()  # So those before it got no answer.
        for frame, cause in (
            (tag()[:-1], "not from fleetps"),
            (tag() + b"junk", "not from fleetps"),
            (head, "more than its block holds"),
            (tag(used=4096 + 64) + head, "outside its block"),
            (tag(used=2**64 - 64) + head, "outside its block"),
            (tag(used=3) + head, "outside its block"),
            (tag() + codec.encode(m.AskStatus())[0], "only a request may lie in a block"),
            (tag() + codec.encode(m.Envelope(0, b"a", 0, 0, [], 0, 0, lookup))[0], "damaged"),
            (placed(0, 4104), "more than its block holds"),
            (placed(4088, 16), "damaged"),
            (placed(2**64 - 8, 8), "damaged"),
            (placed(1, 8), "not aligned"),
        ):
            dealer.send(frame)
            assert cause in TO_WORKER.decode(dealer.recv_multipart()).reply.message
    os.close(fd)
    fleet.init(servers=endpoint)
    assert SparseEmbedding("t", 1).num_rows() == 0
