"""Servers that keep their tables on a GPU, under a worker on the CPU."""

import contextlib
import copy
import gc
import os
import subprocess
import sys

import internals
import numpy as np
import psutil
import pytest
import torch
from gpus import GPU, IS_SIMULATED, capturing
from support import Net, assert_same, batches, exact, plain_step
from torch import nn, optim

from fleetps import (
    CheckpointError,
    ConfigurationError,
    SparseEmbedding,
    TableFullError,
    _native,
    fleet,
)
from fleetps.protocol.placement import ShardId
from fleetps.protocol.specs import TableSpec
from fleetps.storage.devices import open_device
from fleetps.storage.memory import TableMemory
from fleetps.util import cuda_module

SPARE_MIB = 256


@pytest.mark.gpu
@pytest.mark.parametrize(
    "strategy",
    [
        lambda: exact(lookahead=True, max_staleness=0),
        fleet.DistributeTranspilerConfig,
        lambda: fleet.DistributedStrategy(mode="geo", k_steps=2),
    ],
)
def test_embedded_servers_follow_plain_torch_through_an_edit(monkeypatch, strategy):
    monkeypatch.setenv("FLEETPS_DEVICE", "cuda")
    fleet.init(servers=2)
    model = Net()
    model.hidden.bias.requires_grad = False
    oracle = copy.deepcopy(model)
    optimizer = fleet.distributed_optimizer(optim.Adagrad(model.parameters(), 0.05), strategy())
    plain = optim.Adagrad(oracle.parameters(), 0.05)
    for step, batch in enumerate(batches(6)):
        optimizer.minimize(model(batch))
        plain_step(oracle(batch), plain)
        if step == 2:
            model.hidden.weight.data[0] = oracle.hidden.weight.data[0] = 0.5
    fleet.barrier_worker()
    assert_same(model, oracle)
    mine, theirs = optimizer.state_dict()["state"], plain.state_dict()["state"]
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_cpu_and_gpu_servers(processes, tmp_path):
    def train(endpoints, data, load=None, save=None):
        fleet.init(servers=endpoints)
        torch.manual_seed(0)
        model = nn.ModuleList([Net(), SparseEmbedding("user", 7, initializer="normal")])
        adam = optim.Adam(model.parameters(), 0.05, amsgrad=True)
        optimizer = fleet.distributed_optimizer(adam, exact())
        if load:
            fleet.load_model(tmp_path / load)
        for batch in data:
            optimizer.minimize(model[0](batch) + (model[1](batch[0] << 50) - 1).square().mean())
        if save:
            fleet.save_persistables(tmp_path / save)
        result = model.state_dict(), model[1].export()
        fleet.stop_worker()
        return result

    data = batches(9)
    on_gpu = processes.serve(2, "--device", "cuda:0", "--checkpoint-dir", tmp_path)
    train(1, data[:3], save="from the cpu")
    train(on_gpu, data[3:6], load="from the cpu", save="from the gpu")
    resumed = train(3, data[6:], load="from the gpu")
    torch.testing.assert_close(resumed, train(1, data), rtol=1e-4, atol=1e-5)
    mapped = [part.path for part in psutil.Process(processes.started[0].pid).memory_maps()]
    assert any("_cuda." in path for path in mapped)
    assert not any("libtorch" in path for path in mapped)


@pytest.mark.gpu
def test_large_requests_go_in_several_pieces():
    size, adam = 2**21 + 1000, _native.Settings(_native.Rule.adam, lr=0.1, beta2=0.9, eps=1e-3)
    gradients, results = np.random.default_rng(0).standard_normal(size, np.float32), []
    gradients[-900] = np.inf
    for device in map(open_device, ("cuda", "cpu")):
        dense = device.dense_table([5, size - 10, 5], ShardId(0, 1))
        sparse = device.sparse_table(2**16)
        dense.write(0, b"\1\1\1", np.ones(size, np.float32), initial=True)
        rows = np.resize(gradients, (33, 2**16))
        pushed = dense.push(adam, b"\1\1\1", gradients, 2), sparse.push(adam, np.arange(33), rows)
        results.append((pushed, dense.dump(0, size), sparse.read(np.arange(28, 34), 2, False)))
    torch.testing.assert_close(*results)
    assert (results[0][0][0][0], results[0][0][1]) == ([1], (32, 0))


@pytest.fixture
def fill_gpu(monkeypatch):
    """Starts a server on the GPU. Yields a function that takes all its memory but `spare_mib`.

    A driver keeps some MiB for itself, so a test must leave nothing, or far more than it needs.
    """
    if not IS_SIMULATED and os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("it fills the GPU, so it must run alone")
    monkeypatch.setenv("FLEETPS_DEVICE", "cuda")
    fleet.init(servers=1)
    module, ballast = cuda_module.load("a test fills the GPU"), []
    device = module.Device(0)
    if IS_SIMULATED:  # It has 1 TiB until it is told otherwise.
        gc.collect()
        used = 2**40 - device.free_bytes()
        monkeypatch.setenv("FLEETPS_HOST_GPU_BYTES", str(used + (SPARE_MIB + 64 << 20)))

    def fill(spare_mib=0):
        if spare_mib:
            ballast.clear()
        gc.collect()  # Earlier tests' tables must not make room later.
        spared = module.Columns(device, spare_mib << 18)
        for power in range(34, 15, -1):
            with contextlib.suppress(MemoryError):
                while True:
                    ballast.append(module.Columns(device, 2**power))
        del spared

    yield fill
    ballast.clear()


@pytest.mark.gpu
def test_a_full_gpu_is_a_refusal_and_the_server_goes_on(fill_gpu, tmp_path):
    table, weights = SparseEmbedding("full", 1024, init_scale=0), nn.Parameter(torch.zeros(2**19))
    groups = [{"params": table.parameters()}, {"params": [weights]}]
    optimizer = fleet.distributed_optimizer(optim.SGD(groups, 1.0), exact())
    optimizer.minimize(table(torch.tensor([0])).sum())
    fill_gpu()
    with pytest.raises(TableFullError, match=r"table 'full' has no room for 88 .* its GPU gives"):
        optimizer.minimize(table(torch.arange(600)).sum())
    with pytest.raises(TableFullError, match="group 0 needs"):
        fleet.distributed_optimizer(optim.Adam([nn.Parameter(torch.zeros(2**19))]))

    optimizer.param_groups[1]["momentum"] = 0.9
    with pytest.raises(TableFullError, match=r"the update of .*group 1 does not fit"):
        optimizer.minimize(table(torch.tensor([0])).sum() + weights.sum())
    assert table(torch.tensor([0, 1, 599]))[:, -1].tolist() == [-3, -1, 0]
    assert not weights.any()
    (group,) = optimizer._machine.plan.dense
    with pytest.raises(TableFullError, match=r"the optimizer state of .*group 1 does not fit"):
        group.write(1, group.all, torch.ones(2**19))
    with pytest.raises(TableFullError, match="the optimizer state of table 'full' does not fit"):
        table._table.source.write(torch.tensor([0]), 1, torch.ones(1, 1024))
    fleet.save_persistables(tmp_path)


@pytest.mark.gpu
def test_a_load_on_a_full_gpu_is_refused_unless_the_old_rows_make_room(fill_gpu, tmp_path):
    table, ids = SparseEmbedding("loaded", 1024, init_scale=0), torch.arange(1100)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    optimizer.minimize(table(ids).sum())  # Three chunks of 512 rows.
    fleet.save_persistables(tmp_path / "large")
    fill_gpu()
    optimizer.minimize(table(ids).sum())
    fleet.load_model(tmp_path / "large")
    assert table(ids).unique().tolist() == [-1]

    fleet.stop_worker()
    fill_gpu(SPARE_MIB)
    fleet.init(servers=1)
    table = SparseEmbedding("loaded", 1024, init_scale=0, max_rows=2000)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 7.0), exact())
    optimizer.minimize(table(ids[:600]).sum())
    fill_gpu()
    with pytest.raises(CheckpointError, match=r"needs about 6 MiB of the GPU.* replace have 4 MiB"):
        fleet.load_model(tmp_path / "large")
    assert table.export()[1].unique().tolist() == [-7]
    fleet.save_persistables(tmp_path / "small")
    fill_gpu(SPARE_MIB)
    fleet.load_model(tmp_path / "large")
    assert table(ids).unique().tolist() == [-1]


@pytest.mark.gpu
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_a_load_that_passed_its_check_goes_through_on_a_full_gpu(
    fill_gpu, tmp_path, monkeypatch, is_wrapped_first
):
    def build():
        tables = [SparseEmbedding(name, 1024, init_scale=0) for name in ("grows", "shrinks")]
        weights = nn.Parameter(torch.zeros(2**19))
        return tables, weights, optim.SGD([weights, *nn.ModuleList(tables).parameters()], 1.0)

    def train(optimizer, counts):
        rows = [table(torch.arange(n)).sum() for table, n in zip(tables, counts, strict=True)]
        optimizer.minimize(sum(rows) + weights.sum())

    def install_as_another_process_takes_all_that_is_free(*arguments):
        fill_gpu()
        for pause in install(*arguments):
            fill_gpu()
            yield pause

    tables, weights, sgd = build()
    train(fleet.distributed_optimizer(sgd, exact()), [1600, 100])  # Five chunks of 512 rows.
    fleet.save_persistables(tmp_path)
    fleet.stop_worker()

    fleet.init(servers=1)
    (tables, weights, sgd), install = build(), getattr(*internals.INSTALLING_A_LOAD)
    monkeypatch.setattr(
        *internals.INSTALLING_A_LOAD, install_as_another_process_takes_all_that_is_free
    )
    if is_wrapped_first:
        optimizer = fleet.distributed_optimizer(sgd, exact())
        for _ in range(2):
            train(optimizer, [100, 1100])  # Four chunks.
    fleet.load_model(tmp_path)
    if not is_wrapped_first:
        fleet.distributed_optimizer(sgd, exact())
    assert weights.unique().tolist() == [-1]
    for table, count in zip(tables, [1600, 100], strict=True):
        assert torch.equal(table.export()[1], torch.full((count, 1024), -1.0))


@pytest.mark.gpu
def test_a_load_that_fails_its_check_leaves_the_rows_whose_memory_it_would_use(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("FLEETPS_DEVICE", "cuda")
    table, ids = SparseEmbedding("kept", 8, init_scale=0), torch.arange(50)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    optimizer.minimize(table(ids).sum())
    fleet.save_persistables(tmp_path)
    optimizer.minimize(table(ids).sum())
    largest = max(tmp_path.glob("*/*.safetensors"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match=largest.name):
        fleet.load_model(tmp_path)
    optimizer.minimize(table(ids).sum())
    assert table.export()[1].unique().tolist() == [-3]


@pytest.mark.gpu
def test_an_embedded_server_works_while_its_worker_captures_a_graph(monkeypatch):
    monkeypatch.setenv("FLEETPS_DEVICE", "cuda")
    table, ids = SparseEmbedding("beside", 1024, init_scale=0), torch.arange(600)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1.0), exact())
    counter = torch.zeros(1, device=GPU)
    with capturing():
        counter += 1
        optimizer.minimize(table(ids).sum())  # The server allocates, launches and waits.
    assert table.export()[1].unique().tolist() == [-1]


@pytest.mark.gpu
def test_the_hosts_index_is_not_charged_to_a_full_gpu(fill_gpu):
    table = TableMemory("cuda", 2**40).make_sparse(TableSpec("narrow", 1), ShardId(0, 1))
    table.write(np.arange(1), 0, np.ones(1, np.float32))
    fill_gpu()
    rows = 300_000  # They fit in the first row's chunk, and take 12 MB of the host.
    assert table.write(np.arange(rows), 0, np.ones(rows, np.float32)) == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpu", "Use cpu, cuda"), ("cuda:-1", "Use cpu, cuda"), ("cuda:999", "doctor|no CUDA module")],
)
def test_a_device_that_cannot_be_used_is_refused_at_the_start(name, cause):
    with pytest.raises(ConfigurationError, match=f"FLEETPS_DEVICE.*{name}.*({cause})"):
        open_device(name)
    command = [sys.executable, "-m", "fleetps", "serve", "--bind", "127.0.0.1:0", "--device", name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


@pytest.mark.gpu
def test_a_table_of_16_bit_rows_is_refused():
    with pytest.raises(ConfigurationError, match=r"'narrow' has row_dtype='float16'.*only float32"):
        TableMemory("cuda", 2**40).make_sparse(
            TableSpec("narrow", 1, row_dtype="float16"), ShardId(0, 1)
        )
