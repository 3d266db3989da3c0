"""Deduplicating and routing ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from fleetps import _native
from fleetps.ops.library import op, plain, unknown_size

MAX_IDS = 1 << 29  # Positions, and the slots that hold them, are 32-bit.


class Unique(NamedTuple):
    """A batch's distinct ids, ordered by the server that owns them."""

    ids: Tensor
    positions: Tensor  # Of each input in `ids`, in the input's shape.
    counts: list[int]  # Of each server's ids.
    slots: Tensor  # A hash table over `ids`, for `locate`.


def unique(ids: Tensor, servers: int) -> Unique:
    distinct, positions, counts, slots = _unique(ids, servers)
    return Unique(distinct, positions, counts.tolist(), slots)


def _capacity(ids: Tensor) -> int:
    return 3 * ids.numel() + 1


def _fake_unique(ids: Tensor, servers: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        ids.new_empty(unknown_size()),
        ids.new_empty(ids.shape, dtype=torch.int32),
        ids.new_empty(servers),
        ids.new_empty(_capacity(ids), dtype=torch.int32),
    )


@op("unique(Tensor ids, int servers) -> (Tensor, Tensor, Tensor, Tensor)", _fake_unique)
def _unique(ids: Tensor, servers: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if ids.numel() > MAX_IDS:
        raise ValueError(f"{ids.numel()} ids are over the limit of {MAX_IDS}. Split the batch.")
    if servers < 1:
        raise ValueError(f"servers must be at least 1, not {servers}")
    ids = plain(ids, "ids", torch.int64)
    distinct, counts = ids.new_empty(ids.numel()), ids.new_empty(servers)
    positions = ids.new_empty(ids.shape, dtype=torch.int32)
    slots = positions.new_empty(_capacity(ids))
    count = _native.unique(
        ids.data_ptr(), ids.numel(), servers, slots.data_ptr(), slots.numel(),
        distinct.data_ptr(), positions.data_ptr(), counts.data_ptr(),
    )  # fmt: skip
    return distinct.resize_(count), positions, counts, slots


@op(
    "locate(Tensor slots, Tensor distinct, Tensor ids) -> Tensor",
    lambda slots, distinct, ids: slots.new_empty(ids.shape),
)
def locate(slots: Tensor, distinct: Tensor, ids: Tensor) -> Tensor:
    """Each id's position in `distinct`, or -1. `slots` and `distinct` come from `unique`."""
    slots, distinct = plain(slots, "slots", torch.int32), plain(distinct, "distinct", torch.int64)
    ids, positions = plain(ids, "ids", torch.int64), slots.new_empty(ids.shape)
    _native.locate(
        slots.data_ptr(), slots.numel(), distinct.data_ptr(), distinct.numel(),
        ids.data_ptr(), ids.numel(), positions.data_ptr(),
    )  # fmt: skip
    return positions
