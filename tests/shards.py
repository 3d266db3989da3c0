"""Workers that talk to the server's request logic directly, with no sockets."""

from fleetps.server.shard import Shard


class Worker:
    """Each call returns the replies that it set off, by worker name."""

    def __init__(self, shard, name, index, of, attempt=None):
        self.shard, self.name, self.index, self.seq = shard, name.encode(), index, 0
        place = {"worker_num": of, "server_index": 0, "server_num": 1, "attempt": attempt}
        self.joined = self.send("join", **place)

    def send(self, op, **fields):
        self.seq += 1
        head = {"op": op, "worker": self.index, "incarnation": self.name, "seq": self.seq}
        return {p.decode(): r for p, r in self.shard.handle(self.name, head | fields, 0.0)}

    def barrier(self):
        return self.send("meet", call="the barrier")

    def leave(self, failed=False):
        return self.send("leave", failed=failed)


def job(names, of=None, **options):
    shard = Shard()
    workers = [Worker(shard, name, i, of or len(names), **options) for i, name in enumerate(names)]
    return shard, *workers
