"""One kernel and one autograd node for a batch's lookups in several tables.

The first lookup gathers the rows for all that are expected, and the others only take theirs. The
node must behave as a node for each lookup would. So it is not used where a script could tell the
difference, and a lookup that gets no gradient gives its table none.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fleetps import ops
from fleetps.embedding import gradient
from fleetps.embedding.gradient import Summed
from fleetps.embedding.source import RoutedIds
from fleetps.embedding.table import Table
from fleetps.ops import transfer
from fleetps.util import torch_compat
from fleetps.util.torch_compat import split_apart, without_subclasses


class Layout:
    """Where each table's ids and each lookup's positions lie. A graph keeps it, but no rows."""

    def __init__(self, unique: ops.UniqueByTable) -> None:
        self.sizes, self.lookup_counts = unique.sizes, unique.lookup_counts
        self._ids, self._positions = unique.array, unique.positions
        self._counts: list[list[int]] = unique.counts.tolist()
        self.row_counts = list(map(sum, self._counts))

    @functools.cached_property
    def routed(self) -> list[RoutedIds]:
        ids = torch.from_numpy(self._ids)
        each = [ids] if len(self._counts) == 1 else split_apart(ids, self.row_counts)
        return list(map(RoutedIds, each, self._counts))

    @functools.cached_property
    def row_starts(self) -> list[int]:
        return list(itertools.accumulate(self.row_counts, initial=0))

    @functools.cached_property
    def _lookup_starts(self) -> list[int]:
        return list(itertools.accumulate(self.sizes, initial=0))

    def positions(self, lookups: list[int] | None = None) -> Tensor:
        """Returns those of the lookups, or of all, among the rows of all tables."""
        positions, starts = torch.from_numpy(self._positions), self._lookup_starts
        if lookups is None or len(lookups) == len(self.sizes):
            return positions
        return torch.cat([positions[starts[n] : starts[n + 1]] for n in lookups])

    def own_positions(self, table: int, lookup: int, shape: Sequence[int]) -> Tensor:
        """Returns those of one lookup, among the rows of its own table."""
        positions = self._positions
        if len(self.sizes) > 1:
            start, stop = self._lookup_starts[lookup : lookup + 2]
            positions = positions[start:stop] - self.row_starts[table]
        return torch.from_numpy(positions.reshape(shape))


class JointGather:
    """Holds the gathered rows of each lookup until that lookup takes them."""

    def __init__(
        self, layout: Layout, tables: list[Table], rows: Tensor, on_device: Tensor
    ) -> None:
        self._rows, self._device = rows, on_device.device
        self._context = self._current_context()
        self._backward = _Backward(layout, tables)
        with without_subclasses():
            placeholders = [table.placeholder for table in tables]
            outputs = _GatherAll.apply(self._backward, on_device, *placeholders)
        self._outputs: dict[int, Tensor] = dict(enumerate(outputs))
        if node := next(filter(None, (out.grad_fn for out in outputs)), None):
            for table, (edge, _) in zip(tables, node.next_functions[1:], strict=True):
                table.gradient.watch(edge)

    @staticmethod
    def is_possible() -> bool:
        """Activation checkpointing repeats a part of the model, and needs the same operations."""
        return not (torch_compat.count_dispatch_modes() or torch_compat.has_saved_tensor_hooks())

    @staticmethod
    def accepts(tables: list[Table]) -> bool:
        """A hook would also run in a backward pass that reaches only the other tables."""
        with without_subclasses():
            placeholders = [table.placeholder for table in tables]
            if any(map(torch_compat.has_gradient_hooks, placeholders)):
                return False
            return len({placeholder.device for placeholder in placeholders}) == 1

    def take(self, lookup: int, rows: Tensor) -> Tensor | None:
        """Returns None if they were taken, or are not what a gather of `rows` would give now."""
        is_current = rows is self._rows and self._context == self._current_context()
        if not is_current or self._backward.has_run:
            return None
        if (out := self._outputs.pop(lookup, None)) is not None:
            self._backward.awaited.add(lookup)
        return out

    def _current_context(self) -> tuple[object, ...]:
        stream = None if self._device.type == "cpu" else transfer.current_stream(self._device)
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream


class _Backward:
    """What the node needs. Saved tensors would be freed by a pass through only some lookups."""

    def __init__(self, layout: Layout, tables: list[Table]) -> None:
        self.layout: Layout | None = layout
        self.tables = tables
        self.uploaded: Tensor | None = None  # All positions, if they are on a GPU.
        self.awaited: set[int] = set()  # These lookups were taken, and their graph is not freed.
        self.has_run = False

    def __call__(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Gives each table its lookups' gradients. Returns what autograd is to be told of each."""
        layout, uploaded, self.has_run = self.layout, self.uploaded, True
        given = {n: each for n, each in enumerate(gradients) if each is not None}
        results: list[Tensor | None] = [None] * len(self.tables)
        if not given:
            return results
        if layout is None or not self.awaited.issuperset(given):
            raise RuntimeError(
                "Trying to backward through the graph a second time, but the ids of its lookups "
                "have been freed. Pass retain_graph=True to the first backward."
            )
        if not torch_compat.is_graph_retained():
            self.awaited.difference_update(given)
            if not self.awaited:
                self.layout = self.uploaded = None
        whole, whole_lookups, first = list[int](), list[int](), 0
        is_plain, has_all = torch_compat.is_plain_backward(), len(given) == len(gradients)
        with without_subclasses():
            for number, count in enumerate(layout.lookup_counts):
                table = self.tables[number]
                lookups, first = range(first, first + count), first + count
                is_whole = has_all or all(n in given for n in lookups)
                if is_plain and is_whole and table.gradient.is_unobserved():
                    whole.append(number)
                    whole_lookups += lookups
                    continue
                for n in filter(given.__contains__, lookups):
                    positions = layout.own_positions(number, n, [layout.sizes[n]])
                    part = gradient.gathered_part(*layout.routed[number], positions, given[n])
                    part = part if count == 1 else part._replace(counts=None)
                    shown, held = table.gradient.deliver(part, given[n]), results[number]
                    results[number] = shown if held is None or shown is None else held + shown
        if whole:
            rows = torch.cat([given[n] for n in whole_lookups])
            if uploaded is None or len(whole_lookups) < len(gradients):
                uploaded = transfer.to_device(layout.positions(whole_lookups), rows.device)
            self._deliver_sums(layout, whole, rows, uploaded)
        return results

    def _deliver_sums(self, layout: Layout, whole: list[int], rows: Tensor, at: Tensor) -> None:
        sums = rows.new_zeros(layout.row_starts[-1], rows.shape[1])
        ops.add_gathered_(sums, rows, at)
        on_gpu = None if sums.is_cpu else transfer.CrossStream(sums)
        each, routed = split_apart(sums, layout.row_counts), layout.routed
        parts = gradient.running_pass()
        for n in whole:
            parts[self.tables[n].gradient].append(Summed(routed[n], each[n], on_gpu))


class _GatherAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, rows: Tensor, *placeholders: Tensor) -> Any:
        layout = backward.layout
        assert layout is not None
        positions = layout.positions()
        if not rows.is_cpu:
            backward.uploaded = positions = transfer.to_device(positions, rows.device)
        outputs = split_apart(ops.gather(rows, positions), layout.sizes)
        ctx.run_backward = backward
        ctx.set_materialize_grads(False)
        if not all(is_trained := ctx.needs_input_grad[2:]):
            each = map(itertools.repeat, is_trained, layout.lookup_counts)
            pairs = zip(outputs, itertools.chain.from_iterable(each), strict=True)
            ctx.mark_non_differentiable(*(out for out, trained in pairs if not trained))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run_backward(gradients)
