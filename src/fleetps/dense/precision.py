"""Keeps the arithmetic of a float16 or bfloat16 model's optimizer in float32, on the worker too."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fleetps import ops
from fleetps.dense.group import DenseGroup
from fleetps.util.torch_compat import divide_each_

Closure = Callable[[], Any]

_HALVES = (torch.float16, torch.bfloat16)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format)


def _swap(undo: contextlib.ExitStack, tensor: Tensor, values: Tensor) -> None:
    """Swaps through `.data`, so that the optimizer and the model still hold the same tensor."""
    undo.callback(setattr, tensor, "data", tensor.data)
    tensor.data = values


@contextlib.contextmanager
def unscaled(parameters: Iterable[nn.Parameter], scale: Tensor) -> Iterator[None]:
    """Divides the gradients. float16 ones are widened meanwhile, or small ones would vanish."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    with contextlib.ExitStack() as undo:
        for gradient in (p.grad for p in parameters if p.grad is not None):
            if gradient.dtype is torch.float16 and not gradient.is_sparse:
                wide = _widen(gradient)
                undo.callback(gradient.data.copy_, wide)
                _swap(undo, gradient, wide)
            by_device[gradient.device].append(gradient)
        for device, gradients in by_device.items():
            divide_each_(gradients, scale.to(device).reshape(()))
        yield


def step_unrounded(
    groups: list[DenseGroup],
    optimizer: Optimizer,
    step: Callable[..., Any],
    closure: Closure | None,
) -> Any:
    """Runs `step` on float32 values, gradients and state. `closure` sees the model as it was."""
    rounded = [group for group in groups if group.is_rounded]
    if not rounded:
        return step(closure) if closure else step()
    undo = contextlib.ExitStack()

    def widen() -> None:
        for group in rounded:
            flat = group.unrounded()
            undo.callback(ops.unflatten_, group.parameters, flat)  # type: ignore[arg-type]
            for parameter, values in zip(group.parameters, group.unflatten(flat), strict=True):
                _swap(undo, parameter, values)
                if parameter.grad is not None:
                    _swap(undo, parameter.grad, _widen(parameter.grad))
                state = optimizer.state.get(parameter, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.dtype in _HALVES:
                        state[name] = _widen(value)

    def narrow_closure() -> Any:
        assert closure is not None
        undo.close()
        loss = closure()
        widen()
        return loss

    with undo:
        widen()
        return step(narrow_closure) if closure else step()


def load_state_unrounded(optimizer: Optimizer) -> None:
    """Undoes, for each `load_state_dict`, torch's cast of the state to its parameter's dtype."""
    given: list[dict[str, Any]] = []

    def note(_: Optimizer, state_dict: dict[str, Any]) -> None:
        given[:] = [state_dict]

    def restore(_: Optimizer) -> None:
        saved = given.pop()
        keys, parameters = (
            itertools.chain.from_iterable(group["params"] for group in groups)
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        for key, parameter in zip(keys, parameters, strict=True):
            if parameter.dtype in _HALVES and key in saved["state"]:
                state = optimizer.state[parameter]
                state.update(_as_saved(state, saved["state"][key]))

    optimizer.register_load_state_dict_pre_hook(note)
    optimizer.register_load_state_dict_post_hook(restore, prepend=True)


def _as_saved(cast: Any, saved: Any) -> Any:
    if isinstance(cast, Tensor) and isinstance(saved, Tensor) and cast.dtype in _HALVES:
        return saved.to(cast.device, torch.float32, copy=True)
    if isinstance(cast, dict) and isinstance(saved, dict):
        return {name: _as_saved(value, saved.get(name)) for name, value in cast.items()}
    if isinstance(cast, list) and isinstance(saved, list):
        return list(map(_as_saved, cast, saved))
    return cast
