"""The CUDA module, loaded on first use, and the device and stream that its launches need."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from fleetps.errors import ConfigurationError, FleetError

_HOW_TO_BUILD = (
    "Put on PATH the nvcc of a CUDA toolkit that your driver supports (11.8 or later), then "
    "install fleetps again with `pip install -v --force-reinstall --no-deps --no-cache-dir`."
)


@functools.cache
def kernels() -> Any:
    try:
        return importlib.import_module("fleetps._cuda")
    except ImportError as error:
        raise ConfigurationError(
            f"a tensor is on a GPU, but fleetps has no CUDA module ({error}): nvcc was missing, or "
            f"failed, when it was installed. {_HOW_TO_BUILD}"
        ) from None


def launch(kernel: Callable[..., None], device: int, *arguments: object) -> None:
    """Calls `kernel(*arguments, stream)` with that device current, and torch's stream on it."""
    with torch.cuda._DeviceGuard(device):
        try:
            kernel(*arguments, torch._C._cuda_getCurrentRawStream(device))
        except RuntimeError as error:
            raise FleetError(
                f"the kernel {kernel.__name__!r} could not start on cuda:{device}: {error}. If an "
                "earlier kernel failed, CUDA_LAUNCH_BLOCKING=1 finds it. If the driver or the GPU "
                f"does not suit this build: {_HOW_TO_BUILD}"
            ) from None
