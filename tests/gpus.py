"""What a GPU test needs, whether the GPU is real or that of `simulated_gpu`."""

import contextlib
import itertools
import sys
import warnings

import pytest
import torch

from fleetps.ops import cuda
from fleetps.ops.transfer import GPU
from fleetps.util import cuda_module

IS_SIMULATED = GPU != "cuda"


@contextlib.contextmanager
def finding_kernels_afresh():
    """Has fleetps look for its kernels, and warn if they are missing, as a new process would."""

    def forget():
        cuda_module.load.cache_clear()
        cuda.find_kernels.cache_clear()
        cuda._misses = itertools.count()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def without_the_module():
    with finding_kernels_afresh(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fleetps._cuda", None)
        yield


@pytest.fixture(params=["kernels", "fallback"])
def implementation(request):
    """Runs a test with the CUDA module, and again without it."""
    with without_the_module() if request.param == "fallback" else contextlib.nullcontext():
        assert (cuda.find_kernels(0) is None) == (request.param == "fallback")
        yield request.param


@contextlib.contextmanager
def capturing():
    """Captures a CUDA graph. The simulated device holds to a capture's rules, but runs the ops."""
    if not IS_SIMULATED:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    sys.modules["simulated_gpu"].is_capturing.value = True
    try:
        yield
    finally:
        sys.modules["simulated_gpu"].is_capturing.value = False


@contextlib.contextmanager
def counting_waits():
    """Yields a list, which ends up with an entry for each time that the host waited for the GPU."""
    waits = []
    if IS_SIMULATED:
        before = sys.modules["simulated_gpu"].waits
        yield waits
        waits += range(before, sys.modules["simulated_gpu"].waits)
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]
