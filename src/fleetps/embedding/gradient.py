"""A sparse table's gradient, kept where `clip_grad_norm_` and `GradScaler` look for it.

Both see only dense `.grad`s of parameters. So a table has a placeholder parameter, whose `.grad`
is the `[distinct ids, dim]` sum over the step's lookups. A lookup's backward leaves its part here
and gives autograd nothing. Autograd still visits the placeholder, once, after the last lookup, and
that is when the parts are summed. `torch.autograd.grad` does not visit it, and so changes nothing.

Ids and positions are on the host. The sum is on the placeholder's device, and always float32.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from fleetps import ops
from fleetps.embedding.source import RoutedIds, RowSource
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.util.torch_compat import backward_id, call_after_backward, sparse_rows, version_of


class Part(NamedTuple):
    """One contribution: `add(sums, p)` adds it, given where each of its ids lies in `sums`."""

    ids: Tensor
    positions: Tensor  # These index `ids`, and -1 is padding.
    counts: list[int] | None  # It is given if `ids` are routed, and every one of them takes part.
    add: Callable[[Tensor, Tensor], None]
    on_gpu: transfer.CrossStream | None = None  # It covers what `add` reads on a GPU.
    uploaded: Tensor | None = None  # `positions`, if the forward pass left them on a GPU.


def _whole(ids: Tensor, values: Tensor) -> Part:
    def add(sums: Tensor, at: Tensor) -> None:
        ops.add_gathered_(sums, values.to(sums), at)

    return Part(ids, torch.arange(len(ids), dtype=torch.int32, device="cpu"), None, add)


def _sparse(gradient: Tensor) -> Part:
    ids, values = sparse_rows(gradient)
    return _whole(transfer.to_host(ids), values)


class _Pass(dict["RowGradient", list[Part]]):
    """The parts of one backward pass that are not summed yet. Only the pass keeps it alive."""

    def __call__(self) -> None:
        self.clear()


# By the id of the pass. Threads run several at once, and activation checkpointing nests them.
_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()
_NO_PASS = _Pass()
_adding_a_pass = threading.RLock()


class RowGradient:
    def __init__(self, placeholder: nn.Parameter, label: str, source: RowSource) -> None:
        self._placeholder, self._label, self._source = placeholder, label, source
        # A loss from before the rewrite gives torch's sparse gradients, until the first step.
        self._accepts_sparse = False
        self._hook: tuple[Node, RemovableHandle] | None = None
        self._sums: Tensor | None = None
        self._routed = RoutedIds(torch.empty(0, dtype=torch.int64, device="cpu"), [])
        self._version = 0
        self._lock = threading.RLock()  # Threads may run backward passes while another steps.

    def watch(self, node: Node | None) -> None:
        """Hooks the placeholder's node, which lives only while it is held. A cast replaces it."""
        if node is not None and (self._hook is None or self._hook[0] is not node):
            owner = weakref.proxy(self)  # A cycle through a C++ node would never be collected.
            self._hook = node, node.register_prehook(lambda gradients: owner._visit(gradients[0]))

    def unwatch(self) -> None:
        if self._hook:
            self._hook[1].remove()
        self._hook = self._placeholder.grad = None

    def stash(self, part: Part) -> None:
        """Keeps a lookup's part until autograd visits the placeholder, or the pass ends."""
        with _adding_a_pass:
            if (parts := _passes.get(backward_id())) is None:
                parts = _passes[backward_id()] = _Pass()
                call_after_backward(parts)
        parts.setdefault(self, []).append(part)

    def take(self, clears: bool) -> tuple[RoutedIds, Tensor] | None:
        """Returns the gradient for a step to push, if the table has one.

        If it `clears`, what another thread's backward adds afterwards is left for the next step.
        A sum on a GPU is not waited for: bring it to the host, and pass it to `unless_cleared`.
        """
        with self._lock:
            gradient = self._placeholder.grad
            if gradient is not None and not self._is_ready(gradient):
                self._publish(self._held())
            self._accepts_sparse = False
            if clears:
                self._placeholder.grad = None
            return None if gradient is None or self._sums is None else (self._routed, self._sums)

    def unless_cleared(self, routed: RoutedIds, sums: Tensor) -> tuple[RoutedIds, Tensor]:
        if self._is_current(sums):
            return routed, sums
        return RoutedIds(routed.ids[:0], [0] * len(routed.counts)), sums[:0]

    def absorb(self) -> None:
        """Takes over the sparse gradients, computed or still to come, of earlier lookups."""
        self._accepts_sparse, weight = True, self._placeholder
        if weight.grad is not None:
            self._publish(self._held())
        if weight.requires_grad:
            self.watch(get_gradient_edge(weight).node)

    def _visit(self, gradient: Tensor | None) -> tuple[None]:
        parts = _passes.get(backward_id(), _NO_PASS).pop(self, [])
        if gradient is not None:
            parts.append(self._foreign(gradient.detach()))
        if parts:
            with self._lock:
                self._publish(self._held() + parts)
        return (None,)

    def _foreign(self, gradient: Tensor) -> Part:
        if gradient.is_sparse and self._accepts_sparse:
            return _sparse(gradient)
        if gradient.is_sparse:
            raise FleetError(
                f"{self._label} got a sparse gradient from a lookup that read the local copy "
                "of its rows: F.embedding on the weight, or a loss from before wrapping that came "
                "after the first step. Call the module, after distributed_optimizer."
            )
        raise FleetError(
            f"{self._label} got a dense gradient. Its rows live on the servers, so the loss "
            "cannot read the parameter itself, as a tied output layer or an L2 term does. Use "
            "weight_decay, or train a dense nn.Embedding(sparse=False)."
        )

    def _is_ours(self, gradient: Tensor) -> bool:
        return gradient is self._sums

    def _is_ready(self, gradient: Tensor) -> bool:
        if not (self._is_ours(gradient) and gradient.dtype is torch.float32):
            return False
        return not gradient.is_cpu or self._is_current(gradient)

    def _is_current(self, sums: Tensor) -> bool:
        """It is False once `zero_grad(set_to_none=False)` has cleared the sums of past ids."""
        if sums.shape[0] != self._routed.ids.shape[0]:
            raise FleetError(f"the .grad of {self._label} was resized. Change it in place.")
        is_untouched = self._sums is not None and version_of(self._sums) == self._version
        return is_untouched or bool((sums.is_cpu and sums[:1].any()) or sums.any())

    def _held(self) -> list[Part]:
        """What earlier backward passes have accumulated."""
        gradient = self._placeholder.grad
        if gradient is None:
            return []
        if not self._is_ours(gradient):
            return [self._foreign(gradient)]
        return [_whole(self._routed.ids, gradient)] if self._is_current(gradient) else []

    def _publish(self, parts: list[Part]) -> None:
        if len(parts) == 1 and parts[0].counts is not None:
            routed, places = RoutedIds(parts[0].ids, parts[0].counts), [parts[0].positions]
        else:
            routed, places = self._merge(parts)
        placeholder = self._placeholder
        sums = placeholder.new_zeros((routed.ids.shape[0], self._source.dim), dtype=torch.float32)
        for part, positions in zip(parts, places, strict=True):
            if part.on_gpu:
                part.on_gpu.take()
            if part.uploaded is not None and positions is part.positions:
                positions = part.uploaded
            elif not sums.is_cpu:
                positions = transfer.to_device(positions, sums.device)
            part.add(sums, positions)
        # torch checks a gradient's shape and dtype when `.grad` is set, but not when `.data` is.
        placeholder.grad = self._sums = placeholder.new_empty_strided(placeholder.shape, (0, 0))
        self._sums.data = sums
        self._routed, self._version = routed, version_of(self._sums)

    def _merge(self, parts: list[Part]) -> tuple[RoutedIds, list[Tensor]]:
        """The ids that the parts touch, and each part's positions among them."""
        masks = [part.positions >= 0 for part in parts]
        touched = [
            part.ids.index_select(0, part.positions.masked_select(mask))
            for part, mask in zip(parts, masks, strict=True)
        ]
        everything = torch.cat([self._routed.ids[:0], *touched])
        unique = ops.Unique(everything, self._source.shard_count)
        places = unique.positions.split([len(ids) for ids in touched]) if parts else ()
        return RoutedIds(unique.ids, unique.counts), [
            part.positions.masked_scatter(mask, place)
            for part, mask, place in zip(parts, masks, places, strict=True)
        ]
