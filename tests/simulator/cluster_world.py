"""The world with a cluster in it: servers that talk to each other, and a register that can fail."""

from collections import deque
from concurrent.futures import Future

from fleetps.client.routes import await_shards
from fleetps.coordinator.membership import State
from fleetps.protocol.cluster_map import ClusterMap, ServerEntry
from fleetps.server.loop import Loop
from fleetps.server.node import Node
from fleetps.server.replication.cluster import Seat
from fleetps.transport import codec
from fleetps.transport.register import Register, RegisterError
from fleetps.transport.secret import Secret
from simulator.world import PIECE_S, Inline, Process, Server, World

SECRET = Secret("simulated")
REGISTER = "register"


class MemoryRegister(Register):
    def __init__(self):
        super().__init__("the register", "simulated", SECRET)
        self.value, self.map = b"", None

    def _get(self):
        return self.value

    def _swap(self, old, new):
        if self.value == old:
            self.value, self.map = new, super().decode(new)

    def decode(self, value):
        return self.map if value is self.value else super().decode(value)


class ClusterWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.register, self.register_down_until = MemoryRegister(), 0.0
        self.broken_until = {}  # By sender and receiver. Each is a server's index, or REGISTER.

    def found(self, replicas):
        self.register.create(ClusterMap(7, 0, replicas, "any", "PLAIN"))

    def reaches(self, sender, receiver):
        if receiver == REGISTER and self.now < self.register_down_until:
            return False
        return self.now >= self.broken_until.get((sender, receiver), 0)

    def server_at(self, endpoint):
        return self.servers[int(endpoint.removeprefix("server"))]

    def running(self):
        return [server for server in self.servers if server.node]


class ClusterServer(Server):
    """To the cluster's code it is also the register's client."""

    def __init__(self, world, index, options, machine):
        self.machine, self._lives, self.refuses = machine, 0, True
        super().__init__(world, index, options)

    def start(self):
        self._lives += 1
        self.name, self.frozen_until = f"{self.index}.{self._lives}", 0.0
        self.node, self.is_stopping, self._inbox = Node(self._options, Inline()), False, deque()
        entry = ServerEntry(0, f"server{self.index}", self.machine)
        self.node.join(Seat(self.name, entry, self, self.world.register.map))
        self.loop, self._refusals, self._due_at = Loop(self.node, self, lambda: 0), [], None
        self._run_soon(0)

    def end(self, refuses=True):
        """A machine that dies refuses no connection, and is only silent."""
        self.node, self.refuses = None, refuses

    def submit(self, known, proposed):
        world, future, node = self.world, Future(), self.node

        def answer():
            if self.node is not node:
                return
            is_up = world.reaches(self.index, REGISTER)
            # A change may be made, and its answer lost.
            if is_up or (world.rng.random() < 0.2 and not self._is_alone()):
                stands = world.register.replace(known, proposed)
            if is_up:
                future.set_result(stands)
            else:
                world.faults["register down"] += proposed is not None
                future.set_exception(RegisterError("the register is down"))
            self._run_soon(0)

        world.after(world.rng.choice([0.001, 0.003, 0.05]), answer)
        return future

    def send_to_server(self, endpoint, message):
        world, target = self.world, self.world.server_at(endpoint)
        if not world.reaches(self.index, target.index):
            return
        if target.node:
            world.carry(target.arrive_from_server, [bytes(f) for f in codec.encode(message)])
        elif target.refuses:
            self._refusals.append(endpoint)

    def take_refusals(self):
        refusals, self._refusals = self._refusals, []
        return refusals

    def arrive(self, process, frames):
        self._take(process.peer, frames)

    def arrive_from_server(self, frames):
        self._take(b"server", frames)

    def _is_alone(self):
        return self.world.now < self.world.broken_until.get((self.index, REGISTER), 0)

    def _take(self, peer, frames):
        if self.node:
            self._inbox.append((peer, frames))
            self._work()

    def _run_soon(self, delay_s):
        due_at = max(self.world.now + delay_s, self.frozen_until) + 1e-6
        if self._due_at is None or due_at < self._due_at:
            self._due_at = due_at
            self.world.after(due_at - self.world.now, self._wake, due_at)

    def _wake(self, due_at):
        if self.node and due_at == self._due_at:
            self._due_at = None
            self._work()

    def _work(self):
        node, now = self.node, self.world.now
        if now >= self.frozen_until and self.loop.run_once(0):
            for shard in node.shards.values():
                self.world.given_up.update(shard.membership.having(State.LOST))
            if self.is_stopping:
                node.departure.stop(now)
            if node.departure.is_over(now):
                self.world.faults["drained"] += not node.cluster.copies.all
                return self.end()
        is_busy = any(shard.checkpoints.is_busy for shard in node.shards.values())
        pause_s = PIECE_S if is_busy else 0.002 * (node.cluster.idle_s is not None)
        self._run_soon(0 if self._inbox else max(self.loop.timeout_s(), pause_s))


class ClusterProcess(Process):
    def find_placement(self):
        return await_shards(self, self._read_register, "the register", 60)

    def connect(self, endpoint):
        return self.world.server_at(endpoint).index

    def disconnect(self, server):
        self._inboxes.pop(server, None)

    def wake(self):
        self.world.after(0, self._wake, self._nap)

    def _read_register(self):
        if not self.world.reaches(self.peer, REGISTER):
            raise RegisterError("the register is down")
        return self.world.register.map

    def _keep_alive(self):
        is_stalled = self.is_alive and self.client and self.client.has_silent_shard
        if is_stalled and self.world.reaches(self.peer, REGISTER):
            self.client.follow(self.world.register.map)
        super()._keep_alive()
