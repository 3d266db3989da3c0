"""The processes of the servers that a job starts for itself."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from fleetps.errors import ServerUnavailableError
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret

_MODULE = "fleetps.server"

_started: list["subprocess.Popen[str]"] = []  # They outlive these calls, so they are never let go.


def start(
    job: str, indexes: list[int], host: str, owner: int, secret: Secret, timeout_s: float
) -> list[Endpoint]:
    """Starts them all at once. They end with the process `owner`, once no worker runs."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", _MODULE, job, str(index), host, str(owner)],
            env=os.environ | {"FLEETPS_SECRET": secret.text},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # torchrun kills a worker's whole process group to restart it.
        )
        for index in indexes
    ]
    _started.extend(processes)
    return [_await_endpoint(*each, timeout_s) for each in zip(processes, indexes, strict=True)]


def kill(job: str, owner: int) -> None:
    """Ends the servers that an earlier worker started for that job and that owner."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = os.fsdecode(path.read_bytes()).split("\0")
            if words[2:4] == [_MODULE, job] and words[6:7] == [str(owner)]:
                os.kill(int(path.parent.name), signal.SIGKILL)


def is_gone(endpoint: Endpoint, timeout_s: float) -> bool:
    """Whether its machine refuses connections to it, or has not answered for `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection(endpoint, left_s).close()
            return False
        except ConnectionRefusedError:
            break
        except OSError:
            time.sleep(min(left_s, 1))
    return True


def _await_endpoint(process: "subprocess.Popen[str]", index: int, timeout_s: float) -> Endpoint:
    assert process.stdout is not None
    with process.stdout as output:
        (poller := select.poll()).register(output)  # `select` takes no descriptor above 1,023.
        if poller.poll(timeout_s * 1000) and (line := output.readline()):
            return Endpoint.parse(line, f"server {index}")
    process.kill()
    raise ServerUnavailableError(
        f"server {index} ended, or did not start within {timeout_s:g} s (exit status "
        f"{process.wait()}). Its own error, if it had one, is above."
    )
