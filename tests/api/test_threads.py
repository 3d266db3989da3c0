"""A worker's threads may look up, run backward, step and prefetch at the same time."""

import contextlib
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy
import torch
from support import exact, wait_until
from torch import nn, optim

from fleetps import SparseEmbedding, fleet


def counter(strategy=None):
    """A table whose rows count the gradients that reach them."""
    table = SparseEmbedding("t", 1, init_scale=0)
    sgd = optim.SGD(table.parameters(), lr=1, maximize=True)
    return table, fleet.distributed_optimizer(sgd, strategy or exact())


@pytest.fixture
def eager_switching():
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval_s)


def test_a_step_in_the_middle_of_another_threads_backward_drops_nothing():
    table, optimizer = counter()
    is_halfway, has_stepped = threading.Event(), threading.Event()
    slow, fast = table(torch.tensor([10])).sum(), table(torch.tensor([11])).sum()
    slow.register_hook(lambda _: is_halfway.set() or (has_stepped.wait(60) and None))
    with ThreadPoolExecutor() as threads:
        backward = threads.submit((slow + fast).backward)
        assert is_halfway.wait(60)
        optimizer.minimize(table(torch.tensor([12])).sum())
        has_stepped.set()
        backward.result()
    optimizer.step()
    assert table(torch.tensor([10, 11, 12])).flatten().tolist() == [1, 1, 1]


@pytest.mark.usefixtures("servers", "eager_switching")
@pytest.mark.parametrize("prefetches", [False, True])
def test_threads_that_minimize_on_one_table_lose_and_double_no_gradient(prefetches):
    table, optimizer = counter(fleet.DistributedStrategy())

    def train(thread):
        batches = [torch.tensor([0, 1 + thread])] * 150
        for ids in fleet.prefetch(batches, lambda ids: {table: ids}) if prefetches else batches:
            optimizer.minimize(table(ids).sum())

    with ThreadPoolExecutor() as threads:
        list(threads.map(train, range(3)))
    fleet.barrier_worker()
    assert table.export()[1].flatten().tolist() == [450, 150, 150, 150]


@pytest.mark.parametrize("ending", ["autograd.grad", "an exception"])
def test_a_backward_pass_that_never_reaches_the_table_keeps_nothing(ending):
    table, optimizer = counter()
    weight, gradients = nn.Parameter(torch.ones(1)), []
    for _ in range(3):
        early = weight * 1
        rows = table(torch.arange(100))
        rows.register_hook(lambda gradient: gradients.append(weakref.ref(gradient)))
        loss = (rows * early).sum()
        if ending == "autograd.grad":
            torch.autograd.grad(loss, [weight, rows])
        else:
            rows.grad_fn.register_hook(lambda *_: 1 / 0)
            with contextlib.suppress(ZeroDivisionError):
                loss.backward()
    assert [gradient() for gradient in gradients[:2]] == [None, None]
    optimizer.step()
    assert table.num_rows() == 0


def test_lookups_go_on_while_another_thread_waits_in_a_barrier(processes, monkeypatch):
    endpoints = processes.serve(2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    fleet.init(servers=endpoints)
    table, optimizer = counter()
    optimizer.minimize(table(torch.arange(9)).sum())
    with ThreadPoolExecutor() as threads:
        barrier = threads.submit(fleet.barrier_worker)
        status = "-m", "fleetps", "status", endpoints[0]
        wait_until(lambda: "waits for worker 1" in processes.python(*status).finish(), "the wait")
        seen = {table(torch.arange(9)).sum().item() for _ in range(200)}
        assert not barrier.done()
        other = "from fleetps import fleet; fleet.barrier_worker()"
        processes.python("-c", other, RANK=1, WORLD_SIZE=2, FLEETPS_ENDPOINTS=",".join(endpoints))
        barrier.result()
    assert seen == {9}


def test_sync_threads_train_on_while_another_saves_whole_rounds(tmp_path):
    fleet.init(servers=2)
    table, optimizer = counter(fleet.DistributedStrategy(mode="sync"))

    def train():
        for _ in range(100):
            optimizer.minimize(table(torch.arange(64)).sum())

    with ThreadPoolExecutor() as threads:
        training = [threads.submit(train) for _ in range(2)]
        while not all(each.done() for each in training):
            fleet.save_persistables(tmp_path)
            pieces = map(safetensors.numpy.load_file, tmp_path.glob("*/server*"))
            assert len({value for piece in pieces for value in piece["values"].flat}) <= 1
    assert [each.result() for each in training] == [None, None]
    assert table.export()[1].unique().tolist() == [200]
