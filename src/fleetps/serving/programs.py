"""A served table's lookups in plain torch operations, for `torch.export` and so for ONNX.

ONNX has no sorted search and exports `embedding_bag` badly, so neither is used. Ids are found in a
tree of sorted keys, with one gather and one comparison for each of its levels.
"""

import contextvars
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fleetps.embedding.lookup import Bags
from fleetps.embedding.named import TableModule
from fleetps.errors import ConfigurationError
from fleetps.formats.row_dtypes import split_int8
from fleetps.protocol.specs import Numbers
from fleetps.serving.mapped_table import MappedRows
from fleetps.serving.overlay import ServedRows
from fleetps.util import machine
from fleetps.util.text import name_bytes
from fleetps.util.torch_compat import without_transforms

MAX_ONNX_BYTES = 2**31 - 1  # This is protobuf's limit for one message.
_FANOUT = 32
_LAST_ID = 2**63 - 1
_COPIES = 4  # Building and saving a program takes about so many times its tables' bytes.

# While a `RowsAsInputs` runs, this has the name and the given outputs of modules, by their `id`.
_given: contextvars.ContextVar[dict[int, tuple[str, Iterator[Tensor]]] | None]
_given = contextvars.ContextVar("given", default=None)
# The lookups of one table share their constants, for as long as a program holds those.
_constants: "weakref.WeakKeyDictionary[ServedRows, list[weakref.ref[Tensor]]]"
_constants = weakref.WeakKeyDictionary()


class RowsAsInputs(nn.Module):
    """A loaded model that is given its tables' outputs, so that a program can leave them out.

        dense = fleetps.RowsAsInputs(model)
        program = torch.export.export(dense, ({"users": model.users(ids)}, ids))

    `rows` maps the names of embedding modules, as `named_modules()` has them, to what they would
    return: a tensor, or a list with one for each call. The other arguments are the model's own.
    Tables that `rows` does not name are looked up as usual.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(
        self, rows: Mapping[str, Tensor | Sequence[Tensor]], *args: Any, **kwargs: Any
    ) -> Any:
        modules, given = dict(self.model.named_modules(remove_duplicate=False)), {}
        for name, outputs in rows.items():
            module = modules.get(name)
            if not (isinstance(module, TableModule) and module._table.source.is_exported):
                names = [key for key, each in modules.items() if isinstance(each, TableModule)]
                raise ConfigurationError(
                    f"rows has {name!r:.80}, which is no embedding of a model from "
                    f"load_inference_model. Load the model, and use names among {names!r:.300}."
                )
            given[id(module)] = name, iter([outputs] if isinstance(outputs, Tensor) else outputs)
        token = _given.set(given)
        try:
            return self.model(*args, **kwargs)
        finally:
            _given.reset(token)


def takes_over(module: TableModule) -> bool:
    return torch.compiler.is_exporting() or id(module) in (_given.get() or ())


def look_up(module: TableModule, input: Tensor, bags: Bags | None) -> Tensor:
    if given := (_given.get() or {}).get(id(module)):
        if (output := next(given[1], None)) is None:
            raise ConfigurationError(
                f"the model calls {given[0]!r} more often than rows has outputs for it. Give it a "
                "list, with a tensor for each call."
            )
        return output
    label, placeholder = module._table.label, module.placeholder
    if input.is_nested or input.is_floating_point() or input.dtype is torch.bool:
        raise TypeError(f"the ids for {label} must be a plain tensor of integers in a program.")
    ids = input.to(torch.int64)
    rows = _read(module, ids.to("cpu")).to(ids.device)
    is_counted = None
    if module._padding is not None:
        is_counted = (ids != module._padding).to(torch.float32)
        rows = rows * is_counted.unsqueeze(-1)
    if bags is not None:
        rows = _pool(rows, is_counted, bags, label)
    return rows.to(placeholder.device, placeholder.dtype)


def _read(module: TableModule, ids: Tensor) -> Tensor:
    """An unknown id goes to the last row, which is zeros."""
    values, *levels = _constants_of(module)
    scales = levels.pop() if values.dtype is torch.uint8 else None
    at = torch.zeros_like(ids)
    for level in levels:
        is_below = functional.embedding(at, level) < ids.unsqueeze(-1)
        at = at * _FANOUT + is_below.to(torch.int64).sum(-1)
    is_known = functional.embedding(at, levels[-1].view(-1, 1)).squeeze(-1) == ids
    at = torch.where(is_known, at, len(values) - 1)
    rows = functional.embedding(at, values).to(torch.float32)
    if scales is None:
        return rows
    scale_and_bias = functional.embedding(at, scales)
    return rows * scale_and_bias[..., :1] + scale_and_bias[..., 1:]


def _pool(rows: Tensor, is_counted: Tensor | None, bags: Bags, label: str) -> Tensor:
    offsets, weights, mode, include_last_offset, _ = bags
    if (rows.dim(), offsets is None) not in ((3, True), (2, False)):
        raise ValueError(f"{label} takes 2-D ids with no offsets, or 1-D ids with offsets.")
    if weights is not None:
        if mode != "sum":
            raise ValueError(f"per_sample_weights for {label} need mode='sum', and not {mode!r}.")
        rows = rows * weights.to(torch.float32).unsqueeze(-1)
    if mode == "mean":  # One more column counts each bag's ids.
        ones = torch.ones_like(rows[..., 0]) if is_counted is None else is_counted
        rows = torch.cat([rows, ones.unsqueeze(-1)], -1)
    if offsets is None:
        sums = rows.sum(1)
    else:
        offsets = offsets.to(torch.int64)
        starts = offsets.new_zeros(rows.shape[0] + 1)
        bag = starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
        sums = rows.new_zeros(offsets.shape[0], rows.shape[1])
        sums = sums.scatter_add(0, bag.unsqueeze(-1).expand_as(rows), rows)
        sums = sums[:-1] if include_last_offset else sums
    return sums[:, :-1] / sums[:, -1:].clamp(min=1) if mode == "mean" else sums


def _constants_of(module: TableModule) -> list[Tensor]:
    source = module._table.source
    assert isinstance(source, MappedRows)
    rows = source.rows
    held = [tensor for each in _constants.get(rows, []) if (tensor := each()) is not None]
    _check_size(module._table.label, source)
    if not held or len(held) < len(_constants[rows]):
        with without_transforms(), torch.inference_mode(False):
            held = [torch.from_numpy(array) for array in _build(rows)]
        _constants[rows] = list(map(weakref.ref, held))
    return held


def _check_size(label: str, source: MappedRows) -> None:
    values = source.rows.file.values
    nbytes = source.num_rows() * (values.itemsize * values.shape[1] + 8)
    for is_onnx, limit in ((True, MAX_ONNX_BYTES), (False, machine.memory_bytes() // _COPIES)):
        if nbytes > limit and (not is_onnx or torch.onnx.is_in_onnx_export()):
            holder = "an ONNX tensor holds" if is_onnx else "this machine's memory allows a program"
            raise ConfigurationError(
                f"{label} takes {name_bytes(nbytes)}, and {holder} {name_bytes(limit)}. Export "
                "fleetps.RowsAsInputs(model), which leaves the lookups outside, or shrink the rows "
                "with save_inference_model's row_dtype."
            )


def _build(rows: ServedRows) -> list[Numbers]:
    """The rows in the order of their ids, the tree's levels, and for int8 the scales and biases.

    The lowest level comes last, and has the ids. Any other has the last key of each block below.
    """
    stored = rows.file.values
    blank = np.array([_LAST_ID]), np.zeros((1, stored.shape[1]), stored.dtype)
    ids, values = map(np.concatenate, zip(*rows.scan(1 << 20), blank, strict=True))
    order = ids.argsort(kind="stable")
    levels, values = [_in_blocks(ids[order])], values[order]
    while len(levels[0]) > 1:
        levels.insert(0, _in_blocks(levels[0][:, -1]))
    if values.dtype != np.uint8:
        return [values, *levels]
    codes, *scales = split_int8(values)
    return [codes.copy(), *levels, np.hstack(scales)]


def _in_blocks(keys: Numbers) -> Numbers:
    padding = np.full(-len(keys) % _FANOUT, _LAST_ID)
    return np.concatenate([keys, padding]).reshape(-1, _FANOUT)
