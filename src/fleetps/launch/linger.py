"""Keeps a finished worker's process, and so its node, until the job's other workers have ended.

A launcher may end a node's servers with its last worker. torchrun also ends its store 300 s later,
and that ends the other nodes. The waiting is done by a small child, which runs this module.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence

from fleetps import _native
from fleetps.client.status import ask
from fleetps.launch.own_servers import is_gone
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.messages import AskStatus
from fleetps.transport.endpoint import Endpoint, parse_endpoints
from fleetps.transport.secret import Secret

_POLL_S, _ANSWER_S, _REPORT_S, _LOG_S = 0.25, 2.0, 10.0, 15.0


class Finishing:
    """Tells the servers that a worker's script goes on after `stop_worker()`, until `end`."""

    def __init__(self, endpoints: list[str], secret: Secret, worker: int) -> None:
        self._endpoints, self._secret = parse_endpoints(endpoints, "the job"), secret
        self._worker, self._ended = worker, threading.Event()
        self._report()
        self._thread = threading.Thread(target=self._repeat, name="fleetps-finishing", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        self._report()

    def _repeat(self) -> None:
        while not self._ended.wait(_REPORT_S):
            self._report()

    def _report(self) -> None:
        question = AskStatus(finishing=self._worker, has_ended=self._ended.is_set())
        ask(self._endpoints, _ANSWER_S, self._secret, question)


def at_exit(endpoints: list[str], secret: Secret, timeout_s: float, may_restart: bool) -> None:
    """Has this process wait after Python has ended, but only if its exit status is 0."""
    absent = ["expected", "lost", "failed"] if may_restart else ["expected"]
    command = [sys.executable, "-m", __name__, ",".join(endpoints), str(timeout_s), *absent]
    variables = os.environ | {"FLEETPS_SECRET": secret.text}
    _native.wait_at_exit(os.posix_spawn(sys.executable, command, variables))


def _wait(endpoints: Sequence[Endpoint], timeout_s: float, absent_states: list[str]) -> None:
    """A worker in one of `absent_states` may yet come, and is given `timeout_s` for that."""
    parent, absent_since = os.getppid(), dict[int, float]()
    log_at = (answered_at := time.monotonic()) + _LOG_S
    while os.getppid() == parent:
        if not (running := [each for each in endpoints if not is_gone(each, timeout_s)]):
            return
        answers, now = ask(running, _ANSWER_S), time.monotonic()
        server = max(answers, key=lambda answer: bool(answer.get("workers")))
        if workers := server.get("workers"):
            absent = (each["worker"] for each in workers if each["state"] in absent_states)
            absent_since = {worker: absent_since.get(worker, now) for worker in absent}
            awaited = [worker for worker, since in absent_since.items() if now < since + timeout_s]
            awaited += server["finishing"] + [
                each["worker"]
                for each in workers
                if each["state"] == "running" and each["last_request_s"] < PEER_TIMEOUT_S
            ]
            if not awaited:
                return
            if (answered_at := now) > log_at:
                log_at = float("inf")
                print(
                    f"fleetps: this worker has finished, and keeps its node for worker {awaited[0]}"
                    " and any others that have not.", file=sys.stderr, flush=True,
                )  # fmt: skip
        elif now > answered_at + timeout_s:
            return
        time.sleep(_POLL_S)


if __name__ == "__main__":
    _wait(parse_endpoints(sys.argv[1], "the job"), float(sys.argv[2]), sys.argv[3:])
