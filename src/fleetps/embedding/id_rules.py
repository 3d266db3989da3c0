"""Finds how a lookup's ids follow from a model's inputs, by comparing their values."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fleetps.ops import transfer

Path = tuple[Hashable, ...]  # The indexes, keys and attribute names that lead to a tensor.

# The search of the inputs stops at these limits. What lies beyond them is pulled on demand.
_MAX_DEPTH, _MAX_OBJECTS, _MAX_ELEMENTS = 6, 4096, 1 << 22
_MAX_MATCHES = 8
_SCALARS = {str, bytes, int, float, bool, type(None)}
_NOT_SEARCHED = Tensor, nn.Module, type, ModuleType
_DTYPES = {
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16,
    torch.uint8, torch.bool, torch.float64, torch.float32, torch.float16, torch.bfloat16,
}  # fmt: skip


class IdRule(NamedTuple):
    """The ids are some columns of an input, cast to integers, with an offset added to each column.

    The input counts as a matrix, with a row for each entry of its first dimension, or of its second
    if it `is_transposed`. `start` and `stop` are those of a Python slice.
    """

    path: Path
    is_transposed: bool
    start: int
    stop: int | None
    offsets: tuple[int, ...]  # There are none, one for all columns, or one for each.

    def ids_of(self, input: Tensor) -> Tensor | None:
        """Returns None for an input of another form than the rule was made for."""
        if input.dim() < 1 + self.is_transposed:
            return None
        ids = input
        if self.is_transposed or self.start or self.stop is not None or self.offsets:
            ids = _as_matrix(input, self.is_transposed)[:, self.start : self.stop]
        if ids.dtype is not torch.int64:
            ids = _as_integers(ids)
        if len(self.offsets) > 1:
            fits = len(self.offsets) == ids.shape[1]
            return ids + torch.tensor(self.offsets, device="cpu") if fits else None
        return ids + self.offsets[0] if self.offsets else ids

    def preference(self) -> tuple[bool, ...]:
        """Of several rules that all explain a lookup, the least of these is the likeliest."""
        is_from_end = self.start < 0 or (self.stop or 0) < 0
        return bool(self.offsets), self.is_transposed, is_from_end, self.stop is not None


def tensors_at(inputs: object, paths: Iterable[Path]) -> dict[Path, Tensor]:
    """Returns the tensors on the host, and leaves out each path that leads to none."""
    found = {}
    for path in paths:
        value = inputs
        try:
            for name in path:
                value = _members(value)[name]
        except (LookupError, TypeError):
            continue
        if _may_hold_ids(value):
            found[path] = value
    return _on_host(found)  # type: ignore[arg-type]


class InputColumns:
    """A copy of all columns of all tensors in some inputs, in which ids can be searched for."""

    def __init__(self, inputs: object) -> None:
        tensors, room = {}, _MAX_ELEMENTS
        for path, value in _walk(inputs):
            if _may_hold_ids(value) and value.numel() <= room:
                tensors[path], room = value, room - value.numel()
        by_rows: dict[int, dict[tuple[Path, bool], Tensor]] = defaultdict(dict)
        for path, tensor in _on_host(tensors).items():
            for is_transposed in (False, True)[: tensor.dim()]:
                matrix = _as_matrix(_as_integers(tensor), is_transposed)
                by_rows[len(matrix)][path, is_transposed] = matrix
        self._by_rows = {rows: _Matrices(matrices) for rows, matrices in by_rows.items()}

    def explain(self, ids: Tensor) -> set[IdRule]:
        """Returns the rules that would give exactly these ids."""
        return {
            rule
            for rows, matrices in self._by_rows.items()
            if ids.numel() and ids.numel() % rows == 0
            for rule in matrices.explain(ids.reshape(rows, -1))
        }


class _Matrices:
    """Matrices with as many rows, side by side."""

    def __init__(self, matrices: dict[tuple[Path, bool], Tensor]) -> None:
        self._names, self._all = list(matrices), torch.cat(list(matrices.values()), 1)
        self._starts = list(
            itertools.accumulate((m.shape[1] for m in matrices.values()), initial=0)
        )
        self._sums = torch.nn.functional.pad(_checksums(self._all).cumsum(0), (1, 0))

    def explain(self, ids: Tensor) -> Iterator[IdRule]:
        rows, width = ids.shape
        is_alike = self._sums[width:] - self._sums[:-width] == _checksums(ids).sum()
        firsts = is_alike.nonzero()[:, 0]
        has_offset = self._all[0, firsts] != ids[0, 0]
        # An offset would make any row of ids match a single row of inputs.
        firsts = torch.cat([firsts[~has_offset], firsts[has_offset & (rows > 1)]])
        for first in firsts[:_MAX_MATCHES].tolist():
            number = bisect.bisect(self._starts, first) - 1
            begin, end = self._starts[number : number + 2]
            added = ids - self._all[:, first : first + width]
            if first + width > end or (added != (added[0] if rows > 1 else 0)).any():
                continue
            is_uniform = (added[0] == added[0, 0]).all()
            offsets = tuple(added[0, : 1 if is_uniform else width].tolist()) if added.any() else ()
            # If the input's width varies, only later inputs show which end to count from.
            for start in (first - begin, first - end):
                for stop in (first + width - begin, first + width - end or None):
                    yield IdRule(*self._names[number], start, stop, offsets)


def _checksums(matrix: Tensor) -> Tensor:
    """Returns a number for each column, which stays the same if a constant is added to it."""
    factors = torch.arange(1, len(matrix) + 1, device="cpu") * 0x5851F42D4C957F2D
    return ((matrix - matrix[0]) * (factors ^ (factors >> 29))[:, None]).sum(0)


def _as_matrix(tensor: Tensor, is_transposed: bool) -> Tensor:
    tensor = tensor.transpose(0, 1) if is_transposed else tensor
    return tensor if tensor.dim() == 2 else tensor.reshape(len(tensor), -1)


def _as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int64) if tensor.dtype is torch.uint64 else tensor.to(torch.int64)


def _may_hold_ids(value: Any) -> bool:
    if type(value) is not Tensor or value.dtype not in _DTYPES or value.is_nested:
        return False
    is_readable = value.is_cpu or value.device.type == transfer.GPU
    return is_readable and value.layout is torch.strided and value.dim() > 0 and value.numel() > 0


def _on_host(tensors: dict[Path, Tensor]) -> dict[Path, Tensor]:
    if all(tensor.is_cpu for tensor in tensors.values()):
        return tensors
    with transfer.Download() as download:
        return {path: download(tensor) for path, tensor in tensors.items()}


def _members(value: object) -> Any:
    """Returns what an object holds, by index, key or attribute name, and runs none of its code."""
    if type(value) in (dict, list, tuple):
        return value
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, tuple):
        return list(tuple.__iter__(value))
    if isinstance(value, list):
        return list.copy(value)
    if isinstance(value, _NOT_SEARCHED) or not type(value).__dictoffset__:
        return ()
    return object.__getattribute__(value, "__dict__")


def _walk(inputs: object) -> list[tuple[Path, Any]]:
    """Lists what the inputs hold, with the least nested first."""
    found: list[tuple[Path, Any]] = [((), inputs)]
    for path, value in found:
        if len(path) < _MAX_DEPTH and (room := _MAX_OBJECTS - len(found)):
            members = _members(value)
            named = members.items() if isinstance(members, dict) else enumerate(members)
            first = list(itertools.islice(named, room))
            found += [((*path, name), each) for name, each in first if type(each) not in _SCALARS]
    return found
