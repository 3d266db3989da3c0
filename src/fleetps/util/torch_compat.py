"""Every use of a private name of torch, so that a new version of torch is checked in one place.

Servers never import this file.
"""

import contextlib
import copyreg
import multiprocessing
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.modules.module import _global_forward_hooks_with_kwargs
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

_NOTHING = contextlib.nullcontext()
_MODULE_CALL = nn.Module.__call__.__code__

# Tensors.

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
flatten_tensors: Callable[..., Tensor] = _flatten_dense_tensors
divide_each_: Callable[[list[Tensor], Tensor], object] = torch._foreach_div_
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor  # Autograd's zeros have no memory.
is_functorch_tensor: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
without_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def split_apart(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """As `split`, but autograd takes the parts for separate tensors, which may change in place."""
    return tensor.unsafe_split_with_sizes(sizes)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether it is inside `vmap`, or the older one that `is_grads_batched` uses."""
    return is_functorch_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)


def sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The row numbers and the values of a sparse gradient, which need not be coalesced."""
    return gradient._indices()[0], gradient._values()


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """Returns `values` as a jagged tensor with the same offsets, as torch's embedding does."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        jagged._ragged_idx,
        jagged._maybe_min_seqlen,
        jagged._maybe_max_seqlen,
    )


# Subclasses of tensors.

without_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
with_subclasses: Callable[[], Any] = vars(torch._C)["_EnableTorchFunction"]
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_memory: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]
to_copy_op = torch.ops.aten._to_copy
# These are the operations on lists of gradients that clipping, GradScaler and `zero_grad` use.
LIST_OPS = {
    torch.ops.aten._foreach_norm: "norm",
    torch.ops.aten._foreach_mul_: "scale",
    torch.ops.aten._foreach_div_: "scale",
    torch.ops.aten._foreach_clamp_min_: "clamp_min",
    torch.ops.aten._foreach_clamp_max_: "clamp_max",
    torch.ops.aten._foreach_zero_: "zero",
    torch.ops.aten._amp_foreach_non_finite_check_and_unscale_: "unscale",
}


def make_wrapper(kind: type[Tensor], shape: Sequence[int], like: Tensor) -> Any:
    """Returns a tensor with no memory, all of whose operations go to `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def alias_grad(kind: type[Tensor]) -> None:
    """Has `_grad`, which A3C's scripts assign, follow the class's own `grad`."""
    cast(Any, kind)._grad = vars(kind)["grad"]


def allow_in_list_ops(kind: type[Tensor]) -> None:
    """Otherwise one such gradient would have clipping launch kernels for each of the others."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yields the arguments that an aten operation changes in place."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(
                args[position] if position < len(args) else kwargs[argument.name]
            )


def is_transforming() -> bool:
    """Whether the caller runs under `torch.func` or `torch.export`."""
    return torch._C._are_functorch_transforms_active() or torch.compiler.is_exporting()


def is_read_for_a_fake_tensor() -> bool:
    """Whether the caller is a `.grad` property that `torch.compile` or `torch.export` reads.

    They copy the gradient to a stand-in of the parameter, which insists on the parameter's shape.
    """
    return sys._getframe(2).f_code.co_name == "safe_grad"


def is_called_to_make_a_parameter() -> bool:
    """Whether the caller is a `detach` that `nn.Parameter` calls, and that must keep the class."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def is_captured() -> bool:
    """Whether torch is recording the caller's operations, and so cannot wait for a server."""
    return is_transforming() or torch.jit.is_tracing() or torch.compiler.is_compiling()


@contextlib.contextmanager
def without_transforms() -> Iterator[None]:
    """Lets fleetps compute with real tensors, whatever is tracing or transforming its caller."""
    if not (is_transforming() or count_dispatch_modes()):
        yield
        return
    functorch, dispatch = torch._functorch.pyfunctorch, torch.utils._python_dispatch
    with functorch.temporarily_clear_interpreter_stack(), dispatch._disable_current_modes():
        yield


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


is_graph_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_plain_backward() -> bool:
    """Whether the running pass is a `backward()` that was given no inputs, and makes no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def is_autograd_bypassed() -> bool:
    """It is under inference mode, and inside `torch.tensor` or a custom operator."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch.is_inference_mode_enabled() or torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def call_after_backward(function: Callable[[], None]) -> None:
    """The running backward pass holds `function` until it ends, and calls it if it succeeds."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_gradient_observed(parameter: Tensor, node: Node) -> bool:
    """Whether the running backward pass shows this gradient to a hook or to `autograd.grad`."""
    with without_subclasses():
        if parameter._backward_hooks:
            return True
    if torch.autograd._is_checkpoint_valid():  # It is a `backward()` that was given no inputs.
        return False
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch refuses to answer for just the inputs of `autograd.grad`.
        return True
    return False


def is_saved_for_backward(parameter: Tensor) -> bool:
    """Whether a graph or a view holds it, besides Python and its own gradient's node."""
    with torch.inference_mode(False):
        edge = get_gradient_edge(parameter) if parameter.requires_grad else None
    return bool(cast(Any, parameter)._use_count() > 1 + (edge is not None))


def keeping_versions(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[object]:
    """Hides from autograd that the block changes the tensors."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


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


def before_load(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """`register_load_state_dict_pre_hook`, which a TorchScript module refuses but does run."""
    return nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)  # type: ignore[no-any-return]


def remove_global_forward_hook(handle: RemovableHandle) -> None:
    handle.remove()
    _global_forward_hooks_with_kwargs.pop(handle.id, None)  # `remove` leaves this entry behind.


class ModuleCall(NamedTuple):
    module: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # The positional and the keyword arguments.
    notes: Any  # What is stored here under a name of fleetps's own is freed when the call returns.


def outermost_module_call() -> ModuleCall | None:
    """Finds it on this thread's stack. A hook would go along into every copy of the model."""
    frame: Any = sys._getframe(1)
    outermost = None
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return None
    names = outermost.f_locals
    return ModuleCall(names["self"], (names["args"], names["kwargs"]), names)


def threads_in_methods(modules: Collection[int]) -> set[int]:
    """The threads that run a method of a module whose `id` is given."""
    frames = sys._current_frames().items()
    return {thread for thread, frame in frames if next(_methods(frame, modules), None)}


def is_in_outer_method(hooked: nn.Module, modules: Collection[int]) -> bool:
    """Whether a hook's thread runs such a method, besides torch's own call of `hooked`."""
    return any(
        module is not hooked or code.co_filename != _MODULE_CALL.co_filename
        for module, code in _methods(sys._getframe(1), modules)
    )


def _methods(frame: Any, modules: Collection[int]) -> Iterator[tuple[nn.Module, Any]]:
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and id(owner := frame.f_locals.get("self")) in modules:
            yield owner, frame.f_code
        frame = frame.f_back


def default_store() -> "torch.distributed.Store":
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_importing_main() -> bool:
    """Whether this is a spawned child that is importing its parent's script again."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


# Optimizers.


class OptimizerBase(Optimizer):
    _step_supports_amp_scaling = True  # GradScaler then calls `step` even when it would skip it.


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper, such as Accelerate's, that does not call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def run_step(
    optimizer: Optimizer, step: Callable[..., Any], is_outer: bool, args: Any, kwargs: Any
) -> Any:
    """Runs `step` between the hooks. Global ones are left to an inner optimizer that steps too."""
    pre, post = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    global_pre, global_post = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    args = optimizer, *args
    with span(f"Optimizer.step#{type(optimizer).__name__}.step"):
        for hook in (*({} if is_outer else global_pre).values(), *pre.values()):
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        optimizer._optimizer_step_code()  # The profiler looks for this call.
        for post_hook in (*post.values(), *({} if is_outer else global_post).values()):
            post_hook(optimizer, args, kwargs)
    return result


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
