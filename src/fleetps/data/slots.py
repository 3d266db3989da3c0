"""The slots that a user declares, and the batches that they become."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from fleetps import _native
from fleetps.errors import ConfigurationError
from fleetps.util.env import in_range

Format = Literal["multislot", "slot:value", "value:slot"]
FORMATS: tuple[Format, ...] = get_args(Format)  # In the order of the native `SlotFormat`.
MAX_SLOTS = 1 << 16
MAX_DENSE_VALUES = 1 << 20  # Of one sample, over all its dense slots.


@dataclass(frozen=True)
class SparseSlot:
    """A slot of 64-bit ids: any number in a sample, or none. A batch holds it as `Bags`.

    fleetps.SparseSlot("tags")
    """

    name: str

    def __post_init__(self) -> None:
        _check_name(self.name)


@dataclass(frozen=True)
class DenseSlot:
    """A slot of exactly `width` finite numbers. A batch holds it as float32 `[samples, width]`.

    fleetps.DenseSlot("click"), fleetps.DenseSlot("counters", 13)
    """

    name: str
    width: int = 1

    def __post_init__(self) -> None:
        _check_name(self.name)
        in_range(self.width, f"the width of slot {self.name!r}", 1, MAX_DENSE_VALUES)


class Bags(NamedTuple):
    """A sparse slot of a batch, as the arguments of an embedding bag.

    pooled = bag(*batch["tags"])
    """

    ids: Tensor  # Every sample's, end to end. int64, with the bits of the file's uint64.
    offsets: Tensor  # Where each sample's ids start.


Slot = SparseSlot | DenseSlot
Batch = dict[str, Any]  # A `Tensor` or `Bags` by slot: which, the user knows and a checker cannot.


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not re.fullmatch("[^ :]+", name):
        raise ConfigurationError(
            f"a slot's name is {name!r}. Use a string with no colon or space, such as 'user' or "
            "'26'."
        )


def check_slots(slots: Iterable[Slot]) -> tuple[Slot, ...]:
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
    return slots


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
        self.samples, self._id_counts = 0, np.zeros(len(self._sparse), np.int64)

    def empty_slots(self) -> list[str]:
        """The sparse slots that have had no id in any batch."""
        return [name for name, ids in zip(self._sparse, self._id_counts, strict=True) if not ids]

    def take(self, batcher: _native.SlotBatcher) -> Batch:
        rows, integers, sizes, numbers = batcher.take()
        self.samples += rows
        self._id_counts += sizes
        batch, count = self._in_order.copy(), len(self._sparse)
        if self._sparse:
            parts = torch.from_numpy(integers).split_with_sizes([rows] * count + sizes.tolist())
            batch.update(zip(self._sparse, map(Bags, parts[count:], parts[:count]), strict=True))
        dense, start = torch.from_numpy(numbers), 0
        for name, width in self._dense.items():
            batch[name] = dense.as_strided((rows, width), (width, 1), start)
            start += rows * width
        return batch
