"""A server that a job starts for itself: `python -m fleetps.server JOB INDEX HOST PID`.

It prints its endpoint for the worker that started it. A later worker can find the process by `JOB`.
Users run `fleetps serve` instead.
"""

import signal
import sys

from fleetps.server.lifetime import UntilOwnerEnds, open_pidfd
from fleetps.server.options import Options
from fleetps.server.process import Server
from fleetps.transport.endpoint import Endpoint


def main(index: str, host: str, owner_pid: str) -> None:
    done = UntilOwnerEnds(open_pidfd(int(owner_pid)))
    # A scheduler signals every process of a job at once, and the workers may still want to save.
    signal.signal(signal.SIGTERM, lambda number, frame: done.end_after_the_workers())
    server = Server(Endpoint(host, 0), Options.of_a_job(int(index)))
    print(server.endpoint, flush=True)
    server.run(done)


if __name__ == "__main__":
    main(*sys.argv[2:])
