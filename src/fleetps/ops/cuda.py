"""Finding the CUDA module's kernels for a GPU, and the device and stream that a launch needs."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fleetps.errors import ConfigurationError, FleetError
from fleetps.util import cuda_module
from fleetps.util.torch_compat import current_raw_stream, on_gpu

log = logging.getLogger(__name__)

_misses = itertools.count()  # Only the first is logged, whatever the threads and the GPUs.


def require_kernels(device: int) -> Any:
    """The module. Raises `ConfigurationError` if there is none, or if it cannot run on that GPU."""
    module = cuda_module.load(f"cuda:{device} is in use")
    with torch.cuda.device(device):
        try:
            module.load_row_kernels()
        except RuntimeError as error:
            raise ConfigurationError(
                f"cuda:{device} is in use, but fleetps's CUDA module, built with "
                f"{cuda_module.name_version(module)}, cannot run there: {error}. "
                f"{cuda_module.HOW_TO_BUILD}"
            ) from None
    return module


@functools.cache
def find_kernels(device: int) -> Any | None:
    """The module, or None if the caller must use plain torch ops on that GPU."""
    try:
        return require_kernels(device)
    except ConfigurationError as error:
        if next(_misses) == 0:
            log.warning("%s Until then fleetps uses plain torch ops, which are slower.", error)
        return None


def device_of(*tensors: Tensor | None) -> int:
    """The GPU that they are all on. A kernel would take any other address for one of its own."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"the tensors must be on one device, not {sorted(map(str, devices))}")
    return devices.pop().index


def launch(kernel: Callable[..., None], device: int, *arguments: object) -> None:
    """Calls `kernel(*arguments, stream)` with that device current, and torch's stream on it."""
    with on_gpu(device):
        try:
            kernel(*arguments, current_raw_stream(device))
        except RuntimeError as error:
            raise FleetError(
                f"the kernel {kernel.__name__!r} could not start on cuda:{device}: {error}. If an "
                "earlier kernel failed, CUDA_LAUNCH_BLOCKING=1 finds it. `fleetps doctor` checks "
                "the installation."
            ) from None
