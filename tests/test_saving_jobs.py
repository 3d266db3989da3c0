"""Checkpoints of jobs of several processes, and of servers that fail while they save."""

import json
import os
import resource
import shutil
import signal
import threading

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import JOBS, exact, free_port, wait_until
from test_checkpoints import FORMAT_1, Run, adam, assert_equal, cut, on_the_worker
from torch import nn, optim

from fleetps import (
    CheckpointError,
    ModelMismatchError,
    ServerUnavailableError,
    SparseEmbedding,
    fleet,
)
from fleetps.formats import checkpoint
from fleetps.server.options import Options
from fleetps.server.process import Server
from fleetps.transport.endpoint import Endpoint

TRACED = JOBS / "traced.py"


def tensors_of(folder, kind):
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [file["name"] for file in manifest["files"] if file["kind"] == kind]
    return [
        safetensors.numpy.load_file(folder / f"shards-{manifest['id']}" / name) for name in files
    ]


def test_a_save_while_others_train_is_one_consistent_state(processes):
    script = """
fleet.barrier_worker()
for n in range(0 if rank else 12):
    others = dense[0, 1].item()
    while dense[0, 1] == others: step()
    fleet.save_persistables(f"at{n}")
wait_for("saved", step) if rank else mark("saved")
"""
    endpoints = processes.serve(3, "--checkpoint-dir", ".")
    for worker in processes.workers(3, endpoints, TRACED, "async", 2, f"1={script}"):
        worker.finish()
    seen = []
    for folder in processes.folder.glob("at*"):
        dense = np.concatenate([piece["values"][0] for piece in tensors_of(folder, "dense")])
        counts = dense[:3]
        assert (dense.reshape(-1, 3) == counts).all()
        for piece in tensors_of(folder, "rows"):
            assert (piece["values"][:, 0] == counts[piece["ids"] % 3]).all()
        seen.append(counts[1])
    assert len(seen) == 12
    assert len(set(seen)) > 3, "the others did not train meanwhile"
    assert all(len(each) == 1 for each in processes.results(3)[0]["dense"])


def test_pulls_during_a_long_save_are_answered_and_pushes_wait(processes, monkeypatch, tmp_path):
    """The server runs in this process, on a disk that takes longer than `timeout_s`."""
    write, saving = checkpoint.write_piece, tmp_path / "saving"

    def slow_write(*arguments):
        saving.touch()
        wait_until((tmp_path / "pulled").exists, "the other worker has pulled")
        return write(*arguments)

    monkeypatch.setattr(checkpoint, "write_piece", slow_write)
    server, stop = Server(Endpoint("127.0.0.1", 0), Options.of_a_job(0)), threading.Event()
    threading.Thread(target=server.run, args=(lambda *_: stop.is_set(),), daemon=True).start()
    pulls = "assert all(table(ids[:, 1]).eq(2).all() for _ in range(50))"
    later = "import threading; threading.Timer(4, mark, ['pulled']).start()"
    plot = f"2=fleet.barrier_worker(); wait_for('saving'); {pulls}; {later}"
    variables = {"WORLD_SIZE": 2, "FLEETPS_ENDPOINTS": server.endpoint, "FLEETPS_TIMEOUT_S": 3}
    save = "2=fleet.barrier_worker(); fleet.save_persistables('slow')"
    try:
        for worker in [
            processes.python(TRACED, "async", 6, script, RANK=rank, **variables)
            for rank, script in enumerate((save, plot))
        ]:
            worker.finish()
    finally:
        stop.set()
    assert set(tensors_of(tmp_path / "slow", "rows")[0]["values"].flat) == {2}
    assert processes.results(2)[0]["rows"] == [[6], [6]]


@pytest.mark.parametrize("fault", ["full disk", "crash"])
def test_a_save_that_fails_leaves_the_last_checkpoint_whole(processes, tmp_path, fault):
    """A write beyond the file size limit fails, or under SIGXFSZ's default ends the server."""
    action = "SIG_DFL" if fault == "crash" else "SIG_IGN"
    code = f"from signal import *; signal(SIGXFSZ, {action}); import fleetps.__main__"
    flags = "--checkpoint-dir", "."
    second = processes.python("-c", code, "serve", "--bind", f"127.0.0.1:{free_port()}", *flags)
    strategy = fleet.DistributedStrategy(timeout_s=3 if fault == "crash" else 180)
    fleet.init(servers=[*processes.serve(1, *flags), second.endpoint], strategy=strategy)
    table, ids = SparseEmbedding("t", 64), torch.arange(20_000)
    table.assign(ids[:10], torch.ones(10, 64))
    fleet.save_persistables("latest")
    table.assign(ids, torch.zeros(len(ids), 64))
    resource.prlimit(second.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(second.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    if fault == "full disk":
        with pytest.raises(CheckpointError, match=r"server1-\d+.safetensors: File too large"):
            fleet.save_persistables("latest")
        assert len(list((tmp_path / "latest").iterdir())) == 2
        assert table.num_rows() == len(ids)
        fleet.stop_worker()
    else:
        with pytest.raises(ServerUnavailableError):
            fleet.save_persistables("latest")
        with pytest.raises(ServerUnavailableError):
            fleet.stop_worker()
        assert second.wait() == -signal.SIGXFSZ
    fleet.init()
    table = SparseEmbedding("t", 64)
    fleet.load_model(tmp_path / "latest")
    assert_equal(table.export(), (ids[:10], torch.ones(10, 64)))
    fleet.save_persistables(tmp_path / "latest")
    assert len(list((tmp_path / "latest").iterdir())) == 2


def test_a_failure_at_any_step_of_a_save_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    table, fsync, seen = SparseEmbedding("t", 1), os.fsync, []
    fleet.init(servers=2)

    def save(value, fails_at):
        calls = iter(range(100))

        def failing(descriptor):
            if next(calls) == fails_at:
                raise OSError(28, "No space left on device")
            fsync(descriptor)

        table.assign(torch.arange(50), torch.full((50, 1), value))
        monkeypatch.setattr(os, "fsync", failing)
        fleet.save_persistables(tmp_path)

    for fails_at in range(9):
        save(-1, None)
        with pytest.raises(CheckpointError, match="No space left"):
            save(fails_at, fails_at)
        fleet.load_model(tmp_path)
        seen += table.export()[1].unique().tolist()
    assert seen == [-1] * 7 + [7, 8]  # The last two come after the rename.


def test_standalone_servers_start_from_a_checkpoint_of_another_number(processes, tmp_path):
    ten = Run(make=on_the_worker).train(0, 10).everything()
    Run(3, make=on_the_worker).train(0, 5)
    fleet.save_persistables(tmp_path / "three")
    endpoints = processes.serve(2, "--restore", "three")
    with pytest.raises(CheckpointError, match=r"(?s)\[7, 15\].*\[6, 15\].*three") as caught:
        Run(endpoints, make=on_the_worker, width=7)
    assert isinstance(caught.value, ModelMismatchError)
    assert_equal(Run(endpoints, seed=1, make=on_the_worker).train(5, 10).everything(), ten)


def test_paddles_servers_start_from_a_checkpoint(processes, tmp_path):
    ten = Run(make=adam).train(0, 10).everything()
    Run().train(0, 5)
    fleet.save_persistables(tmp_path / "one")
    endpoint = f"127.0.0.1:{(port := free_port())}"
    variables = {"PADDLE_PSERVERS_IP_PORT_LIST": endpoint, "PADDLE_TRAINERS_NUM": 1}
    variables |= {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": port}
    code = """from fleetps import CheckpointError, fleet
try: fleet.init_server("none")
except CheckpointError as error: print(error)
fleet.init_server("one"); fleet.run_server()"""
    server = processes.python("-c", code, **variables)
    assert_equal(Run([endpoint], seed=1).train(5, 10).everything(), ten)
    fleet.stop_worker()
    assert "none/manifest.json is missing" in server.finish()


def test_a_server_does_not_start_from_a_damaged_checkpoint(processes, tmp_path):
    cut(piece := next(shutil.copytree(FORMAT_1, tmp_path / "copy").glob("*/server1*")))
    output = processes.python("-m", "fleetps", "serve", "--restore", "copy").finish(False)
    assert output.startswith(f"fleetps: {piece.relative_to(tmp_path)} has ")


def test_a_standalone_server_keeps_to_its_folder_or_refuses(processes, tmp_path):
    fleet.init(servers=processes.serve(1))
    with pytest.raises(CheckpointError, match="given no folder for checkpoints"):
        fleet.save_persistables(tmp_path)
    fleet.stop_worker()
    fleet.init(servers=processes.serve(1, "--checkpoint-dir", "inside"))
    (tmp_path / "inside" / "link").symlink_to(tmp_path)
    for path in ("../out", tmp_path / "out", "link/out", tmp_path / "inside2", FORMAT_1):
        for call in (fleet.save_persistables, fleet.load_model):
            with pytest.raises(CheckpointError, match="is outside"):
                call(path)
    for path in ("a", tmp_path / "inside" / "b"):
        fleet.save_persistables(path)
    assert {path.parent.name for path in tmp_path.glob("*/*/manifest.json")} == {"a", "b"}


def test_servers_that_share_no_folder_are_told_so(processes):
    fleet.init(servers=[processes.serve(1, "--checkpoint-dir", name)[0] for name in "ab"])
    model = nn.Linear(3, 1)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), lr=1.0), exact())
    with pytest.raises(CheckpointError, match=r"server 1 does not see .* need a shared folder"):
        fleet.save_persistables("latest")
    before = model.bias.item()
    optimizer.minimize(model.bias.sum())
    assert model.bias.item() == pytest.approx(before - 1)


def test_saving_and_loading_take_under_a_tenth_more_memory(processes):
    fleet.init(servers=processes.serve(1, "--checkpoint-dir", "."))
    table, server = SparseEmbedding("t", 256), processes.started[0].pid

    def memory(field):
        with open(f"/proc/{server}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024

    for ids in torch.arange(300_000).split(500):
        table.assign(ids, torch.ones(500, 256))
    before = memory("VmRSS")
    fleet.save_persistables("large")
    fleet.load_model("large")
    assert memory("VmHWM") - before < 0.1 * 300_000 * 256 * 4
    assert table.num_rows() == 300_000


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_a_load_on_every_worker_or_on_one_leaves_all_with_the_checkpoint(processes, mode):
    """The second worker comes to each load late, with steps and an edit of its own."""
    script = """
norm = fleet.distributed_model(torch.nn.BatchNorm1d(1))
def state():
    fleet.barrier_worker()
    seen = dense[0].tolist(), table(ids[0]).tolist(), norm.running_mean.item()
    return seen, optimizer.global_step, fleet.barrier_worker()
def train():
    norm.running_mean += 1
    [step() for _ in range(3)]
    dense.data += 5
fleet.barrier_worker(); fleet.save_persistables("best"); saved = state()
rank and wait_for("loaded"); train(); fleet.load_model("best"); mark("loaded")
assert state() == saved
train(); fleet.barrier_worker(); rank or fleet.load_model("best")
assert state() == saved
fleet.save_persistables("best")
try: rank and fleet.load_model("best")
except fleetps.CheckpointError as error: print(error)
"""
    endpoints = processes.serve(2, "--checkpoint-dir", ".")
    # A geo worker that starts late counts its own steps ahead of the job's, until a load.
    plot = "0=fleet.barrier_worker()", f"end={script}"
    _, second = [w.finish() for w in processes.workers(2, endpoints, TRACED, mode, 2, *plot)]
    assert "Call fleet.barrier_worker() between the save and the load" in second
