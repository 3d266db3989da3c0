"""The CUDA module, loaded on first use. Servers use it too, so this file imports no torch."""

import functools
import importlib
from typing import Any

from fleetps.errors import ConfigurationError

HOW_TO_BUILD = (
    "Put on PATH the nvcc of a CUDA toolkit that your driver supports, then install fleetps again "
    "with `FLEETPS_CUDA=1 pip install -v --force-reinstall --no-deps --no-cache-dir`."
)


@functools.cache
def load(need: str) -> Any:
    """`need` opens the error, if there is no module."""
    try:
        return importlib.import_module("fleetps._cuda")
    except ImportError as error:
        raise ConfigurationError(
            f"{need}, but fleetps has no CUDA module ({error}): nvcc was missing, failed or was "
            f"turned off when it was installed. {HOW_TO_BUILD}"
        ) from None


def name_version(module: Any) -> str:
    major, minor = divmod(module.RUNTIME_VERSION // 10, 100)
    return f"CUDA {major}.{minor}"
