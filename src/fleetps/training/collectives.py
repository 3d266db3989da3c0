"""`fleet.util`: collectives over the servers, with no process group.

total = fleet.util.all_reduce([loss_sum, count])
fleet.util.print_on_rank(f"loss {total[0] / total[1]:.3f}", 0)

Every running worker must make the same calls in one order. One that has stopped is left out.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fleetps.errors import ConfigurationError
from fleetps.launch.ranks import current_rank
from fleetps.protocol.messages import Meet, Pull
from fleetps.training import job

__all__ = ["all_gather", "all_reduce", "barrier", "get_file_shard", "print_on_rank"]

_File = TypeVar("_File")
Numbers = ArrayLike | torch.Tensor


def all_reduce(input: Numbers, mode: Literal["sum", "max", "min"] = "sum") -> NDArray[Any]:
    """Combines the workers' numbers, which have one shape, as int64 or else as float64."""
    if mode not in ("sum", "max", "min"):
        raise ConfigurationError(f"all_reduce has mode={mode!r}. Use 'sum', 'max' or 'min'.")
    array = as_array(input)
    (combined,) = _meet(f"all_reduce({mode}, shape {list(array.shape)})", mode, array)
    assert combined is not None
    return combined


def all_gather(input: Numbers) -> list[Any]:
    """Each worker's number or array, by its index. One that has stopped gives None."""
    arrays = _meet("all_gather", "gather", as_array(input))
    return [array.item() if array is not None and not array.ndim else array for array in arrays]


def barrier() -> None:
    """Waits for every running worker and all their pushes, then refreshes the dense parameters."""
    if running := job.if_worker():
        running.barrier()


def print_on_rank(message: object, rank_id: int) -> None:
    """Prints on the worker of that index alone."""
    if current_rank().is_worker and current_rank().index == rank_id:
        print(message, flush=True)


def get_file_shard(files: Sequence[_File]) -> list[_File]:
    """This worker's block of `files`. The first get one more, and surplus workers get none."""
    if isinstance(files, str | bytes) or not isinstance(files, Sequence):
        raise TypeError(
            f"get_file_shard got a {type(files).__name__}. Pass a list, in the same order on every "
            "worker, such as sorted(glob(pattern))."
        )
    rank = current_rank()
    index, (size, extra) = rank.worker_index, divmod(len(files), rank.worker_num)
    start = index * size + min(index, extra)
    return list(files[start : start + size + (index < extra)])


def as_array(input: Any) -> NDArray[Any]:
    if isinstance(input, torch.Tensor):
        input = input.detach().cpu()
        input = (input.double() if input.is_floating_point() else input).numpy(force=True)
    elif isinstance(input, list | tuple) and any(isinstance(x, torch.Tensor) for x in input):
        input = [as_array(item) for item in input]
    array = np.asarray(input)
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "u" and (array >= 2**63).any()):
        raise TypeError(
            f"a collective got {input!r:.80}. Pass floats or integers within int64: one, or a "
            "list, array or tensor of them."
        )
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


def _meet(call: str, combine: Any, array: NDArray[Any]) -> list[NDArray[Any] | None]:
    reply = job.current().collective(
        Meet(call, Pull(), combine, ([*array.shape], array.reshape(-1)))
    )
    return [None if pair is None else pair[1].reshape(pair[0]) for pair in reply.values]
