"""Sums the gradients of a table's lookups, without autograd ever holding a tensor of them.

A lookup's backward leaves its part here and gives autograd nothing. Autograd still visits the
table's placeholder parameter, once, after the last lookup, and that is when the parts are summed.
`fleetps.embedding.placeholder` shows the sum as the parameter's `.grad`.

Ids and positions are on the host. The sum is on the placeholder's device, and always float32.
"""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from fleetps import ops
from fleetps.embedding.source import RoutedIds, RowSource
from fleetps.embedding.sums import GradientTensor, RowSums, as_sparse, as_sums
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.util import torch_compat
from fleetps.util.torch_compat import (
    backward_id,
    call_after_backward,
    is_batched,
    without_subclasses,
)

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One contribution: `add(sums, p)` adds it, given where each of its ids lies in `sums`."""

    ids: Tensor
    positions: Tensor  # These index `ids`, and -1 is padding.
    counts: list[int] | None  # It is given if `ids` are routed, and every one of them takes part.
    add: Callable[[Tensor, Tensor], None]
    on_gpu: transfer.CrossStream | None = None  # It covers what `add` reads on a GPU.
    uploaded: Tensor | None = None  # `positions`, if the forward pass left them on a GPU.


class Summed(NamedTuple):
    """A contribution that is summed already. Whoever gets it may change its values."""

    routed: RoutedIds
    values: Tensor
    on_gpu: transfer.CrossStream | None


class Taken(NamedTuple):
    """A table's gradient as a step pushes it."""

    routed: RoutedIds
    sums: Tensor
    is_dense: bool = False  # The loss read the whole weight, so every row takes part.


def across_streams(gradient: Tensor, *more: Tensor | None) -> transfer.CrossStream | None:
    """Autograd orders streams only for the gradients that pass through it, and these do not."""
    if gradient.is_cpu:
        return None
    return transfer.CrossStream(gradient, *(t for t in more if t is not None))


def gathered_part(
    ids: Tensor,
    counts: list[int] | None,
    positions: Tensor,
    gradient: Tensor,
    uploaded: Tensor | None = None,
) -> Part:
    """The part of a lookup that is not pooled."""
    gradient = gradient.detach() if gradient.requires_grad else gradient

    def add(sums: Tensor, at: Tensor) -> None:
        ops.add_gathered_(sums, gradient, at)

    return Part(ids, positions, counts, add, across_streams(gradient, uploaded), uploaded)


def _as_part(given: Part | Summed) -> Part:
    if isinstance(given, Part):
        return given
    return _rows_part(given.routed.ids, given.values)._replace(on_gpu=given.on_gpu)


def _rows_part(ids: Tensor, values: Tensor) -> Part:
    def add(sums: Tensor, at: Tensor) -> None:
        ops.add_gathered_(sums, values.to(sums), at)

    return Part(ids, torch.arange(len(ids), dtype=torch.int32, device="cpu"), None, add)


def _sparse_part(gradient: Tensor) -> Part:
    ids, values = torch_compat.sparse_rows(gradient.detach())
    return _rows_part(transfer.to_host(ids), values)


class _Pass(defaultdict["RowGradient", list[Part | Summed]]):
    """The parts of one backward pass that are not summed yet. Only the pass keeps it alive."""

    def __call__(self) -> None:
        self.clear()


# By the id of the pass. Threads run several at once, and activation checkpointing nests them.
_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()
_NO_PASS = _Pass()
_adding_a_pass = threading.RLock()


def running_pass() -> _Pass:
    with _adding_a_pass:
        if (parts := _passes.get(backward_id())) is None:
            parts = _passes[backward_id()] = _Pass(list)
            call_after_backward(parts)
        return parts


class CostWarning:
    """Says once for a table that the script has it take a slow way."""

    def __init__(self, label: str) -> None:
        self._label, self._has_warned = label, False

    def __call__(self, cause: str, advice: str = "") -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = advice or "Norms, scaling and clipping need only the rows of the step."
            log.warning("%s is slower than it could be: %s. %s", self._label, cause, advice)


class RowGradient:
    def __init__(
        self,
        placeholder: nn.Parameter,
        label: str,
        source: RowSource,
        size: int | None = None,
        is_sparse: bool = True,
    ) -> None:
        """A stock table has a `size`, and says whether torch's gradient of it `is_sparse`."""
        self._placeholder, self._label, self._source = placeholder, label, source
        self._size, self._is_sparse = size, is_sparse
        self.warn_of_cost = CostWarning(label)
        self._hook: tuple[Node, RemovableHandle] | None = None
        self._sum: RowSums | Tensor | None = None  # A tensor is a gradient as torch has it.
        self._shown: GradientTensor | None = None
        # Whether an operation that read the weight itself has added to it, since this was reset.
        self.is_from_a_read = self._has_delivered = False
        self.pushed: Tensor | None = None  # It is shown as `.grad` to the hooks after a step.
        self._every_id: RoutedIds | None = None
        self._lock = threading.RLock()  # Threads may run backward passes while another steps.

    @property
    def exists(self) -> bool:
        return self._sum is not None

    @property
    def is_shown(self) -> bool:
        return self._sum is not None or self.pushed is not None

    def get(self) -> Tensor | None:
        """Returns the parameter's `.grad`."""
        sums, shown = self._sum, self._shown
        if not isinstance(sums, RowSums):
            return self.pushed if sums is None else sums
        if shown is None or shown.sums is not sums or shown.shape != sums.shape:
            sums.is_whole |= len(sums.values) == self._size  # The shape cannot show the order.
            self._shown = shown = GradientTensor(sums)
        return shown

    def set(self, given: Tensor | None) -> None:
        with self._lock, without_subclasses():
            if given is None:
                self._sum = self._shown = None
            elif isinstance(given, GradientTensor):
                self._sum = given.sums
            elif given.shape != self._placeholder.shape:
                held = self._sum if isinstance(self._sum, RowSums) else self._summed([])
                self._sum = as_sums(given, held)
            elif self._size is None:
                self._sum = self._summed([])
            elif given.is_sparse or given.requires_grad:
                self._sum = given
            elif self._has_every_id() and isinstance(self._sum, RowSums):
                self._sum = as_sums(given, self._sum)
            else:
                self._sum = given.detach()

    def adopt(self, given: Tensor | None) -> None:
        """Takes a gradient from before wrapping, in the form that a lookup would have given it."""
        with without_subclasses():
            is_sparse = given is not None and given.is_sparse
            self.set(given)
            if is_sparse and isinstance(self._sum, Tensor):
                self._sum = self._summed([_sparse_part(self._sum)])

    def watch(self, node: Node | None) -> None:
        """Hooks the placeholder's node, which lives only while it is held. A cast replaces it."""
        if node is not None and (self._hook is None or self._hook[0] is not node):
            owner = weakref.proxy(self)  # A cycle through a C++ node would never be collected.
            self._hook = node, node.register_prehook(lambda gradients: owner._visit(gradients[0]))

    def watch_parameter(self) -> None:
        """Also takes the gradients of operations that read a stock table's weight itself."""
        if self._placeholder.requires_grad and not torch_compat.is_autograd_bypassed():
            self.watch(get_gradient_edge(self._placeholder).node)

    def release(self) -> Tensor | None:
        """Leaves the gradient to autograd from now on. Returns it as torch would have it."""
        if self._hook:
            self._hook[1].remove()
        held, self._hook, self._sum, self._shown = self._sum, None, None, None
        return self._for_torch(held) if isinstance(held, RowSums) else held

    def is_unobserved(self) -> bool:
        """Whether a plain backward pass may leave a part in `running_pass` without `deliver`."""
        return self._hook is not None and not torch_compat.has_gradient_hooks(self._placeholder)

    def deliver(self, part: Part, rows: Tensor | None = None) -> Tensor | None:
        """Takes a lookup's part. Returns a tensor for autograd only if a script will look at it.

        `rows` has the gradient at each of the part's positions, if the lookup is not pooled.
        """
        # Under `create_graph=True`, `.grad` must have a graph too.
        is_plain = self._size is None or rows is None or not torch.is_grad_enabled()
        hook, parameter = self._hook, self._placeholder
        if hook and is_plain and not torch_compat.is_gradient_observed(parameter, hook[0]):
            running_pass()[self].append(part)
            return None
        if self._size is None:
            raise FleetError(
                f"autograd.grad asks for the gradient of {self._label}, which is no tensor of its "
                "parameter's shape. Leave that parameter out, or ask for the gradient of the "
                "looked-up rows."
            )
        with without_subclasses():
            self._has_delivered = True
            if not (torch.is_grad_enabled() or (rows is not None and is_batched(rows))):
                return self._for_torch(self._summed([part]))
            if rows is None:
                raise FleetError(
                    f"a bag of {self._label} has no second derivative. Leave out create_graph, or "
                    "look the rows up unpooled and sum them yourself."
                )
            return self._differentiable(part, rows)

    def take(self, clears: bool) -> Taken | None:
        """Returns the gradient for a step to push, if the table has one.

        If it `clears`, what another thread's backward adds afterwards is left for the next step.
        """
        with self._lock:
            held = self._sum
            if clears:
                self._sum = self._shown = None
            if isinstance(held, Tensor) and held.is_sparse:
                with without_subclasses():
                    held = self._summed([_sparse_part(held)])
            if isinstance(held, RowSums):
                routed, rows = held.gather()
                return Taken(routed, rows.float().contiguous())
            return None if held is None else self._dense(held.detach())

    def _dense(self, held: Tensor) -> Taken:
        if self._every_id is None:
            unique = ops.Unique(torch.arange(len(held), device="cpu"), self._source.span)
            self._every_id = RoutedIds(unique.ids, unique.counts)
        self.warn_of_cost(
            "its gradient is dense, as when the loss reads its .weight, so each step sends the "
            "whole table",
            "Look up only the rows that the loss needs, or keep it a dense parameter.",
        )
        ids = transfer.to_device(self._every_id.ids, held.device)
        return Taken(self._every_id, held.float().index_select(0, ids), is_dense=True)

    def _visit(self, gradient: Tensor | None) -> tuple[None]:
        parts, placeholder = _passes.get(backward_id(), _NO_PASS).pop(self, []), self._placeholder
        with without_subclasses():
            if gradient is not None and self._size is None:
                raise FleetError(
                    f"the loss reads the parameter of {self._label}, which is empty: the rows live "
                    "on the servers. Use weight_decay, or penalise the looked-up rows."
                )
            if not (placeholder.requires_grad and (parts or gradient is not None)):
                return (None,)
            if gradient is not None:
                self.is_from_a_read, self._has_delivered = not self._has_delivered, False
            with self._lock:
                if gradient is not None and gradient.requires_grad:
                    self._accumulate_with_graph(parts, gradient)
                elif gradient is not None and gradient.is_sparse:
                    self._accumulate([*parts, _sparse_part(gradient)], None)
                else:
                    self._accumulate(parts, gradient)
        return (None,)

    def _accumulate(self, parts: list[Part | Summed], dense: Tensor | None) -> None:
        """As in torch, a `.grad` that a script has kept goes on being the gradient."""
        held = self._sum
        if isinstance(held, RowSums):
            routed, rows = held.gather()
            parts = [_rows_part(routed.ids, rows), *parts]
        elif held is not None and held.is_sparse:
            parts, held = [_sparse_part(held), *parts], None
        self._sum = sums = self._summed(parts)
        if isinstance(held, Tensor):
            total = held.detach().float()
            self._sum = total if dense is None else total.add_(dense)
        elif dense is not None:
            self._sum = dense.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if isinstance(self._sum, Tensor):
            self._sum.index_add_(0, sums.device_ids(), sums.values)
        if isinstance(held, RowSums):
            held.become(as_sums(self._sum, sums) if isinstance(self._sum, Tensor) else sums)
            self._sum = held if dense is None else self._sum

    def _accumulate_with_graph(self, parts: list[Part | Summed], gradient: Tensor) -> None:
        if parts:
            self._accumulate(parts, None)
        if (held := self._sum) is not None:
            held = self._for_torch(held) if isinstance(held, RowSums) else held
            gradient = gradient + held if held.is_sparse else held + gradient
        self._sum = gradient

    def _has_every_id(self) -> bool:
        """A sparse table's `.grad` then has the weight's shape, as does what is made of it."""
        held = self._sum
        return self._is_sparse and isinstance(held, RowSums) and len(held.routed.ids) == self._size

    def _summed(self, parts: list[Part | Summed]) -> RowSums:
        summed = [part for part in parts if type(part) is Summed]
        if not parts or len(summed) < len(parts) or any(p[0] is not summed[0][0] for p in summed):
            routed, sums = self._added(list(map(_as_part, parts)))
        else:
            routed, sums, _ = summed[0]
            for part in summed:
                if part.on_gpu:
                    part.on_gpu.take()
                if part.values is not sums:
                    sums.add_(part.values)
        is_whole = not self._is_sparse
        span = self._source.span
        return RowSums(self._label, self._size, span, routed, sums, is_whole, self.warn_of_cost)

    def _added(self, parts: list[Part]) -> tuple[RoutedIds, Tensor]:
        if len(parts) == 1 and parts[0].counts is not None:
            routed, places = RoutedIds(parts[0].ids, parts[0].counts), [parts[0].positions]
        else:
            routed, places = self._merge(parts)
        shape = routed.ids.shape[0], self._source.dim
        sums = self._placeholder.new_zeros(shape, dtype=torch.float32)
        for part, positions in zip(parts, places, strict=True):
            if part.on_gpu:
                part.on_gpu.take()
            if part.uploaded is not None and positions is part.positions:
                positions = part.uploaded
            elif not sums.is_cpu:
                positions = transfer.to_device(positions, sums.device)
            part.add(sums, positions)
        return routed, sums

    def _merge(self, parts: list[Part]) -> tuple[RoutedIds, list[Tensor]]:
        """The ids that the parts touch, and each part's positions among them."""
        masks = [part.positions >= 0 for part in parts]
        touched = [
            part.ids.index_select(0, part.positions.masked_select(mask))
            for part, mask in zip(parts, masks, strict=True)
        ]
        everything = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *touched])
        unique = ops.Unique(everything, self._source.span)
        places = unique.positions.split([len(ids) for ids in touched]) if parts else ()
        return RoutedIds(unique.ids, unique.counts), [
            part.positions.masked_scatter(mask, place)
            for part, mask, place in zip(parts, masks, places, strict=True)
        ]

    def _for_torch(self, sums: RowSums) -> Tensor:
        gradient = as_sparse(sums) if self._is_sparse else sums.whole()
        return gradient.to(self._placeholder.dtype)

    def _differentiable(self, part: Part, rows: Tensor) -> Tensor:
        positions, weight = part.positions.reshape(-1), self._placeholder
        trained = (positions >= 0).nonzero()[:, 0]
        ids = transfer.to_device(part.ids[positions[trained].long()], rows.device)
        rows = rows.reshape(len(positions), -1)[transfer.to_device(trained, rows.device)]
        if self._is_sparse:
            rows = rows.to(weight.dtype)
            return torch.sparse_coo_tensor(ids[None], rows, weight.shape, check_invariants=False)
        return rows.new_zeros(weight.shape).index_add(0, ids, rows).to(weight.dtype)
