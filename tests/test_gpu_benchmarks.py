"""The GPU benchmarks' logic, at toy sizes, on a clock that gives each timing a known length."""

import importlib
import itertools
import re
import sys
import types

import psutil
import pytest
import torch
from gpus import GPU, IS_SIMULATED
from support import ROOT, wait_until

from fleetps.util import cuda_module

pytestmark = pytest.mark.gpu
DEVICE = torch.device(GPU, 0)


@pytest.fixture
def benchmark(monkeypatch):
    """The first timing takes 3 ms in all, the second 6 ms, and so on."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("gpu")
    torch.set_flush_denormal(False)  # The import turned it on.
    readings = (reading for n in itertools.count(1) for reading in (0, n * 3e-3))
    clock = types.SimpleNamespace(perf_counter=lambda: next(readings))
    monkeypatch.setattr(sys.modules["sampler"], "time", clock)
    return module


def reported(text):
    """Each contender's milliseconds a step, and its speed over the first one's."""
    lines = re.findall(r"^  (\S.*?) +([\d.]+) +([\d.]+)   [\d.]+ to [\d.]+$", text, re.M)
    return {name: (float(ms), float(speed)) for name, ms, speed in lines}


def in_order(names, steps):
    """What the report must say if each contender was timed once, over that many steps."""
    return {name: (round(3 * n / steps, 2), round(1 / n, 2)) for n, name in enumerate(names, 1)}


def test_the_table_update_reports_each_contenders_time_and_the_bandwidth(benchmark, capsys):
    benchmark.gpu_update.table_update(1, DEVICE, lambda: None, rows=2000, dim=128, n=1000)
    report = capsys.readouterr().out
    names = ["SparseAdam, all on the GPU", "fleetps's kernel, all on the GPU"]
    names += [f"a {kind} server's push, from the host's arrays" for kind in ("GPU", "CPU")]
    assert reported(report) == in_order(names, 5)
    # The kernel moves 3.592 MB in 1.2 ms, and the copy twice 3.072 MB in 3 ms.
    assert "moves 3 GB/s: 1.46 of the 2 GB/s" in report


def test_an_update_kernel_that_does_nothing_gets_no_figure(benchmark, capsys, monkeypatch):
    monkeypatch.setattr(cuda_module.load("this test needs it"), "update_rows", lambda *_: None)
    with pytest.raises(AssertionError, match="not close"):
        benchmark.gpu_update.table_update(1, DEVICE, lambda: None, rows=300, dim=7, n=40)
    assert capsys.readouterr().out == ""


def test_the_transformers_step_reports_each_contenders_time(benchmark, capsys):
    steps = benchmark.gpu_steps
    toy = steps.ModelSettings(n_layer=1, d_model=8, d_inner_hid=8, n_head=1, dropout=0)
    steps.transformer_step(1, DEVICE, lambda: None, toy, words=11, length=3)
    names = ["plain torch, fused Adam"]
    names += [f"fleetps, async, server on {device}" for device in ("cpu", "cuda:0")]
    assert reported(capsys.readouterr().out) == in_order(names, 3)


def train_ctr26(benchmark):
    batches = benchmark.tower.in_torch(benchmark.ctr26.make_batches(1, 0))
    data = [batch._make(part[:8] for part in batch) for batch in batches] * 4
    benchmark.gpu_steps.ctr26_step(1, DEVICE, lambda: None, data, rows=50)


PLAIN = ["plain torch, dense gradients, fused Adam"]
PLAIN += ["plain torch, sparse gradients, SparseAdam"] * (not IS_SIMULATED)


def test_ctr26_reports_each_contenders_time(benchmark, capsys):
    train_ctr26(benchmark)
    ours = [f"fleetps, async, server on {s}" for s in ("cpu, prefetch", "cpu", "cuda:0, prefetch")]
    assert reported(capsys.readouterr().out) == in_order(PLAIN + ours, 2)


def test_a_contender_whose_tables_learn_nothing_fails_and_hides_no_earlier_one(
    benchmark, capsys, monkeypatch
):
    kind = benchmark.gpu_steps.fleetps.SparseEmbedding
    monkeypatch.setattr(kind, "forward", lambda *call, stock=kind.forward: stock(*call).detach())
    with pytest.raises(AssertionError, match="rows were not trained"):
        train_ctr26(benchmark)
    assert reported(capsys.readouterr().out) == in_order(PLAIN, 2)


def test_a_part_that_fails_or_hangs_stops_no_other_and_leaves_no_server(benchmark, tmp_path):
    commands = {
        "hangs": ["sh", "-c", f"setsid sleep 600 & echo $! > {tmp_path}/server; wait"],
        "crashes": ["sh", "-c", "exit 3"],
        "works": ["touch", tmp_path / "done"],
    }
    failures = benchmark.run_each(commands, limit_s=6)
    assert failures == {"hangs": "it was stopped after 2 s", "crashes": "it ended with status 3"}
    assert (tmp_path / "done").exists()

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "server").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the server of the part that hung was stopped")
