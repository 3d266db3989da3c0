"""One step's gradients: collected from the parameters, checked whole, and routed to the shards."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fleetps import _native, ops
from fleetps.client.router import ByTable, Routed
from fleetps.dense.flat import as_arrays, join
from fleetps.dense.group import DenseGroup
from fleetps.embedding.gradient import Taken
from fleetps.embedding.table import Table, name_id
from fleetps.ops import transfer
from fleetps.protocol.messages import DensePush, RowPush
from fleetps.training.plan import Plan
from fleetps.transport.codec import Joined


@dataclass
class Gradients:
    """With nothing in it, it makes a step that only pulls."""

    dense: list[tuple[DenseGroup, bytes, Tensor | Joined]] = field(default_factory=list)
    # Each table comes with its parameter group, or with None if the values are changes to add.
    rows: list[tuple[Table, int | None, Taken]] = field(default_factory=list)
    is_update: bool = False
    dense_are_changes: bool = False
    # These two were found out while collecting. To ask a GPU again would mean another wait for it.
    is_finite: bool = False
    unedited: Collection[DenseGroup] = ()

    def find_nonfinite(self) -> str | None:
        if self.is_finite:
            return None
        for group, flags, flat in self.dense:
            values = join(flat.parts) if isinstance(flat, Joined) else flat
            if problem := group.find_nonfinite(flags, values):
                return problem
        for table, _, (routed, sums, _) in self.rows:
            if (bad := ops.first_nonfinite(sums)) is not None:
                row, column = divmod(bad, table.dim)
                where = f"{name_id(int(routed.ids[row]))}, column {column}"
                return f"{table.label} has {sums[row, column].item()} at {where}"
        return None

    def routed(self) -> tuple[list[Routed[DensePush]], list[ByTable[RowPush]]]:
        """Tables that are alike share a part."""
        dense: list[Routed[DensePush]] = []
        for group, flags, flat in self.dense:
            values, counts = group.route(flags, flat)
            number = None if self.dense_are_changes else group.group
            dense.append((DensePush(group.key, number, flags, values), counts))
        alike: dict[tuple[int | None, bool, int], list[tuple[Table, Taken]]] = defaultdict(list)
        for table, number, taken in self.rows:
            alike[number, taken.is_dense, table.dim].append((table, taken))
        return dense, [_row_push(each, *kind[:2]) for kind, each in alike.items()]


def _row_push(
    tables: list[tuple[Table, Taken]], group: int | None, is_dense: bool
) -> ByTable[RowPush]:
    routed, sums, _ = zip(*(taken for _, taken in tables), strict=True)
    each_ids, counts = zip(*routed, strict=True)
    ids = (each_ids[0] if len(tables) == 1 else torch.cat(each_ids)).numpy()
    values: Any = Joined([each.numpy().ravel() for each in sums])
    keys = [table.key for table, _ in tables]
    return RowPush(keys, list(map(sum, counts)), group, ids, values, is_dense), counts


def collect_on_host(plan: Plan, clears: bool) -> Gradients:
    gradients, arrays = Gradients(is_update=True), []
    for group in plan.dense:
        flags, tensors = group.gradients()
        gradients.dense.append((group, flags, Joined(parts := as_arrays(tensors))))
        arrays += parts
    for table, number in plan.tables.items():
        if taken := table.gradient.take(clears):
            gradients.rows.append((table, number, taken))
            arrays.append(taken.sums.numpy())
    gradients.is_finite = _native.all_finite(arrays)
    return gradients


def collect_on_gpu(
    plan: Plan, clears: bool, found_inf: Tensor | None, meanwhile: Callable[[], bool]
) -> Gradients:
    """Flattens and checks the gradients on the GPU, and brings them over with one wait.

    There is no update if `GradScaler` has set `found_inf`. Dense gradients that an optimizer on the
    worker will use are only checked, and stay where they are.
    """
    sends_dense = not (plan.steps_locally or plan.rule.runs_on_worker)
    gradients, alarms, edits = Gradients(is_update=True), [], {}
    taken: dict[torch.device, list[tuple[Table, Taken]]] = defaultdict(list)
    for table in plan.tables:
        if gradient := table.gradient.take(clears):
            taken[gradient.sums.device].append((table, gradient))
    with transfer.Download() as download:
        for group in plan.dense:
            flags, tensors = group.gradients()
            flat = torch.empty(0, dtype=torch.float32, device="cpu")
            if tensors:
                flat, is_bad = ops.flatten_checked([tensor.detach() for tensor in tensors])
                alarms.append(download(is_bad))
            gradients.dense.append((group, flags, download(flat) if sends_dense else flat))
            if sends_dense:
                edits[group] = download(group.find_edits())
        # The sums are checked here and not as they are made, since clipping comes in between.
        for entries in taken.values():
            flat, is_bad = ops.flatten_checked([each.sums for _, each in entries])
            alarms.append(download(is_bad))
            parts = download(flat).split([each.sums.numel() for _, each in entries])
            for (table, each), part in zip(entries, parts, strict=True):
                on_host = each._replace(sums=part.view(each.sums.shape))
                gradients.rows.append((table, plan.tables[table], on_host))
        found_inf = None if found_inf is None else download(found_inf)
        download.meanwhile(meanwhile)
    gradients.unedited = [group for group, flags in edits.items() if not flags.any()]
    if found_inf:
        return Gradients(unedited=gradients.unedited)
    gradients.is_finite = not any(alarm.any() for alarm in alarms)
    return gradients
