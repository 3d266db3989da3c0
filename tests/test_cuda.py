"""The CUDA module's build, and what only a GPU has: streams, graphs and waiting."""

import ast
import copy
import importlib
import math
import os
import re
import shutil
import subprocess

import pytest
import torch
from gpus import implementation, without_the_module  # noqa: F401
from support import ROOT, Net, assert_frequencies, assert_same, batches, exact, plain_step

from fleetps import (
    Categorical,
    ConfigurationError,
    DeferredCheck,
    InvalidDistributionError,
    fleet,
    multinomial,
    ops,
)
from fleetps.util import cuda_module

PACKAGE = ROOT / "src" / "fleetps"
where_it_is_built = pytest.mark.skipif(
    not shutil.which("nvcc") or os.environ.get("FLEETPS_CUDA") == "0",
    reason="there is no nvcc, or FLEETPS_CUDA=0 turns it off",
)


def nvcc(*arguments):
    return subprocess.run(["nvcc", *arguments], capture_output=True, text=True, check=True).stdout


def require_free(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib << 30:
        pytest.skip(f"it needs {gib} GiB of the GPU")


@where_it_is_built
def test_the_kernels_are_built_where_nvcc_is_found():
    module = importlib.import_module("fleetps._cuda")
    release = re.search(r"release (\d+\.\d+)", nvcc("--version"))[1]
    assert cuda_module.name_version(module) == f"CUDA {release}"
    stub = ast.parse((PACKAGE / "_cuda.pyi").read_text()).body
    described = {node.name for node in stub if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert {name for name, value in vars(module).items() if callable(value)} == described
    # Each of 9 rows has a flag, and two doubles for each of its 10 tiles.
    assert module.scratch_bytes((0, 2, False, 9, 5000, 5000, 1), False) == 9 * (1 + 10 * 16)
    assert module.rows_bytes(513, 1024) == 4 << 20


@where_it_is_built
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="there is a driver")
def test_with_no_driver_the_module_says_that_its_kernels_cannot_run():
    with pytest.raises(RuntimeError, match=r"driver|no CUDA-capable device"):
        importlib.import_module("fleetps._cuda").load_row_kernels()


@where_it_is_built
def test_the_samplers_kernels_keep_their_values_in_registers_and_fit_their_blocks(tmp_path):
    csrc, out = PACKAGE / "csrc", tmp_path / "out.ptx"
    nvcc("-std=c++17", "-O3", "--ptx", f"-I{csrc}", csrc / "cuda" / "multinomial.cu", "-o", out)
    ptx = out.read_text()
    kernels = dict(re.findall(r"\.entry (\w+)(.*?)^}", ptx, re.M | re.S))
    assert [name for name, code in kernels.items() if ".local" in code] == []
    # Without this bound, a compiler may use more registers than 1,024 threads can have.
    bounds = [".maxntid 1024" in code for name, code in kernels.items() if "report" in name]
    assert bounds == [True] * 8


def test_a_missing_module_says_how_to_get_it():
    with (
        without_the_module(),
        pytest.raises(ConfigurationError, match=r"module.*nvcc.*pip install"),
    ):
        cuda_module.load("a server is to use a GPU")


@pytest.mark.gpu
@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("width", [6, 400, 30_001])
@pytest.mark.parametrize("count", [1, 2])
def test_a_graph_draws_afresh_and_keeps_its_first_failure(width, count):
    deferred, graph = DeferredCheck("cuda"), torch.cuda.CUDAGraph()
    weights = torch.zeros(4, width, device="cuda")
    weights[:, -3:] = torch.tensor([1.0, 2, 3])
    with torch.cuda.graph(graph):
        drawn = multinomial(weights, count, deferred=deferred)
    firsts = [graph.replay() or drawn[:, 0].clone() for _ in range(300)]
    assert_frequencies(torch.cat(firsts), weights[0])
    deferred.check()
    for row in (2, 0):
        weights[row, 1] = math.nan
        graph.replay()
    assert (drawn[:, 0] == 0).tolist() == [True, False, True, False]
    with pytest.raises(InvalidDistributionError, match="row 2, column 1"):
        deferred.check()


@pytest.mark.gpu
@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("count", [1, 2])
def test_the_default_waits_once_and_deferred_never(count):
    weights, deferred = torch.ones(8, 5000, device="cuda"), DeferredCheck("cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as waits:
            multinomial(weights, count)
        torch.cuda.set_sync_debug_mode("error")
        multinomial(weights, count, deferred=deferred)
        policy = Categorical(probs=weights, deferred=deferred)
        policy.log_prob(policy.sample()) + policy.entropy()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    weights, deferred = torch.zeros(3000, device="cuda"), DeferredCheck("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On another stream the sampler would see only zeros.
        weights[7:8].fill_(1)
        drawn = multinomial(weights, 1, deferred=deferred)
    deferred.check()
    assert drawn.item() == 7


@pytest.mark.gpu
def test_offsets_are_64_bit():
    require_free(gib=12)
    weights = torch.zeros(2, 2**31 + 5, dtype=torch.float16, device="cuda")
    weights[0, -1] = weights[1, -2] = 1
    assert multinomial(weights, 1).tolist() == [[2**31 + 4], [2**31 + 3]]
    weights[1, -1] = math.nan
    with pytest.raises(InvalidDistributionError, match=f"row 1, column {2**31 + 4}"):
        multinomial(weights, 1)


@pytest.mark.gpu
def test_a_generator_or_check_of_another_device_is_refused():
    weights = torch.ones(3, device="cuda")
    with pytest.raises(ConfigurationError, match="the generator is on cpu"):
        multinomial(weights, 1, generator=torch.Generator())
    with pytest.raises(ConfigurationError, match="DeferredCheck is on cpu"):
        multinomial(weights, 1, deferred=DeferredCheck("cpu"))


@pytest.mark.gpu
def test_a_model_may_change_streams_and_start_from_a_loss_with_sparse_gradients():
    model = Net().cuda()
    oracle, data = copy.deepcopy(model), [(ids.cuda(), y.cuda()) for ids, y in batches(5)]
    loss = model(data[0])
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), exact())
    optimizer.minimize(loss)
    for ids, targets in data[1:]:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            loss = model((ids.cpu(), targets))
            torch.cuda._sleep(50_000_000)  # What fails to wait for this stream reads junk.
            optimizer.minimize(loss)
    torch.cuda.synchronize()
    for batch in data:
        plain_step(oracle(batch), torch.optim.SGD(oracle.parameters(), 0.1))
    assert_same(model, oracle, tolerance=1e-4)


@pytest.mark.gpu
def test_a_workers_kernels_take_64_bit_offsets():
    require_free(gib=13)  # 8 for the rows, and 4 for their halves.
    rows, last = torch.zeros(2**21 + 1, 1024, device="cuda"), torch.tensor([2**21]).int().cuda()
    ops.add_gathered_(rows, torch.ones(1, 1024, device="cuda"), last)
    assert rows[-1].sum() == ops.gather(rows, last).sum() == 1024
    halves = torch.zeros_like(rows, dtype=torch.float16)
    assert ops.find_edits([halves], rows.view(-1)).item() == 1
    ops.unflatten_([halves], rows.view(-1))
    assert halves[-1].sum() == 1024
