"""The clock, the network and the servers. A worker is a thread, but only one runs at a time."""

import heapq
import itertools
import random
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import Executor, Future

from fleetps.client.client import KEEP_ALIVE_INTERVAL_S, Client
from fleetps.coordinator.membership import State
from fleetps.protocol import messages as m
from fleetps.protocol.replication import AnyToServer
from fleetps.server.loop import Loop
from fleetps.server.node import Node
from fleetps.transport import codec
from fleetps.transport.zmq_server import Received

PIECE_S = 0.02  # A piece of a save or a load takes this long.
TO_SERVER, TO_WORKER = codec.Decoder(AnyToServer), codec.Decoder(m.ToWorker)


class Killed(BaseException):
    pass


class Inline(Executor):
    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class World:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.loss = self.duplication = self.delay = 0  # Each message's chances, until `calm_at`.
        self.calm_at = 0.0
        self.cut_until = {}  # By worker and server.
        self.placement, self.servers, self.processes = None, [], {}
        self.faults = Counter()
        self.given_up = set()  # The workers that some server has counted as lost.
        self.baton = threading.Semaphore(0)
        self._events, self._order = [], itertools.count()

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action, arguments))

    def run(self, is_over, limit_s):
        """Returns whether it was over within `limit_s` of the last fault."""
        try:
            while not is_over() and self.now < self.calm_at + limit_s:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            return is_over()
        finally:
            for process in self.processes.values():
                process.kill()

    def note_fault(self, kind, lasts_s=0.0):
        self.faults[kind] += 1
        self.calm_at = max(self.calm_at, self.now + lasts_s)

    def is_connected(self, process, server):
        return process.is_alive and self.now >= self.cut_until.get((process.worker, server), 0)

    def carry(self, deliver, frames):
        def happens(fault):
            found = self.now < self.calm_at and self.rng.random() < getattr(self, fault)
            self.faults[fault] += found
            return found

        for _ in range(0 if happens("loss") else 1 + happens("duplication")):
            delay_s = self.rng.uniform(0, 0.5) if happens("delay") else 0.001
            self.after(delay_s, deliver, [bytearray(frame) for frame in frames])


class Server:
    """The real loop, data plane and request logic. To the loop, this is the transport."""

    can_run_plane = True

    def __init__(self, world, index, options):
        self.world, self.index, self._options = world, index, options
        self._turn = 0
        self.start()

    def start(self):
        self.node, self.is_stopping, self._inbox = Node(self._options, Inline()), False, deque()
        self.loop = Loop(self.node, self, lambda: 0)
        self._run(self._turn)

    def kill(self, down_s):
        self.node = None
        self.world.note_fault("server death", down_s)
        self.world.after(down_s, self.start)

    def arrive(self, process, frames):
        if not self.node:
            return
        message = TO_SERVER.decode(frames)
        self._inbox.append((process.peer, frames))
        self._run(self._turn)
        if self.node and isinstance(getattr(message, "request", None), m.Lookup):
            shard = self.node.shards.get(message.shard)
            session = shard and shard.sessions.get(message.worker)
            if (
                session
                and session.queue
                and session.queue[-1].seq < message.seq == session.received
            ):
                self.world.faults["bypass"] += 1

    def now(self):
        return self.world.now

    def receive(self, timeout_s):
        return self.unpack(*self._inbox.popleft()) if self._inbox else None

    def unpack(self, peer, frames):
        return Received(peer, TO_SERVER.decode(frames))

    def run_plane(self, plane, until, bounds_s):
        before = plane.admitted
        if self._inbox:
            plane.serve(*self._inbox.popleft(), self.now(), self._send_frames)
        plane.run_due(self.now(), self._send_frames)
        self.world.faults["data plane"] += plane.admitted - before
        return [0] * (len(bounds_s) + 1), 0.0

    def lend_blocks(self, plane):
        pass

    def frames_in_block(self, peer, shard, seq):
        return None

    def forget_request(self, peer, shard, seq):
        pass

    def send(self, peer, message):
        failure = getattr(getattr(message, "reply", None), "message", "")
        assert "refused a request" not in failure and "Error(" not in failure, message
        return self._send_frames(peer, codec.encode(message))

    def _send_frames(self, peer, frames):
        if not self.world.is_connected(process := self.world.processes[peer], self.index):
            return False
        self.world.carry(lambda sent: process.arrive(self.index, sent), frames)
        return True

    def _run(self, turn):
        if not self.node or turn != self._turn:
            return
        if self.loop.run_once(0):
            self.world.given_up.update(self.node.having(State.LOST))
            if self.is_stopping and self.node.finish():
                return self.kill(self.world.rng.uniform(0.1, 3))
        is_busy = any(shard.checkpoints.is_busy for shard in self.node.shards.values())
        self._turn += 1
        self.world.after(
            max(self.loop.timeout_s(), PIECE_S * is_busy) + 1e-6, self._run, self._turn
        )


class Process:
    """One life of a worker. To its client, this is the transport."""

    def __init__(self, world, worker, script):
        self.world, self.worker, self.is_alive, self.error = world, worker, True, None
        self.peer = b"%d" % len(world.processes)
        self.client = None
        world.processes[self.peer] = self
        self._inboxes = defaultdict(deque)
        self._baton, self._nap, self._is_polling = threading.Semaphore(0), 0, False
        threading.Thread(target=self._live, args=(script,), daemon=True).start()
        world.after(0, self._wake, self._nap)
        world.after(KEEP_ALIVE_INTERVAL_S, self._keep_alive)

    @property
    def endpoints(self):
        return [f"server{server.index}" for server in self.world.servers]

    def find_placement(self):
        return self.world.placement

    def compute(self, duration_s):
        if self.is_alive:
            self.world.after(duration_s, self._wake, self._nap)
            self.world.baton.release()
            self._baton.acquire()
        if not self.is_alive:
            raise Killed

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            self._switch()

    def arrive(self, server, frames):
        self._inboxes[server].append(frames)
        if self._is_polling:
            self._wake(self._nap)

    def now(self):
        return self.world.now

    def pack(self, server, message):
        return [bytes(frame) for frame in codec.encode(message)]

    def send(self, server, frames):
        if self.world.is_connected(self, server):
            self.world.carry(lambda sent: self.world.servers[server].arrive(self, sent), frames)

    def send_again(self, server, frames):
        self.send(server, frames)
        return frames

    def ready(self):
        return [server for server, inbox in sorted(self._inboxes.items()) if inbox]

    def receive(self, server):
        return TO_WORKER.decode(self._inboxes[server].popleft())

    def sleep(self, timeout_s):
        self._is_polling = True
        self.compute(timeout_s + 0.001)
        self._is_polling = False

    def wake(self):
        raise AssertionError("a simulated worker has one thread")

    def why_silent(self, server):
        return ""

    def count_bytes(self):
        return 0, 0

    def close(self, _):
        pass

    def _live(self, script):
        self._baton.acquire()
        try:
            if self.is_alive:
                self.client = Client(self, self.find_placement(), self.worker)
                script(self)
        except Killed:
            pass
        except BaseException as error:
            self.error = error
        self.is_alive = False
        self.world.baton.release()

    def _wake(self, nap):
        if self.is_alive and nap == self._nap:
            self._switch()

    def _switch(self):
        self._nap += 1
        self._baton.release()
        assert self.world.baton.acquire(timeout=60), "a worker never gave the thread back"

    def _keep_alive(self):
        if self.is_alive:
            if self.client:
                self.client.keep_alive()
            self.world.after(KEEP_ALIVE_INTERVAL_S, self._keep_alive)
