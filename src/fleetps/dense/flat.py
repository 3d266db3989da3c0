"""Tensors end to end as float32, as the servers hold them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fleetps import ops
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.protocol.specs import Floats
from fleetps.util import buffers
from fleetps.util.torch_compat import flatten_tensors


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The result shares memory with the tensor if there is only one, and it is float32."""
    if not tensors:
        return torch.empty(0, dtype=torch.float32, device="cpu")
    flat = flatten_tensors(tensors)
    flat = flat.detach() if flat.requires_grad else flat
    return flat if flat.dtype is torch.float32 else flat.float()


def as_arrays(tensors: Sequence[Tensor]) -> list[Floats]:
    """Gives flat views of host tensors, or copies if need be. The list is never empty."""
    arrays = [tensor.float().numpy(force=True).ravel() for tensor in tensors]
    return arrays or [np.empty(0, np.float32)]


def join(parts: Sequence[Floats], gpu: torch.device | None = None) -> Tensor:
    """Puts the shards' arrays end to end. On the host, a single array is not copied."""
    if gpu is not None:
        return transfer.start_join(parts, gpu).take()[0]
    return torch.from_numpy(_joined(parts))


def join_rows(parts: Sequence[Floats], dim: int) -> Tensor:
    """Puts the shards' rows end to end, as a matrix on the host."""
    return torch.from_numpy(_joined(parts).reshape(-1, dim))


def _joined(parts: Sequence[Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else buffers.joined(parts, np.float32)


def require_finite(values: Tensor, label: str) -> None:
    if (bad := ops.first_nonfinite(values)) is not None:
        raise FleetError(
            f"{label} has {locate(values, bad)}, and no non-finite value may enter a table. Give "
            "it finite values, or keep it out of the optimizer."
        )


def locate(values: Tensor, flat_index: int) -> str:
    """Gives text such as 'nan at [3, 17]'."""
    index = [int(i) for i in np.unravel_index(flat_index, values.shape)]
    return f"{values[tuple(index)].item()} at {index}"
