"""Registration of ops. A plain `Library` costs a tenth of what `custom_op` does on each call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fleetps.util.torch_compat import count_dispatch_modes, is_profiling

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("fleetps", "DEF")
_CPU_KERNELS: dict[object, Callable[..., Any]] = {}


def op(
    schema: str,
    fake: Callable[..., Any],
    devices: tuple[str, ...] = ("CPU",),
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[_Kernel], _Kernel]:
    """Registers a kernel, and stands in for it with the op, which has the same signature."""

    def register(kernel: _Kernel) -> _Kernel:
        name = _LIBRARY.define(schema, tags=tags)
        for device in devices:
            _LIBRARY.impl(name, kernel, device)
        torch.library.register_fake(f"fleetps::{name}", fake, lib=_LIBRARY)
        _CPU_KERNELS[registered := getattr(torch.ops.fleetps, name).default] = kernel
        return cast(_Kernel, registered)

    return register


def direct(registered: _Kernel) -> _Kernel:
    """For an op of every step: on the CPU it calls the kernel itself, unless it is being watched.

    A way through the dispatcher and back into Python costs more than a small kernel does.
    """
    kernel = _CPU_KERNELS[registered]

    def call(*arguments: Any) -> Any:
        is_watched = torch.compiler.is_compiling() or count_dispatch_modes() or is_profiling()
        return (kernel if not is_watched and _on_cpu(arguments) else registered)(*arguments)

    return cast(_Kernel, call)


def _on_cpu(arguments: Sequence[Any]) -> bool:
    """Of every tensor: a CPU kernel would take any other address for one of its own."""
    for each in arguments:
        if not (_on_cpu(each) if type(each) is list else getattr(each, "is_cpu", True)):
            return False
    return True


def on_cuda(name: str) -> Callable[[_Kernel], _Kernel]:
    """Registers the CUDA kernel of an op that is defined already."""

    def register(kernel: _Kernel) -> _Kernel:
        _LIBRARY.impl(name, kernel, "CUDA")
        return kernel

    return register


def unknown_size() -> Any:
    """In a fake kernel: a count that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()


def plain(tensor: Tensor, name: str, dtype: torch.dtype, dims: int | None = None) -> Tensor:
    """`tensor`, laid out so that a kernel may take its address. Keep it alive during the call."""
    if tensor.dtype is not dtype or (dims is not None and tensor.dim() != dims):
        wanted = f"{dtype}" if dims is None else f"{dims}-dimensional {dtype}"
        raise ValueError(f"{name} must be {wanted}, not {tensor.dtype} {list(tensor.shape)}")
    return tensor.contiguous()
