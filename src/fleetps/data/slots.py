"""The slots that a user declares, and the batches that they become."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from fleetps import _native
from fleetps.errors import ConfigurationError
from fleetps.util.env import in_range

Format = Literal["multislot", "slot:value", "value:slot", "libsvm", "parquet"]
FORMATS: tuple[Format, ...] = get_args(Format)  # Text formats are in `SlotFormat`'s order.
MAX_SLOTS = 1 << 16
MAX_DENSE_VALUES = 1 << 20  # Of one sample, over all its dense slots.
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class SparseSlot:
    """A slot of 64-bit ids: any number in a sample, or none. A batch holds it as `Bags`.

    fleetps.SparseSlot("tags")

    A `weighted` slot of a libsvm file keeps each id's value, and a batch holds `WeightedBags`.
    """

    name: str
    _: KW_ONLY
    weighted: bool = False

    def __post_init__(self) -> None:
        _check_name(self.name)


@dataclass(frozen=True)
class DenseSlot:
    """A slot of exactly `width` finite numbers. A batch holds it as float32 `[samples, width]`.

    fleetps.DenseSlot("click"), fleetps.DenseSlot("counters", 13)

    A sample that lacks the slot is an error, or gets `default` for each of its numbers.
    """

    name: str
    width: int = 1
    _: KW_ONLY
    default: float | None = None

    def __post_init__(self) -> None:
        _check_name(self.name)
        in_range(self.width, f"the width of slot {self.name!r}", 1, MAX_DENSE_VALUES)
        is_number = isinstance(self.default, Real) and abs(self.default) <= _MAX_FLOAT32
        if not (is_number or self.default is None):
            raise ConfigurationError(
                f"the default of slot {self.name!r} is {self.default!r}. Give one finite float32."
            )


class Bags(NamedTuple):
    """A sparse slot of a batch, as the arguments of an embedding bag.

    pooled = bag(*batch["tags"])
    """

    ids: Tensor  # Every sample's, end to end. int64, with the bits of the file's uint64.
    offsets: Tensor  # Where each sample's ids start.


class WeightedBags(NamedTuple):
    """The same with the bag's `per_sample_weights`, in float32."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor


Slot = SparseSlot | DenseSlot
Batch = dict[str, Any]  # A `Tensor` or `Bags` by slot: which, the user knows and a checker cannot.


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not re.fullmatch("[^ :]+", name):
        raise ConfigurationError(
            f"a slot's name is {name!r}. Use a string with no colon or space, such as 'user' or "
            "'26'."
        )


def check_slots(slots: Iterable[Slot], format: Format) -> tuple[Slot, ...]:
    example = "List them, as in [fleetps.DenseSlot('click'), fleetps.SparseSlot('user')]."
    if not isinstance(slots, Iterable) or isinstance(slots, set | frozenset):
        raise ConfigurationError(f"slots is a {type(slots).__name__}. {example}")
    slots = tuple(slots)
    if not 1 <= len(slots) <= MAX_SLOTS:
        raise ConfigurationError(f"{len(slots)} slots are declared. Declare 1 to {MAX_SLOTS}.")
    for slot in slots:
        if not isinstance(slot, Slot):
            raise ConfigurationError(f"slots holds {slot!r}, which is no slot. {example}")
    [(name, times)] = Counter(slot.name for slot in slots).most_common(1)
    if times > 1:
        raise ConfigurationError(f"slot {name!r} is declared {times} times. Declare it once.")
    if (values := sum(map(width_of, slots))) > MAX_DENSE_VALUES:
        raise ConfigurationError(
            f"the dense slots' widths add up to {values}. Declare at most {MAX_DENSE_VALUES}."
        )
    if format != "libsvm" and (weighted := _weighted(slots)):
        raise ConfigurationError(
            f"slot {weighted[0]!r} is weighted, but only libsvm has weights. Leave that out."
        )
    if format == "libsvm" and slots[0].name == "*":
        raise ConfigurationError(
            "the first slot takes a libsvm line's label, but it is '*'. Declare "
            "fleetps.DenseSlot('label') before it."
        )
    if format == "libsvm" and (wide := [slot for slot in slots[1:] if width_of(slot) > 1]):
        raise ConfigurationError(
            f"slot {wide[0].name!r} has a width over 1, but a libsvm line may list a field's "
            "features in any order. Declare it as a SparseSlot with weighted=True."
        )
    return slots


def _weighted(slots: tuple[Slot, ...]) -> list[str]:
    return [slot.name for slot in slots if isinstance(slot, SparseSlot) and slot.weighted]


def native_specs(slots: tuple[Slot, ...]) -> "list[_native.SlotSpec]":
    """A slot's weights are one more sparse slot at the end, with a name that no file can have."""
    places = {name: len(slots) + number for number, name in enumerate(_weighted(slots))}
    return [
        (slot.name, width_of(slot), getattr(slot, "default", None), places.get(slot.name, -1))
        for slot in slots
    ] + [(f"{name} weights", 0, None, -1) for name in places]


def width_of(slot: Slot) -> int:
    """0 for a sparse slot."""
    return slot.width if isinstance(slot, DenseSlot) else 0


class Collator:
    """Turns a native batch into tensors.

    They are views of two buffers, because each buffer that leaves a DataLoader's worker costs a
    segment of shared memory and a file descriptor.
    """

    def __init__(self, slots: tuple[Slot, ...]) -> None:
        self._in_order: Batch = dict.fromkeys(slot.name for slot in slots)
        self._sparse = [slot.name for slot in slots if isinstance(slot, SparseSlot)]
        self._dense = {slot.name: slot.width for slot in slots if isinstance(slot, DenseSlot)}
        self._weighted = _weighted(slots)
        # The dense slots that have had nothing but their default.
        self._unseen = {
            slot.name: slot.default
            for slot in slots
            if isinstance(slot, DenseSlot) and slot.default is not None
        }
        self.samples, self._id_counts = 0, np.zeros(len(self._sparse), np.int64)

    def empty_slots(self) -> list[str]:
        """The slots that have had no id, or only their default, in any batch."""
        counts = zip(self._sparse, self._id_counts, strict=True)
        return [name for name, ids in counts if not ids] + list(self._unseen)

    def take(self, batcher: _native.SlotBatcher) -> Batch:
        rows, integers, sizes, numbers = batcher.take()
        self.samples += rows
        self._id_counts += sizes[: len(self._sparse)]
        batch, count = self._in_order.copy(), len(sizes)
        if self._sparse:
            parts = torch.from_numpy(integers).split_with_sizes([rows] * count + sizes.tolist())
            batch.update(zip(self._sparse, map(Bags, parts[count:], parts[:count]), strict=False))
            for name, bits in zip(self._weighted, parts[count + len(self._sparse) :], strict=True):
                ids, offsets = batch[name]
                batch[name] = WeightedBags(ids, offsets, bits.view(torch.float64).float())
        dense, start = torch.from_numpy(numbers), 0
        for name, width in self._dense.items():
            batch[name] = dense.as_strided((rows, width), (width, 1), start)
            start += rows * width
        for name in [name for name, value in self._unseen.items() if (batch[name] != value).any()]:
            del self._unseen[name]
        return batch
