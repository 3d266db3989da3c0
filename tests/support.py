"""Real processes for the tests, and a small model that plain torch can train too."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import torch
from torch import nn

from fleetps import fleet

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
STARTUP = ROOT / "tests" / "startup"
DEADLINE_S = 120
_LAUNCH_PREFIXES = (
    "FLEETPS_", "PADDLE_", "TORCHELASTIC_", "FLAGS_", "MASTER_", "GROUP_", "SLURM_", "OMPI_",
    "PMI_",
)  # fmt: skip
_DEPENDENCIES = "numpy", "zmq", "zmq.utils.monitor", "msgpack", "msgspec", "safetensors.numpy"
_FOR_SERVERS = *_DEPENDENCIES, "fleetps.cli"
_FOR_WORKERS = *_DEPENDENCIES, "torch._dynamo", "torch.distributed.launcher"
# The tests' processes collect no garbage at exit, and Triton's bindings report that as a leak.
_TRITONS_LEAKS = re.compile(r"nanobind: leaked.*?refleaks\.html\n?", re.S)

held_ports = contextlib.ExitStack()  # Until the end of the test.


def clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCH_PREFIXES)
        and name not in ("RANK", "WORLD_SIZE", "TRAINING_ROLE", "POD_IP")
    }


def free_port():
    """A port that refuses connections until a server binds it, and again once that has ended.

    A socket that never listens holds it, so that the system gives it to nobody else meanwhile.
    """
    holder = held_ports.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.02)


def _environment():
    environment = clean_environment() | {"OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    path = [*filter(None, [environment.get("PYTHONPATH")]), str(STARTUP)]
    return environment | {"PYTHONPATH": os.pathsep.join(path)}


@functools.cache
def _warm(modules):
    """Returns a function that puts a request to `startup/warm.py`, which ends with this process."""
    command, pipe = [sys.executable, STARTUP / "warm.py", *modules], subprocess.PIPE
    parent = subprocess.Popen(command, env=_environment(), stdin=pipe, stdout=pipe, text=True)

    def ask(request):
        print(json.dumps(request), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())

    return ask


class Process:
    def __init__(self, pid, poll, log):
        self.pid, self._poll, self._log, self._status = pid, poll, log, None

    @property
    def output(self):
        return _TRITONS_LEAKS.sub("", self._log.read_text())

    @property
    def endpoint(self):
        """Where this server listens, once it does."""
        ready = re.compile(r"listening on (.*)\n")
        wait_until(lambda: ready.search(self.output) or self.poll() is not None, "it listens")
        assert ready.search(self.output), self.output
        return ready.search(self.output)[1]

    def poll(self):
        if self._status is None:
            self._status = self._poll()
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self):
        try:
            wait_until(lambda: self.poll() is not None, "the process ends")
        except AssertionError as error:
            raise AssertionError(f"{error}. Its output:\n{self.output}") from None
        return self.poll()

    def finish(self, succeeds=True):
        assert (self.wait() == 0) == succeeds, self.output
        return self.output


class Processes:
    """Starts processes in a test's folder. A mark in their environment finds their descendants."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self.prefix = ()  # A command that runs the next ones.
        self._mark = uuid.uuid4().hex

    def run(self, *command, **variables):
        log, environment = self._prepare(variables)
        with log.open("a") as output:
            child = subprocess.Popen(
                [*self.prefix, *map(str, command)],
                env=environment,
                cwd=self.folder,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.started.append(Process(child.pid, child.poll, log))
        return self.started[-1]

    def python(self, *arguments, **variables):
        """As `run(sys.executable, ...)`, but forked from a process that has done the imports."""
        if self.prefix or torch.cuda.is_available():  # CUDA does not survive a fork.
            return self.run(sys.executable, *arguments, **variables)
        log, environment = self._prepare(variables)
        ask = _warm(_FOR_SERVERS if arguments[:2] == ("-m", "fleetps") else _FOR_WORKERS)
        place = {"environment": environment, "folder": str(self.folder), "log": str(log)}
        pid = ask({"arguments": list(map(str, arguments)), **place})
        self.started.append(Process(pid, lambda: ask(pid), log))
        return self.started[-1]

    def _prepare(self, variables):
        log = self.folder / f"process{len(self.started)}.log"
        log.write_text("")
        variables = {name: str(value) for name, value in variables.items()}
        return log, _environment() | {"TEST_MARK": self._mark} | variables

    def torchrun(self, workers, *arguments, **variables):
        """Each worker imports torch afresh. Where the launcher does not matter, use `workers`."""
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
        if not any(str(argument).startswith("--master-port") for argument in arguments):
            launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            launcher += ["--local-addr=127.0.0.1"]
        return self.python(*launcher, *arguments, **variables)

    def serve(self, count=1, *flags, port=None, **variables):
        """Starts standalone servers, and returns their endpoints."""
        binds = [f"127.0.0.1:{free_port() if port is None else port}" for _ in range(count)]
        command = "-m", "fleetps", "serve", *flags
        servers = [self.python(*command, "--bind", bind, **variables) for bind in binds]
        return [server.endpoint for server in servers]

    def workers(self, count, endpoints, *arguments):
        common = {"WORLD_SIZE": count, "FLEETPS_ENDPOINTS": ",".join(endpoints)}
        return [self.python(*arguments, RANK=rank, **common) for rank in range(count)]

    def results(self, count):
        return [json.loads((self.folder / f"result{r}.json").read_text()) for r in range(count)]

    def alive(self):
        # A forked process's mark shows only in the programs that it starts.
        found, running = [], {process.pid for process in self.started if process.poll() is None}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid in running or process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def own_servers(self):
        """The running servers that a job has started for itself."""
        return [process for process in self.alive() if "fleetps.server" in process.cmdline()]

    def close(self):
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.started:
            process.wait()


def exact(**fields):
    """The strategy under which one worker equals plain torch."""
    return fleet.DistributedStrategy(max_pending=0, **fields)


class Net(nn.Module):
    ROWS = 40

    def __init__(self, sparse=True):
        super().__init__()
        self.table = nn.Embedding(self.ROWS, 5, sparse=sparse)
        self.hidden = nn.Linear(15, 7)
        self.out = nn.Linear(7, 1)

    def forward(self, batch):
        """The loss."""
        ids, targets = batch
        hidden = self.hidden(self.table(ids).flatten(1)).tanh()
        return (self.out(hidden).squeeze(1).float() - targets).square().mean()


def batches(count, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randint(Net.ROWS, (4, 3), generator=generator), torch.randn(4, generator=generator))
        for _ in range(count)
    ]


def plain_step(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def assert_same(model, oracle, tolerance=2e-5):
    torch.testing.assert_close(
        model.state_dict(), oracle.state_dict(), rtol=tolerance, atol=tolerance
    )


def like_torch(script, tolerance=2e-5, **strategy):
    """Runs `script(wrap)` in plain torch and then under fleetps, and compares what it returns."""
    torch.manual_seed(0)
    expected = script(lambda optimizer: optimizer)
    torch.manual_seed(0)
    found = script(lambda optimizer: fleet.distributed_optimizer(optimizer, exact(**strategy)))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_frequencies(drawn, weights):
    """A chi-square test at 1e-6. Categories with under 10 expected draws are pooled."""
    weights = weights.detach().cpu().double()
    counts = drawn.flatten().cpu().bincount(minlength=len(weights))
    assert counts[weights == 0].sum() == 0, "an entry with no mass was drawn"
    expected = weights / weights.sum() * drawn.numel()
    rare = expected < 10
    bins = torch.where(
        rare, ((expected * rare).cumsum(0) // 20).long(), -1 - torch.arange(len(rare))
    )
    _, bins = bins.unique(return_inverse=True)
    counts, expected = bins.bincount(counts.double()), bins.bincount(expected)
    statistic = ((counts - expected).square() / expected.clamp(min=5)).sum()
    freedom = max(int((expected > 0).sum()) - 1, 1)
    assert torch.special.gammaincc(statistic.new_tensor(freedom / 2), statistic / 2) > 1e-6
