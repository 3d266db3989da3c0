"""A script's signal handlers and exit hooks may call fleetps, and its exit waits for nobody."""

import os
import signal
import sys
import threading

import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import exact, wait_until
from torch import nn, optim

from fleetps import FleetError, SparseEmbedding, fleet

# Each step adds 1 to every dense weight and to every row.
COUNTER = """
import atexit, os, pathlib, signal, sys, threading, torch, fleetps
from fleetps import fleet

def counter(size=4, **strategy):
    weight = torch.nn.Parameter(torch.zeros(size))
    sgd = torch.optim.SGD([weight], lr=1, maximize=True)
    optimizer = fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(**strategy))
    return lambda: optimizer.minimize(weight.sum())
"""


def saved_values(folder):
    pieces = map(safetensors.numpy.load_file, folder.glob("*/server*"))
    return {value for piece in pieces for value in piece["values"].flatten().tolist()}


@pytest.fixture
def on_signal():
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("strategy", [{"max_pending": 0}, {"max_pending": 2}, {"mode": "sync"}])
def test_a_handler_saves_whole_steps_wherever_it_lands(number, strategy, on_signal, tmp_path):
    fleet.init(servers=2)
    table, weight = SparseEmbedding("t", 1, init_scale=0), nn.Parameter(torch.zeros(64))
    sgd = optim.SGD([*table.parameters(), weight], lr=1, maximize=True)
    optimizer = fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(**strategy))
    saves, steps, handled = [], 0, threading.Semaphore(1)

    def save(*_):
        fleet.save_persistables(tmp_path / "preempted")
        saves.append(saved_values(tmp_path / "preempted"))
        handled.release()

    def send_signals():
        for delay_ms in range(12):
            handled.acquire()
            threading.Event().wait(delay_ms / 2000)
            os.kill(os.getpid(), number)

    on_signal(number, save)
    (sender := threading.Thread(target=send_signals)).start()
    while len(saves) < 12:
        optimizer.minimize(table(torch.arange(500)).sum() + weight.sum())
        if (steps := steps + 1) % 3 == 0:  # Some signals land in the script's own save.
            fleet.save_persistables(tmp_path / "periodic")
    sender.join()
    fleet.barrier_worker()
    assert all(len(values) == 1 for values in saves), saves
    assert weight.unique().tolist() == table.export()[1].unique().tolist() == [steps]
    assert signal.getsignal(number) is save


@pytest.mark.parametrize("wait", ["step()", "fleet.barrier_worker()"])
def test_a_handler_saves_while_its_worker_waits_for_another(wait, processes):
    script = f"""{COUNTER}
step = counter(mode="sync")
step()
def preempted(*_):
    fleet.save_persistables("preempted")
    sys.exit(0)
signal.signal(signal.SIGTERM, preempted)
print("waits", flush=True)
{wait} if fleet.is_first_worker() else signal.pause()
sys.exit(1)
"""
    endpoints = processes.serve(2, "--checkpoint-dir", ".")
    first, _ = processes.workers(2, endpoints, "-c", script)
    status = ["-m", "fleetps", "status", endpoints[0]]
    wait_until(lambda: "waits" in first.output, "the first step")
    wait_until(lambda: "waits for worker 1" in processes.python(*status).finish(), "the wait")
    first.send_signal(signal.SIGTERM)
    first.finish()
    assert saved_values(processes.folder / "preempted") == {1}


def test_a_jobs_own_servers_outlast_the_sigterm_that_its_workers_save_on(processes):
    (processes.folder / "train.py").write_text(f"""{COUNTER}
import psutil, time
step = counter()
step()
def preempted(*_):
    time.sleep(1)
    fleet.save_persistables("preempted")
    sys.exit(0)
signal.signal(signal.SIGTERM, preempted)
for process in (*psutil.Process().children(), psutil.Process()):
    print("signals", process.cmdline()[1:3], flush=True)
    process.terminate()
time.sleep(60)
""")
    assert "signals ['-m', 'fleetps.server']" in processes.torchrun(1, "train.py").finish()
    assert saved_values(processes.folder / "preempted") == {1}


def test_a_handler_runs_and_is_refused_while_a_save_waits_for_a_dead_server(processes, on_signal):
    fleet.init(servers=processes.serve(1, "--checkpoint-dir", "."))
    fleet.distributed_optimizer(optim.SGD([nn.Parameter(torch.zeros(1))]), exact())
    processes.started[0].send_signal(signal.SIGSTOP)
    on_signal(signal.SIGTERM, lambda *_: fleet.save_persistables("second"))
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
    threading.Timer(6, processes.started[0].send_signal, [signal.SIGCONT]).start()
    with pytest.raises(FleetError, match="a signal handler called fleetps while"):
        fleet.save_persistables("first")
    fleet.save_persistables("third")
    assert (processes.folder / "third" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("ending", "last_line"),
    [("1 / 0", "ZeroDivisionError"), ("fleet.stop_worker()", "KeyboardInterrupt"), ("", "ends")],
    ids=["an exception", "Ctrl-C", "the end"],
)
def test_a_script_exits_while_another_thread_waits(ending, last_line, processes):
    script = f"""{COUNTER}
fleet.init_worker()
threading.Thread(target=fleet.barrier_worker, daemon=True).start()
while not os.path.exists("go"):
    threading.Event().wait(0.02)
print("ends", flush=True)
{ending}
"""
    endpoints = processes.serve()
    worker = processes.run(
        sys.executable, "-c", script, RANK=0, WORLD_SIZE=2, FLEETPS_ENDPOINTS=endpoints[0]
    )
    asking = ["-m", "fleetps", "status", *endpoints]
    wait_until(lambda: "waits for worker 1" in processes.python(*asking).finish(), "the barrier")
    (processes.folder / "go").touch()
    wait_until(lambda: "ends" in worker.output, "the end")
    if last_line == "KeyboardInterrupt":
        worker.send_signal(signal.SIGINT)
    assert worker.finish(succeeds=not ending).splitlines()[-1].startswith(last_line)


def test_a_large_geo_model_sends_its_last_steps_at_exit(processes):
    script = f"{COUNTER}\nstep = counter(2_500_000, mode='geo', k_steps=4)\n" + "step()\n" * 7
    endpoints = processes.serve()
    variables = {"FLEETPS_ENDPOINTS": endpoints[0], "FLEETPS_SHARED_MEMORY": 0}
    assert processes.python("-c", script, **variables).finish() == ""
    fleet.init(servers=endpoints)
    weight = nn.Parameter(torch.zeros(2_500_000))
    sgd = optim.SGD([weight], lr=1, maximize=True)
    fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(mode="geo"))
    assert weight.unique().tolist() == [7]


@pytest.mark.parametrize("is_registered_first", [True, False])
def test_an_exit_hook_saves_and_exports_from_an_embedded_server(is_registered_first, processes):
    hook = """
@atexit.register
def save():
    fleet.save_persistables("checkpoint")
    fleet.save_inference_model("exported", model=table)
"""
    training = """
table = fleetps.SparseEmbedding("t", 64, init_scale=0)
optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), lr=1, maximize=True))
optimizer.minimize(table(torch.arange(50_000)).sum())
"""
    script = COUNTER + (hook + training if is_registered_first else training + hook)
    assert processes.python("-c", script).finish() == ""
    assert saved_values(processes.folder / "checkpoint") == {1}
    assert (processes.folder / "exported" / "manifest.json").exists()


def test_an_earlier_exception_in_an_interactive_interpreter_is_no_failure(processes):
    script = f"{COUNTER}\nsys.ps1, sys.last_value = '>>>', KeyError()\ncounter(mode='geo')()"
    endpoints = processes.serve()
    processes.python("-c", script, FLEETPS_ENDPOINTS=endpoints[0]).finish()
    fleet.init(servers=endpoints)
    sgd = optim.SGD([weight := nn.Parameter(torch.zeros(4))], lr=1, maximize=True)
    fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(mode="geo"))
    assert weight.tolist() == [1] * 4


@pytest.mark.parametrize("caller", ["a handler", "an exit hook"])
@pytest.mark.parametrize("wait", ["step", "fleet.barrier_worker"])
def test_a_script_saves_while_another_of_its_threads_waits_for_a_worker(caller, wait, processes):
    script = f"""{COUNTER}
step = counter(mode="sync")
step()
if not fleet.is_first_worker():
    signal.pause()
def save(*_):
    fleet.save_persistables("saved")
    fleet.save_inference_model("exported", model=torch.nn.Module())
if {caller == "a handler"}:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(save()))
else:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    atexit.register(save)
threading.Thread(target={wait}, daemon=True).start()
print("waits", flush=True)
while True:
    threading.Event().wait(0.02)
"""
    endpoints = processes.serve(2, "--checkpoint-dir", ".")
    first, _ = processes.workers(2, endpoints, "-c", script)
    status = ["-m", "fleetps", "status", endpoints[0]]
    wait_until(lambda: "waits" in first.output, "the first step")
    wait_until(lambda: "waits for worker 1" in processes.python(*status).finish(), "the wait")
    first.send_signal(signal.SIGTERM)
    first.finish()
    assert saved_values(processes.folder / "saved") == {1}
    assert (processes.folder / "exported" / "manifest.json").exists()


def test_an_exit_hook_saves_if_it_is_registered_after_a_plain_import(processes):
    script = """
import atexit, sys, fleetps
assert "torch" not in sys.modules
@atexit.register
def save():
    optimizer.minimize(weight.sum())
    fleetps.fleet.save_persistables("checkpoint")
import torch
weight = torch.nn.Parameter(torch.zeros(4))
sgd = torch.optim.SGD([weight], lr=1, maximize=True)
optimizer = fleetps.fleet.distributed_optimizer(sgd)
"""
    assert processes.run(sys.executable, "-c", script).finish() == ""
    assert saved_values(processes.folder / "checkpoint") == {1}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_handler_runs_and_saves_in_the_middle_of_an_export(
    number, on_signal, monkeypatch, tmp_path
):
    table, is_exported = SparseEmbedding("t", 1), []
    table.assign(torch.arange(9), torch.ones(9, 1))
    serialize = safetensors.torch.save

    def save(*_):
        is_exported.append((tmp_path / "exported" / "manifest.json").exists())
        fleet.save_persistables(tmp_path / "preempted")

    on_signal(number, save)
    monkeypatch.setattr(
        safetensors.torch, "save", lambda *given: signal.raise_signal(number) or serialize(*given)
    )
    fleet.save_inference_model(tmp_path / "exported", model=table)
    assert is_exported == [False]
    assert saved_values(tmp_path / "preempted") == {1}
    assert (tmp_path / "exported" / "manifest.json").exists()


def test_a_step_leaves_faulthandler_in_place_over_a_scripts_handler(processes):
    script = f"""{COUNTER}
import faulthandler
step = counter()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
faulthandler.register(signal.SIGUSR1, chain=True, all_threads=False)
step()
signal.raise_signal(signal.SIGUSR1)
"""
    output = processes.python("-c", script).finish()
    assert "most recent call first" in output
    assert "handled" in output
