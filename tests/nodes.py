"""Workers that talk to a server's `Node` directly, with no sockets and on the test's clock."""

from concurrent.futures import Executor, Future

import numpy as np
from msgspec.structs import replace

from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.protocol.specs import ParameterSpec, TableSpec
from fleetps.server.node import Node
from fleetps.server.options import Options
from fleetps.transport import codec

KEY = "optimizer 0"
SPEC = TableSpec("t", 1)
ONE_SHARD = Placement.one_shard_each(1)
TO_SERVER, TO_WORKER = codec.Decoder(m.ToServer), codec.Decoder(m.ToWorker)


class Disk(Executor):
    """Makes each call at once, unless it is stalled."""

    def __init__(self):
        self.is_stalled, self._calls = False, []

    def submit(self, function, *arguments):
        self._calls.append((future := Future(), function, arguments))
        if not self.is_stalled:
            self.catch_up()
        return future

    def catch_up(self):
        while self._calls:
            future, function, arguments = self._calls.pop(0)
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)


def new_node(disk=None, **options):
    return Node(Options(**options), disk or Disk())


def received(outgoing):
    """Each worker's last message other than a ping, by its name, as the wire would deliver it."""
    messages = ((peer, each) for peer, each in outgoing if not isinstance(each, m.Ping))
    return {peer.decode(): TO_WORKER.decode(codec.encode(each)) for peer, each in messages}


def tick(node, now):
    return received(pair for shard in node.shards.values() for pair in shard.tick(now))


def work(node, now=0.0):
    """Takes every save and load as far as it can go."""
    shards = node.shards.values()
    return received(pair for _ in range(50) for shard in shards for pair in shard.work(now))


def lose(node, name):
    for membership in node.memberships:
        membership.lose(name.encode())


class Worker:
    """One process's link to one shard. A call returns what it set off, as `received` does."""

    def __init__(self, node, name, index, of, attempt=None, placement=ONE_SHARD, shard=0):
        self.node, self.name, self.seq = node, name, 0
        self.address = index, name.encode(), shard, placement.epoch
        self.join = m.Join(placement, placement.owners[shard], of, attempt)
        self.joined = self.send(self.join)

    def envelope(self, request, **fields):
        """It takes the next seq, unless it is given one."""
        self.seq += "seq" not in fields
        seq = fields.get("seq", self.seq)
        return replace(m.Envelope(*self.address, seq, max(seq - 1, 0), 0, request), **fields)

    def deliver(self, message, now=0.0):
        message = TO_SERVER.decode(codec.encode(message))
        return received(self.node.handle(self.name.encode(), message, now))

    def send(self, request, now=0.0, **fields):
        return self.deliver(self.envelope(request, **fields), now)

    def ask(self, request, now=0.0, **fields):
        """The reply to a request that waits for no other worker."""
        answers = self.send(request, now, **fields)
        if isinstance(request, m.Transfer):
            answers |= work(self.node, now)
        return answers[self.name].reply

    def probe(self, now=0.0, **fields):
        return self.deliver(replace(m.Probe(*self.address, 1, [self.seq], self.seq), **fields), now)

    def reason(self, now):
        """Why its request waits."""
        tick(self.node, now)
        return self.probe(now)[self.name].waiting

    def barrier(self):
        return self.send(m.Meet("the barrier", m.Pull()))

    def leave(self, has_failed=False):
        return self.send(m.Leave(has_failed))


def job(names, of=None, **options):
    node = new_node(**options)
    return node, *(Worker(node, name, i, of or len(names)) for i, name in enumerate(names))


def started(consistency, names, **options):
    node, *workers = job(names, **options)
    for worker in workers:
        worker.send(create(consistency))
    return node, *workers


def declaration(consistency="async", key=KEY, size=2):
    """Dense table `key`, with `size` parameters of one weight, and sparse table "t"."""
    parameters = [ParameterSpec(str(number), key, "dense", [1], "") for number in range(size)]
    return m.Declaration(key, consistency, parameters, {key: 0}, {"t": (SPEC, 0)})


def declare(consistency="async", size=2):
    return m.Declare(KEY, declaration(consistency, size=size))


def create(consistency="async", key=KEY, term=None):
    return m.Create(key, declaration(consistency, key), term)


def step(gradients=(1, 1), clock=1, key=KEY, lr=1, needs_floor=0, seen=0, ids=(), lookups=0):
    """One SGD step. A gradient of None is one that the worker lacks."""
    flags = bytes(gradient is not None for gradient in gradients)
    values = np.array([-g for g in gradients if g is not None], np.float32)
    rows = m.RowPush(["t"], [len(ids)], 0, np.array(ids, np.int64), -np.ones(len(ids), np.float32))
    push = m.Push([("sgd", {"lr": lr})], [m.DensePush(key, 0, flags, values)], [rows])
    return m.Step(m.Pull([key]), push, m.Stamp(key, 1, seen, clock, needs_floor), lookups)


def weights(response, key=KEY):
    return response.reply.dense[key][1].tolist()
