"""Runs one of a job's own servers, and starts another on the same port whenever it dies.

It takes the arguments of `replica` but the last, and prints the server's endpoint once.
"""

import os
import select
import signal
import subprocess
import sys
import time

from fleetps.server.lifetime import open_pidfd

# A server that dies so often, each time within so many seconds of its start, is not started again.
_MAX_EARLY_DEATHS, _EARLY_S = 10, 5.0


def main(
    job: str, index: str, bind: str, owner_pid: str, host: str, store: str, shards: str
) -> int:
    owner, port, early_deaths = open_pidfd(int(owner_pid)), "0", 0
    signal.signal(signal.SIGTERM, lambda number, frame: None)  # The server decides when to end.
    variables = {"TORCH_CPP_LOG_LEVEL": "ERROR"} | os.environ  # A store that ends is no error.
    while early_deaths < _MAX_EARLY_DEATHS:
        arguments = job, index, bind, owner_pid, host, store, shards, port
        command = [sys.executable, "-m", "fleetps.launch.replica", *arguments]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout is not None
            if select.select([server.stdout.fileno(), owner], [], [])[0] == [owner]:
                server.kill()  # The job has ended before this server could join it.
            endpoint, joined_at = server.stdout.readline().strip(), time.monotonic()
            if endpoint and port == "0":
                port = endpoint.rpartition(":")[2]
                print(endpoint, flush=True)
            store = [store, *server.stdout.read().split()][-1]
        if server.returncode == 0 or port == "0" or select.select([owner], [], [], 0)[0]:
            return server.returncode
        early_deaths = early_deaths + 1 if time.monotonic() < joined_at + _EARLY_S else 0
        _tell(f"server {index} ended with status {server.returncode}. A new one takes its place.")
    _tell(f"server {index} keeps dying, and is not started again. Its errors are above.")
    return 1


def _tell(text: str) -> None:
    print(f"fleetps: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
