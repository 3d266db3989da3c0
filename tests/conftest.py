import contextlib
import gc
import os
import signal

import internals
import pytest
import torch
from hypothesis import settings
from machines import Machines
from support import Processes, clean_environment, held_ports

from fleetps import FleetError, _native, fleet

# `make test-models` and `make test-cluster` install what these need, and run them.
collect_ignore = ["models", "cluster"]

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """Each test starts as a new script does: no job, no launch variables, the same seed."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    # A shell has its background jobs ignore Ctrl-C, and every process of ours would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    if internals.has_job():
        with contextlib.suppress(FleetError):
            fleet.stop_worker()
    internals.forget_job()
    held_ports.close()


@pytest.fixture
def processes(tmp_path):
    with contextlib.closing(Processes(tmp_path)) as started:
        yield started
        if internals.is_running():  # While its servers still answer.
            with contextlib.suppress(FleetError):
                fleet.stop_worker()


@pytest.fixture
def machines(processes):
    """Two machines that reach each other and nothing else."""
    with contextlib.closing(Machines(processes)) as made:
        yield made


@pytest.fixture
def servers(request, processes):
    """Joins this process to standalone servers: two, unless the test says how many."""
    fleet.init(servers=processes.serve(getattr(request, "param", 2)))


@contextlib.contextmanager
def on_cpu_path(path):
    chosen = _native.cpu_path()
    if path == "avx2" and chosen != "avx2":
        pytest.skip("this processor has no AVX2")
    _native.set_cpu_path(path)
    yield path
    _native.set_cpu_path(chosen)


@pytest.fixture(params=["avx2", "scalar"])
def cpu_path(request):
    with on_cpu_path(request.param) as path:
        yield path


@pytest.fixture(params=["avx2", "scalar", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each of the CPU's paths, and on a GPU."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with on_cpu_path(request.param):
            yield "cpu"


def pytest_collection_finish():
    gc.freeze()  # Wrapping an optimizer looks through every object that is not frozen.


def pytest_runtest_setup(item):
    is_simulated = item.config.pluginmanager.has_plugin("simulated_gpu")
    if item.get_closest_marker("gpu") and not (is_simulated or torch.cuda.is_available()):
        pytest.skip("there is no GPU")
