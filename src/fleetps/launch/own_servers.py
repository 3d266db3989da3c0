"""The processes of the servers that a job starts for itself."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from fleetps.errors import ServerUnavailableError
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret

_MODULE, _SUPERVISOR = "fleetps.server", "fleetps.launch.supervisor"

_started: list["subprocess.Popen[str]"] = []  # They outlive these calls, so they are never let go.


def start(
    job: str,
    indexes: list[int],
    host: str,
    owner: int,
    secret: Secret,
    timeout_s: float,
    cluster: Sequence[str] = (),
) -> list[Endpoint]:
    """Starts them all at once. They end with the process `owner`, once no worker runs.

    `cluster` has the further arguments of a server whose shards have copies.
    """
    module = _SUPERVISOR if cluster else _MODULE
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module, job, str(index), host, str(owner), *cluster],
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
            if words[2:4] in ([_MODULE, job], [_SUPERVISOR, job]) and words[6:7] == [str(owner)]:
                os.killpg(int(path.parent.name), signal.SIGKILL)  # It leads a group of its own.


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
