"""Finds where a NaN or an infinity was born.

Every torch call and autograd node hands the origin of a bad value on to its results. The error
comes only when one leaves a module, is the loss, or reaches a `.grad`, because code may discard
it first, as `torch.where(x > 0, x.log(), 0)` does.
"""

import contextlib
import dataclasses
import linecache
import math
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from fleetps.embedding.sums import GradientTensor
from fleetps.errors import FleetError
from fleetps.util import torch_compat
from fleetps.util.torch_compat import base_of

_OUTSIDE = "code outside the model"
_GUARD = (
    "Keep what log, sqrt and division read away from 0, write log(softmax(x)) as log_softmax(x), "
    "and use a wider dtype or a lower lr against overflow."
)
# An origin is the text of an error, with the advice on its last line.
_EARLIER = "the loss was computed before the block.\nCompute it inside."
_STALE = "a .grad was already bad, or a sum overflowed.\nCall zero_grad(), or scale the loss down."


@contextlib.contextmanager
def trace_nonfinite(model: nn.Module) -> Iterator[None]:
    """Raises a `FleetError` that says where a NaN or an infinity was born, forward or backward.

        model = torch.nn.Linear(4, 2)
        with fleetps.trace_nonfinite(model):
            model(torch.ones(4)).softmax(0).log().sum().backward()

    Put the forward pass, the loss and the backward pass in the block. A -inf in a module's output
    passes for a mask. Every operation is checked, so the block is slow.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace_nonfinite takes the model, but got a {type(model).__name__}.")
    trace = _Trace(model)
    # Global hooks, because a model's own would go along with a copy or a pickle of it.
    entering = modules.register_module_forward_pre_hook(trace.enter)
    leaving = modules.register_module_forward_hook(trace.leave, with_kwargs=True, always_call=True)
    try:
        with torch.compiler.set_stance("force_eager"), trace:
            yield
    except (ValueError, RuntimeError) as error:  # A sampler may be the first to refuse the value.
        live = [origin for tensor, origin in trace.origins.items() if _flaw(tensor)]
        if live and re.search(r"\b(nan|inf)\b", str(error), re.IGNORECASE):
            raise _error(live[-1], f"It led to the {type(error).__name__} above.") from error
        raise
    finally:
        for handle in (entering, *trace.handles):
            handle.remove()
        torch_compat.remove_global_forward_hook(leaving)


class _Flaw(NamedTuple):
    tensor: Tensor
    text: str
    is_mask: bool  # Nothing is wrong but -inf.


def _error(origin: str, consequence: str) -> FleetError:
    story, _, advice = origin.rpartition("\n")
    return FleetError(f"{story}\n{consequence}\n{advice}")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif isinstance(value, torch.distributions.Distribution):
        yield from _tensors(vars(value))
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def _flaw(tensor: Tensor) -> _Flaw | None:
    """The first NaN or +inf, or else the first -inf."""
    unreadable = tensor.is_meta or torch_compat.is_functorch_tensor(tensor)
    if unreadable or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values, indices = tensor.detach(), None
    if isinstance(values, GradientTensor):
        routed, values = values.sums.gather()
        indices = routed.ids[None]
    elif values.is_nested:
        values = torch.nested.to_padded_tensor(values, 0.0)
    elif values.layout != torch.strided:
        values = values.to_sparse().coalesce()
        values, indices = values.values(), values.indices()
    values = values.float() if values.itemsize == 1 else values  # float8 has few kernels.
    if values.isfinite().all():
        return None
    worst = ~values.isfinite() & (values != -math.inf)
    at = (worst if worst.any() else values.isinf()).nonzero()[0].tolist()
    index = at if indices is None else indices[:, at[0]].tolist() + at[1:]
    value = values[tuple(at)].item()
    return _Flaw(tensor, f"{value} at {index}" if index else f"{value}", value == -math.inf)


def _flaws(*values: Any) -> list[_Flaw]:
    return sorted(filter(None, map(_flaw, _tensors(values))), key=lambda flaw: flaw.is_mask)


def _user_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "fleetps"):
            path = frame.f_code.co_filename
            return f" at {path}:{line}\n    {linecache.getline(path, line).strip()}".rstrip()
    return ""


class _Running(threading.local):
    def __init__(self) -> None:
        self.labels = [_OUTSIDE]


class _Trace(torch.overrides.TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.origins = WeakIdKeyDictionary()
        # Nodes own their handles and origins, so that a long block keeps no old graph alive.
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hooked, self._blamed = object(), object()  # Keys in a node's metadata.
        self._latest: str | None = None  # The origin of this backward pass's last bad gradient.
        self._model, self._running = model, _Running()
        self._labels = {
            module: f"{repr(name) if name else 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        }

    def enter(self, module: nn.Module, args: Any) -> None:
        if module in self._labels:
            with torch_compat.without_torch_function():
                self._watch(args)
            self._running.labels.append(self._labels[module])

    def leave(self, module: nn.Module, *call: Any) -> None:
        if self._labels.get(module) != self._running.labels[-1]:
            return
        *inputs, output = call  # If forward raised, torch passes no kwargs, and None.
        with torch_compat.without_torch_function():
            self._watch(output)
            label = self._running.labels.pop()
            if (bad := _flaws(output)) and not bad[0].is_mask:
                read = _flaws(inputs, *module.parameters(), *module.buffers())
                # TorchScript, NumPy and a module that returns its input leave no origin.
                origin = self._origin_of(bad[0]) or self._origin(label, ".", bad[0], read)
                state = "" if origin.startswith(label) else f" {self._describe(read)[0]}"
                raise _error(origin, f"The output of {label} has {bad[0].text}.{state}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        operands = list(_tensors([args, kwargs]))
        is_data = not operands or "empty" in name  # Given or uninitialised, rather than computed.
        if is_data or name in ("__get__", "__set__") or any(map(nn.parameter.is_lazy, operands)):
            return func(*args, **kwargs)
        with torch_compat.without_torch_function():
            self._watch(operands)
            read = _flaws(operands)  # Now, since the call may overwrite them.
            if name in ("backward", "grad"):
                self._latest = None
                if bad := _flaws(args[:1]):
                    origin = self._origin_of(bad[0]) or _EARLIER
                    raise _error(origin, f"The loss has {bad[0].text}.")
        result = func(*args, **kwargs)
        with torch_compat.without_torch_function():
            if name == "grad" and self._latest and (bad := _flaws(result)):
                raise _error(self._latest, f"The result of autograd.grad has {bad[0].text}.")
            if written := list(_tensors(args[0] if name == "__setitem__" else result)):
                place = f", in {name}{_user_line()}"
                self._watch(written, f"{place}\n{self._describe(read)[0]}")
                for made in _flaws(written):
                    origin = self._origin(self._running.labels[-1], place, made, read)
                    self.origins[made.tensor] = origin
                    if made.tensor is operands[0] and (base := base_of(made.tensor)) is not None:
                        self.origins[base] = origin  # It was written through a view.
        return result

    def _origin_of(self, flaw: _Flaw) -> str | None:
        tensors = flaw.tensor, base_of(flaw.tensor)
        known = (tensor for tensor in tensors if tensor is not None and tensor in self.origins)
        return next((self.origins[tensor] for tensor in known), None)

    def _origin(self, who: str, place: str, made: _Flaw, read: list[_Flaw]) -> str:
        for flaw in read:
            if (made.is_mask or not flaw.is_mask) and (earlier := self._origin_of(flaw)):
                return earlier
        return "\n".join([f"{who} made {made.text} in forward{place}", *self._describe(read)])

    def _name(self, tensor: Tensor) -> str | None:
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        return next((repr(name) for name, weight in named if weight is tensor), None)

    def _describe(self, read: list[_Flaw]) -> tuple[str, str]:
        """What a call was given, and what to do if that makes a bad value."""
        if not read:
            return "Its input and its weights were finite.", _GUARD
        text, name = read[0].text, self._name(read[0].tensor)
        if read[0].is_mask:
            story = (self._origin_of(read[0]) or "").rpartition("\n")[0]
            state = f"{name or 'Its input'} had {text}.{story and ' Before that, '}{story}"
            return state, f"A mask must leave each row an entry, and never be multiplied. {_GUARD}"
        if name:
            state = f"Its weights were already bad: {name} has {text}."
            return state, "Load good values, and trace the step or the load that spoiled them."
        state = f"Its input was already bad: {text}."
        return state, "Check the data, or move the code that prepares it into the block."

    def _watch(self, value: Any, place: str = "") -> None:
        """Hooks the autograd nodes behind `value` that have no hook, as the running module's."""
        who = self._running.labels[-1]
        who += " or before the block" if who == _OUTSIDE and not place else ""
        nodes: list[Any] = []
        for tensor in _tensors(value):
            with contextlib.suppress(RuntimeError):  # A view edited under no_grad refuses to say.
                nodes.append(tensor.grad_fn)
        while nodes:
            if (node := nodes.pop()) is not None and self._hooked not in node.metadata:
                handle = node.register_hook(lambda *grads: self._check(who, place or ".", *grads))
                node.metadata[self._hooked] = handle
                self.handles.add(handle)
                nodes += [following for following, _ in node.next_functions]

    def _check(self, who: str, place: str, made: Any, given: Any) -> None:
        node = torch_compat.running_node()  # A hook that held it would be a cycle.
        origin, received = node.metadata.pop(self._blamed, None), _flaws(given)
        if received and not origin:
            origin = self._latest  # A reentrant checkpoint starts a graph of its own.
        # Only `.grad` shows a sparse table's gradient: its lookups give autograd None.
        if hasattr(node, "variable") and (bad := _flaws(node.variable.grad)):
            name = self._name(node.variable) or "a tensor outside the model"
            raise _error(origin or _STALE, f"The gradient of {name} has {bad[0].text}.")
        for gradient, (following, _) in zip(made, node.next_functions, strict=False):
            if following is None:
                continue
            if bad := received if gradient is None else _flaws(gradient):
                state = f"already had {received[0].text}" if received else "was finite"
                self._latest = origin or (
                    f"{who} made {bad[0].text} in backward ({node.name()}){place}\n"
                    f"The gradient that it received {state}.\n{_GUARD}"
                )
                following.metadata.setdefault(self._blamed, self._latest)
