"""Writes torch's tensors as a safetensors file, also those that safetensors itself cannot hold.

The file's metadata has the dtype and shape of each such tensor, and the file has its bytes, or its
indices and values if it is sparse. Servers never import this file.
"""

import functools
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fleetps.errors import CheckpointError

_FORMS = "fleetps"  # This is the metadata's key.


def to_bytes(tensors: dict[str, Tensor]) -> bytes:
    stored: dict[str, Tensor] = {}
    forms: dict[str, Any] = {}
    for name, tensor in tensors.items():
        _store(name, tensor.detach(), stored, forms)
    return safetensors.torch.save(stored, {_FORMS: json.dumps(forms)} if forms else None)


def from_bytes(data: bytes) -> dict[str, Tensor]:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return _restored(safetensors.torch.load(data), header.get("__metadata__"))


def from_file(path: Path) -> dict[str, Tensor]:
    """The tensors that safetensors holds as they are use the file's memory."""
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return _restored({name: file.get_tensor(name) for name in names}, file.metadata())


def _store(name: str, tensor: Tensor, stored: dict[str, Tensor], forms: dict[str, Any]) -> None:
    if tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else "meta"
        raise CheckpointError(
            f"{name!r} is a {kind} tensor, which fleetps cannot write to a file. Nothing was "
            "saved. Make it an ordinary tensor, or register it with persistent=False."
        )
    form = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        _store(f"{name}.indices", entries.indices(), stored, forms)
        _store(f"{name}.values", entries.values(), stored, forms)
        forms[name] = form | {"sparse": True}
        return
    # Tied weights need the copy, since safetensors refuses tensors that share memory.
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    if _is_held(tensor.dtype, is_empty := values.numel() == 0):
        stored[name] = values
        return
    forms[name] = form
    if not is_empty:
        stored[name] = values.view(-1).view(torch.uint8)


def _restored(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> dict[str, Tensor]:
    for name, form in json.loads((metadata or {}).get(_FORMS, "{}")).items():
        if form.get("sparse"):
            parts = tensors.pop(f"{name}.indices"), tensors.pop(f"{name}.values")
            tensors[name] = torch.sparse_coo_tensor(
                *parts, form["shape"], is_coalesced=True, check_invariants=True
            )
            continue
        values = torch.empty(form["shape"], dtype=getattr(torch, form["dtype"]), device="cpu")
        if values.numel():
            values.view(-1).view(torch.uint8).copy_(tensors[name])
        tensors[name] = values
    return tensors


@functools.cache
def _is_held(dtype: torch.dtype, is_empty: bool) -> bool:
    """Tries such a tensor out, since the answer differs between the releases of safetensors."""
    sample = torch.empty(0 if is_empty else 2, dtype=dtype, device="cpu")
    try:
        back = safetensors.torch.load(safetensors.torch.save({"sample": sample}))["sample"]
    except Exception:
        return False
    return (back.dtype, back.shape) == (dtype, sample.shape)
