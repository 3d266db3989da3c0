"""Teams of processes that take turns. While one is timed, all the others are stopped."""

import atexit
import contextlib
import json
import os
import select
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ctr26
import numpy as np
import psutil

HERE = Path(__file__).parent
_DEADLINE_S = 300
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Turn(NamedTuple):
    ms: float  # A step, of any worker.
    server_ms: float  # Of CPU a step, over all of its threads.
    loopback_mb: float  # A step, both ways together, with TCP's headers.
    loss: float
    cpu_ms: float = 0  # A step, over all of the team's processes.


class Team:
    """One contender. `learns_to` is a loss that it must end below."""

    def __init__(self, name: str, learns_to: float) -> None:
        self.name, self.learns_to = name, learns_to
        self.server: subprocess.Popen[str] | None = None
        self._listeners: list[subprocess.Popen[str]] = []
        self.folder = tempfile.TemporaryDirectory()
        self._log = Path(self.folder.name, "log")
        self._processes: list[subprocess.Popen[str]] = []
        self._seats: list[Any] = []
        self.findings: list[Any] = []  # What each player had to say as it sat down.
        atexit.register(self.close)  # Ctrl-C reaches none of its processes.

    def start(
        self, command: Sequence[object], variables: dict[str, object], **options: Any
    ) -> "subprocess.Popen[str]":
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        variables = os.environ | _ONE_THREAD | {"PYTHONPATH": path} | variables
        with self._log.open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env={name: str(value) for name, value in variables.items()},
                **{"stdout": log, "stderr": log, "cwd": self.folder.name, "text": True} | options,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def serve(self, *flags: str) -> str:
        """Starts a standalone fleetps server, and returns its endpoint."""
        command = [sys.executable, "-m", "fleetps", "serve", "--bind", "127.0.0.1:0", *flags]
        return self.listen(command)

    def listen(self, command: Sequence[object]) -> str:
        """Starts a server whose first line ends with its endpoint, and returns that."""
        self.server = self.start(command, {}, stdout=subprocess.PIPE)
        self._listeners.append(self.server)
        if not select.select([self.server.stdout], [], [], _DEADLINE_S)[0]:
            self.fail()
        return (self.server.stdout.readline().split() or self.fail())[-1]

    def seat(self, command: Sequence[object], rank: int, workers: int, **variables: object) -> None:
        """Starts a player: a script that calls `seat.play`."""
        ours, theirs = socket.socketpair()
        ours.settimeout(_DEADLINE_S)
        variables |= {"RANK": rank, "WORLD_SIZE": workers, "ARENA_FD": theirs.fileno()}
        with theirs:
            self.start(command, variables, pass_fds=[theirs.fileno()])
        self._seats.append(ours.makefile("rw"))

    def hear(self) -> list[Any]:
        with contextlib.suppress(OSError, ValueError):
            return [json.loads(seat.readline()) for seat in self._seats]
        self.fail()

    def fail(self) -> NoReturn:
        raise SystemExit(f"{self.name} failed or hangs:\n{self._log.read_text()[-4000:]}")

    def turn(self, batches: Callable[[int], Path], steps: int) -> Turn:
        self.signal(signal.SIGCONT)
        self._ask([str(batches(rank)) for rank in range(len(self._seats))])
        cpu_s = _cpu_s(self._processes)
        sent, server_s, start = _loopback_bytes(), self._server_s(), time.perf_counter()
        self._ask(["go"] * len(self._seats))
        wall_s, server_s = time.perf_counter() - start, self._server_s() - server_s
        sent, cpu_s = _loopback_bytes() - sent, _cpu_s(self._processes) - cpu_s
        loss = statistics.mean(self._ask(["loss"] * len(self._seats)))
        self.signal(signal.SIGSTOP)
        steps *= len(self._seats)
        wall_ms, server_ms, cpu_ms = (1000 * each / steps for each in (wall_s, server_s, cpu_s))
        return Turn(wall_ms, server_ms, sent / 1e6 / steps, loss, cpu_ms)

    def signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()
        self.folder.cleanup()

    def _ask(self, words: list[str]) -> list[Any]:
        with contextlib.suppress(OSError):  # Then no answer comes either.
            for seat, word in zip(self._seats, words, strict=True):
                print(json.dumps(word), file=seat, flush=True)
        return self.hear()

    def _server_s(self) -> float:
        return _cpu_s({self.server, *self._listeners} - {None})


def _cpu_s(processes: "Iterable[subprocess.Popen[str]]") -> float:
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def player(name: str, *arguments: object, python: object = sys.executable) -> list[object]:
    return [python, HERE / "players" / f"{name}.py", *arguments]


def contest(teams: Iterable[Team], rounds: int, steps: int) -> dict[str, list[Turn]]:
    """Each team's turns, after one round of warming up. It fails unless every loss falls."""
    with contextlib.ExitStack() as stack:
        folder, seated = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for team in teams:
            seated.append(stack.enter_context(contextlib.closing(team)))
            team.findings = team.hear()
            team.signal(signal.SIGSTOP)
        turns: dict[str, list[Turn]] = {team.name: [] for team in seated}
        for number in range(rounds + 1):

            def batches(rank: int, number: int = number) -> Path:
                if not (path := folder / f"{number}-{rank}.npz").exists():
                    np.savez(path, **ctr26.make_batches(steps, number, rank)._asdict())
                return path

            for team in seated[:: 1 if number % 2 else -1]:
                turns[team.name].append(team.turn(batches, steps))
            for path in folder.iterdir():
                path.unlink()
    for team in seated:
        losses = [turn.loss for turn in turns[team.name]]
        if not statistics.mean(losses[-2:]) < team.learns_to:
            raise SystemExit(f"the loss of {team.name} stayed above {team.learns_to}: {losses}")
    return {name: each[1:] for name, each in turns.items()}


@contextlib.contextmanager
def server(*flags: str) -> Iterator[tuple[str, int]]:
    """A standalone server on loopback: its endpoint and its process id."""
    with contextlib.closing(Team("the server", 0)) as team:
        yield team.serve(*flags), team.server.pid
