"""Other libraries' models, unedited and under their own trainers, against plain torch."""

import json
from pathlib import Path

import pytest
import torch
from runs import CRITEO, Run

from fleetps import fleet

JOB = Path(__file__).with_name("job.py")
BY_RECALL = [f"recbole.{name}" for name in ("BPR", "LightGCN", "SASRec", "GRU4Rec")]
MODELS = [
    *BY_RECALL,
    "recbole.DeepFM",
    *(f"rechub.{name}" for name in ("DeepFM", "DCN", "DIN", "DSSM", "MMOE")),
    *(f"deepctr.{name}" for name in ("DeepFM", "WDL", "DIN")),
    *(f"transformers.{name}" for name in ("GPT2", "Llama")),
]
IN_SYNC = [*BY_RECALL, "rechub.DSSM", "rechub.MMOE", "rechub.DeepFM-Criteo", "recbole.DeepFM"]
ON_CRITEO = pytest.param(
    "rechub.DeepFM-Criteo", marks=pytest.mark.skipif(not CRITEO, reason="CRITEO names no file")
)

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The trainers write logs and checkpoints.


def relative_errors(found, expected):
    """Each parameter's distance from plain torch's, as a share of how far training moved it."""
    ours, errors = dict(found.model.named_parameters()), {}
    for name, theirs in expected.model.named_parameters():
        moved = (theirs - expected.initial[name]).norm() + 1e-4 * (1 + theirs.norm())
        errors[name] = float(((ours[name] - theirs).norm() / moved).detach())
    return errors


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("remote", ["sparse", "all"])
def test_one_worker_equals_plain_torch(name, remote):
    """Tables that move to the servers train under SGD, whose rule is not lazy.

    So do torch-rechub's models. Their biases before BatchNorm get gradients of pure rounding error,
    which Adam turns into whole steps: there even torch's fused and unfused Adam disagree.
    """
    options = {"is_short": True, "uses_sgd": remote == "all" or name.startswith("rechub")}
    expected = Run(**options).train(name)
    found = Run({"max_pending": 0, "remote_embeddings": remote}, **options).train(name)
    tables = [m for m in found.model.modules() if isinstance(m, torch.nn.Embedding)]
    assert any(type(table) is not torch.nn.Embedding for table in tables) == (remote == "all")
    fleet.stop_worker()
    assert expected.losses and expected.metrics
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-4)
    for parameter, error in relative_errors(found, expected).items():
        assert error < (3e-2 if parameter.endswith("bias") else 1e-3), parameter


@pytest.mark.parametrize("name", [*MODELS, ON_CRITEO])
def test_two_workers_are_within_two_percent_at_every_evaluation(name, processes):
    """docs/models.md says why some need sync mode, and why one is better than plain torch."""
    strategy = {"remote_embeddings": "all", "mode": "sync" if name in IN_SYNC else "async"}
    processes.torchrun(2, JOB, name, json.dumps(strategy)).finish()
    expected = Run().train(name).metrics
    assert len(expected) > 1
    for rank, found in enumerate(processes.results(2)):
        gaps = [f"{ours / theirs - 1:+.1%}" for ours, theirs in zip(found, expected, strict=True)]
        print(f"{name}: plain torch has {expected}, and worker {rank} differs by {gaps}")
        if name.endswith("Criteo"):
            found = list(map(min, found, expected))
        assert found == pytest.approx(expected, rel=0.02)
