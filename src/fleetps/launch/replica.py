"""A job's own server when shards have copies. `supervisor` starts it, with these arguments.

It prints its endpoint, and later the address of each new store, for the server that may follow it.
"""

import dataclasses
import functools
import logging
import signal
import sys

from fleetps.launch.store_register import StoreRegister
from fleetps.server.lifetime import UntilOwnerEnds, open_pidfd
from fleetps.server.options import Options
from fleetps.server.process import Server
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret


def main(
    job: str, index: str, bind: str, owner_pid: str, host: str, store: str, shards: str, port: str
) -> None:
    logging.basicConfig(format="fleetps: %(message)s")
    done = UntilOwnerEnds(open_pidfd(int(owner_pid)))
    signal.signal(signal.SIGTERM, lambda number, frame: done.end_after_the_workers())
    options = dataclasses.replace(Options.of_a_job(int(index)), shards=int(shards))
    server = Server(Endpoint(bind, int(port)), options)
    tell = functools.partial(print, flush=True)
    server.join(StoreRegister(store, job, Secret.from_environment(), tell), host, int(index))
    tell(server.endpoint)
    server.run(done)


if __name__ == "__main__":
    main(*sys.argv[1:])
