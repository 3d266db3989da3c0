"""`fleetps doctor` fails only where there is a GPU, and fleetps cannot be trusted on it."""

import pytest
import torch
from gpus import without_the_module

import fleetps
from fleetps import _native
from fleetps.cli import doctor, kernel_checks
from fleetps.util import cuda_module


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_having_no_gpu_is_no_failure(capsys):
    assert doctor.run() == 0
    report = capsys.readouterr().out
    assert all(
        fact in report for fact in (fleetps.__version__, torch.__version__, _native.cpu_path())
    )
    assert "no CUDA kernel was run" in report or "not built" in report


@pytest.mark.parametrize(("gpus", "status"), [(0, 0), (1, 1)])
def test_a_missing_module_fails_only_beside_a_gpu(monkeypatch, capsys, gpus, status):
    monkeypatch.setattr(doctor, "_torch_gpus", lambda: gpus)
    with without_the_module():
        assert doctor.run() == status
    report = capsys.readouterr().out
    assert "pip install" in report
    assert ("plain torch ops" in report) == bool(gpus)


@pytest.mark.gpu
def test_every_kernel_agrees_with_the_cpus(capsys):
    status, report = doctor.run(), capsys.readouterr().out
    assert status == 0, report
    assert all(f"ok      {name}" in report for name in kernel_checks.WORKER | kernel_checks.SERVER)


@pytest.mark.gpu
def test_a_kernel_that_does_nothing_is_found(monkeypatch, capsys):
    monkeypatch.setattr(cuda_module.load("this test needs it"), "add_pooled", lambda *_: None)
    monkeypatch.setattr(kernel_checks, "SERVER", {})
    assert doctor.run() == 1
    report = capsys.readouterr().out
    assert "FAILED  pooling" in report
    assert "ok      gathering" in report


@pytest.mark.gpu
def test_kernels_that_cannot_start_do_not_pass_through_plain_torch_ops(monkeypatch, capsys):
    def refuse():
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(cuda_module.load("this test needs it"), "load_row_kernels", refuse)
    monkeypatch.setattr(kernel_checks, "SERVER", {})
    assert doctor.run() == 1
    report = capsys.readouterr().out
    assert all(f"FAILED  {name}" in report for name in kernel_checks.WORKER)
    assert "no kernel image is available. Put on PATH" in report
