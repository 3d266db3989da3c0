"""Every use of a private name of torch, so that a new version of torch is checked in one place.

Servers never import this file.
"""

import contextlib
import copyreg
import multiprocessing
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.nn.modules.module import _global_forward_hooks_with_kwargs
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

_NOTHING = contextlib.nullcontext()

# Tensors.

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
flatten_tensors: Callable[..., Tensor] = _flatten_dense_tensors
divide_each_: Callable[[list[Tensor], Tensor], object] = torch._foreach_div_
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor  # Autograd's zeros have no memory.
is_functorch_tensor: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
without_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The row numbers and the values of a sparse gradient, which need not be coalesced."""
    return gradient._indices()[0], gradient._values()


# GPUs.


def on_gpu(index: int) -> contextlib.AbstractContextManager[object]:
    """`torch.cuda.device`, without its checks of the argument."""
    return torch.cuda._DeviceGuard(index)


def current_raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


# Autograd.

running_node: Callable[[], Any] = torch._C._current_autograd_node
backward_id: Callable[[], int] = torch._C._current_graph_task_id  # It is -1 outside backward.
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def call_after_backward(function: Callable[[], None]) -> None:
    """The running backward pass holds `function` until it ends, and calls it if it succeeds."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def renew_gradient_node(parameter: nn.Parameter) -> None:
    """Gives later graphs a new node for the parameter. torch does that when its dtype changes."""
    values = parameter.data
    parameter.data = torch.empty(0, dtype=torch.float64, device="cpu")
    parameter.data = values


def span(name: str) -> contextlib.AbstractContextManager[object]:
    """A range for `torch.profiler`, which costs next to nothing while nobody records."""
    return torch.profiler.record_function(name) if is_profiling() else _NOTHING


# Modules. The first two also take a module whose `__init__` has not finished.


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    buffers = module.named_buffers(recurse=False)
    return [(name, b) for name, b in buffers if name not in module._non_persistent_buffers_set]


def state_without_parameters(module: nn.Module) -> dict[str, Any]:
    return vars(module) | {"_parameters": {}}


def reduce_as(kind: type, state: dict[str, Any]) -> tuple[Any, ...]:
    """A result for `__reduce_ex__` that makes the copy an instance of `kind`."""
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]


def remove_global_forward_hook(handle: RemovableHandle) -> None:
    handle.remove()
    _global_forward_hooks_with_kwargs.pop(handle.id, None)  # `remove` leaves this entry behind.


def is_importing_main() -> bool:
    """Whether this is a spawned child that is importing its parent's script again."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


# Optimizers.


class OptimizerBase(Optimizer):
    _step_supports_amp_scaling = True  # GradScaler then calls `step` even when it would skip it.


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def share_hooks(source: Optimizer, target: Optimizer, call: str) -> None:
    """Has both optimizers use one set of hooks around `call`, which is a method's name."""
    for hooks in (f"_optimizer_{call}_pre_hooks", f"_optimizer_{call}_post_hooks"):
        setattr(target, hooks, getattr(source, hooks))


def mark_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns unless it sees that its optimizer has stepped."""
    vars(optimizer)["_opt_called"] = True


def mark_scheduled(step: Callable[..., Any]) -> None:
    """A scheduler warns unless it finds its mark on its optimizer's `step`."""
    vars(step)["_wrapped_by_lr_sched"] = True
