"""`fleetps doctor`: what is installed, and whether the CUDA kernels give the CPU's results."""

import importlib.metadata
import platform

import torch
import zmq

import fleetps
from fleetps import _native
from fleetps.cli import kernel_checks
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.util import cuda_module

_WITHOUT_KERNELS = "  Models and the sampler use plain torch ops. A server cannot use a GPU."


def run() -> int:
    """Prints a report, and returns the exit status. Having no GPU is no failure."""
    _say("fleetps", fleetps.__version__)
    _say("Python", f"{platform.python_version()}, {platform.system()} {platform.machine()}")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    _say("torch", f"{torch.__version__}, built with {build}")
    for package in ("numpy", "msgpack", "pyzmq"):
        _say(package, importlib.metadata.version(package))
    _say("libzmq", zmq.zmq_version())
    _say("vector path", _native.cpu_path())
    return 0 if _check_gpus() else 1


def _say(subject: str, text: str) -> None:
    print(f"{subject + ':':<14}{text}", flush=True)


def _torch_gpus() -> int:
    module = torch.get_device_module(transfer.GPU)
    return int(module.device_count()) if module.is_available() else 0


def _check_gpus() -> bool:
    seen = _torch_gpus()
    try:
        module = cuda_module.load("torch sees a GPU" if seen else "only a GPU needs it")
    except ConfigurationError as error:
        _say("CUDA module", f"not built ({error})")
        if seen:
            print(_WITHOUT_KERNELS)
        return not seen
    _say("CUDA module", f"built with {cuda_module.name_version(module)}")
    try:
        count = module.count_devices()
    except RuntimeError as error:
        if seen:
            _say(
                "GPUs",
                f"torch sees {seen}, but the module none: {error}. {cuda_module.HOW_TO_BUILD}",
            )
            print(_WITHOUT_KERNELS)
        else:
            _say("GPUs", f"none, so no CUDA kernel was run ({error})")
        return not seen
    is_well = True
    for index in range(count):
        _say(f"cuda:{index}", module.describe_device(index))
        if index >= seen:
            print("  torch does not see it, so only a server can use it")
        checks = kernel_checks.SERVER | (kernel_checks.WORKER if index < seen else {})
        for name, check in checks.items():
            try:
                check(index)
                print(f"  ok      {name}", flush=True)
            except Exception as error:  # Whatever it is, it is the finding.
                print(f"  FAILED  {name}: {type(error).__name__}: {error}", flush=True)
                is_well = False
    return is_well
