"""A sparse table as a module sees it: a source of rows, and a place for their gradient."""

import weakref
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from fleetps.embedding import gpu_ids
from fleetps.embedding.gradient import RowGradient
from fleetps.embedding.source import RowSource
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.util.torch_compat import version_of


class Table:
    # This counts the lookups under `no_grad`, of any table. Assigning to a class would be slow.
    evaluations: ClassVar[list[int]] = [0]

    def __init__(self, key: str, label: str, source: RowSource, placeholder: nn.Parameter) -> None:
        self.key, self.label = key, label  # Messages use the key, and errors use the label.
        self.source, self.dim = source, source.dim
        self.placeholder = placeholder  # Optimizers hold this parameter in the table's stead.
        self.gradient = RowGradient(placeholder, label, source)
        self.reference = weakref.ref(self)
        self.is_copied = False  # Whether a module of it has been deep-copied or unpickled.
        self.step: Callable[[], int] = int  # Gives its optimizer's global step, once it has one.
        self.version = version_of(placeholder)  # A script that edits the parameter raises that.
        self.is_access_open = False  # The script has taken the parameter, and not yet used it.
        self.has_warned_of_mix = False
        self.expects_rows = False  # Trained dense weights were loaded since the last lookup.

    @property
    def is_on_host(self) -> bool:
        return self.placeholder.is_cpu


def as_ids(ids: Tensor, key: str) -> Tensor:
    """Returns `ids` as int64 on the host, where they are routed. A uint64 keeps its bits."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"the ids for {key} are a {type(ids).__name__}. Pass a tensor of integers.")
    if ids.is_nested:
        raise TypeError(
            f"the ids for {key} are nested. Give them the jagged layout, with no holes."
        )
    if not ids.is_cpu:
        if ids.device.type != transfer.GPU:
            raise ConfigurationError(f"the ids for {key} are on {ids.device}. Use the CPU or CUDA.")
        ids = gpu_ids.to_host(ids, key)
    if ids.dtype is torch.int64:
        return ids
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise TypeError(f"the ids for {key} are {ids.dtype}. Pass a tensor of integers.")
    return ids.view(torch.int64) if ids.dtype is torch.uint64 else ids.to(torch.int64)


def name_id(bits: int) -> str:
    """Writes an id as unsigned, and as signed too where that differs."""
    unsigned = bits % 2**64
    return f"id {unsigned}" if unsigned < 2**63 else f"id {unsigned} ({unsigned - 2**64} as int64)"
