"""Registration of ops. A plain `Library` costs a tenth of what `custom_op` does on each call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("fleetps", "DEF")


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
        return cast(_Kernel, getattr(torch.ops.fleetps, name).default)

    return register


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
