"""`fleet.stats()`, and the warning of a worker that mostly waits."""

import signal
import threading

import pytest
import torch
from support import exact
from torch import nn, optim

from fleetps import SparseEmbedding, fleet
from fleetps.training import stats

IDS, DIM = 2000, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = SparseEmbedding("a", DIM), SparseEmbedding("b", DIM)

    def forward(self, ids):
        return self.a(ids).sum() + self.b(ids).sum()


def wrapped(strategy=None):
    model = Model()
    return model, fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1), strategy)


def batches(count):
    return [torch.randperm(5 * IDS)[:IDS] for _ in range(count)]


@pytest.mark.parametrize("shares_memory", ["0", "1"])
def test_it_counts_the_messages_and_bytes_of_the_last_hundred_steps(
    processes, monkeypatch, shares_memory
):
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", shares_memory)
    fleet.init(servers=processes.serve(2))
    model, optimizer = wrapped()
    for ids in batches(10):
        optimizer.minimize(model.forward(ids))  # With no call of a module, nothing is guessed.
    found = fleet.stats()
    assert (found["steps"], found["messages"], found["fetched_ahead"]) == (10, 6, 0)
    for ids in batches(110):
        optimizer.minimize(model(ids))
    fleet.barrier_worker()
    found = fleet.stats()
    assert (found["steps"], found["messages"], found["fetched_ahead"]) == (100, 4, 1)
    assert found["sent_bytes"] == pytest.approx(2 * IDS * (8 + 8 + 4 * DIM), rel=0.02)
    assert found["received_bytes"] == pytest.approx(2 * IDS * 4 * DIM, rel=0.02)
    assert 0 < found["pull_wait_s"] + found["push_wait_s"] < found["step_s"]
    fleet.stop_worker()
    assert fleet.stats() == found


def test_a_worker_that_only_evaluates_gets_its_totals():
    fleet.init()
    assert fleet.stats()["fetched_ahead"] is None
    model = Model()
    for ids in batches(4):
        model(ids)
    found = fleet.stats()
    assert (found["steps"], found["fetched_ahead"]) == (0, 0.5)
    assert found["received_bytes"] > 8 * IDS * 4 * DIM


@pytest.mark.parametrize(
    ("held", "strategy", "cure"),
    [
        ("pull", None, "Most lookups wait for a request of their own"),
        ("push", exact(), "With max_pending=1"),
        ("push", fleet.DistributedStrategy(mode="sync"), "wait for the slowest worker"),
    ],
)
def test_a_worker_that_mostly_waits_is_told_once_what_for(
    processes, monkeypatch, caplog, held, strategy, cure
):
    monkeypatch.setattr(stats, "_SLOW_S", 0.5)
    monkeypatch.setattr(stats, "_SLOW_STEPS", 1)
    fleet.init(servers=processes.serve(1))
    model, optimizer = wrapped(strategy)

    def hold_if(moment):
        if moment == held:
            processes.started[0].send_signal(signal.SIGSTOP)
            threading.Timer(1, processes.started[0].send_signal, [signal.SIGCONT]).start()

    for ids in batches(2):
        hold_if("pull")
        loss = model.forward(ids)
        hold_if("push")
        optimizer.minimize(loss)
    (warning,) = caplog.messages
    assert "worker 0 spends" in warning
    assert cure in warning
    assert fleet.stats()[f"{held}_wait_s"] > 0.5


def test_a_worker_that_mostly_computes_is_told_nothing(monkeypatch, caplog):
    monkeypatch.setattr(stats, "_SLOW_S", 1)
    monkeypatch.setattr(stats, "_SLOW_STEPS", 1)
    model, optimizer = wrapped()
    threading.Event().wait(1.5)
    optimizer.minimize(model(torch.arange(3)))
    assert not caplog.messages
