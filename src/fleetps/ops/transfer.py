"""Copies between the host and a GPU: the one file that knows streams and pinned memory.

Copies go on a side stream for each direction, through pinned buffers from torch's cache, which
hands a buffer out again once the copies that use it have finished.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fleetps.util.torch_compat import on_gpu

GPU = "cuda"  # The type of device that the kernels run on.


@functools.cache
def _side_stream(index: int, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def _aside(index: int, direction: str) -> Iterator[None]:
    with on_gpu(index), torch.cuda.stream(_side_stream(index, direction)):
        yield


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def current_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(gpu.index)


class CrossStream:
    """Tensors that the current stream has made, for use on whichever is current later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._source = tensors, torch.cuda.current_stream(tensors[0].get_device())

    def take(self) -> tuple[Tensor, ...]:
        """Has the current stream wait for them, and keeps their memory until it is done."""
        stream = torch.cuda.current_stream(self._tensors[0].get_device())
        if stream != self._source:
            stream.wait_stream(self._source)
            for tensor in self._tensors:
                tensor.record_stream(stream)
        return self._tensors


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor, on `device`. The host does not wait, and earlier kernels run meanwhile."""
    if device.type == "cpu":
        return tensor
    return _upload(_pinned(tensor.shape, tensor.dtype).copy_(tensor), device).take()[0]


def start_join(parts: Sequence[NDArray[np.float32]], gpu: torch.device) -> CrossStream:
    """Starts copying flat arrays to a GPU, end to end. No kernel waits until they are taken."""
    pinned = _pinned([sum(map(len, parts))], torch.float32)
    np.concatenate(parts, out=pinned.numpy())
    return _upload(pinned, gpu)


def _upload(pinned: Tensor, gpu: torch.device) -> CrossStream:
    with _aside(gpu.index, "up"):
        # Made here: a block of the other stream's may still be in use by its queued kernels.
        out = torch.empty(pinned.shape, dtype=pinned.dtype, device=gpu)
        return CrossStream(out.copy_(pinned, non_blocking=True))


class Download:
    """Several copies to the host, with one wait for each GPU when the block ends."""

    def __init__(self) -> None:
        self._sources: list[Tensor] = []  # Held, so that no kernel is given their memory yet.

    def __enter__(self) -> "Download":
        return self

    def __call__(self, tensor: Tensor) -> Tensor:
        """Starts a copy. The result holds junk until the block has ended."""
        if tensor.is_cpu:
            return tensor
        source, index = tensor.detach().contiguous(), tensor.get_device()
        self._sources.append(source)
        _side_stream(index, "down").wait_stream(torch.cuda.current_stream(index))
        with _aside(index, "down"):
            return _pinned(source.shape, source.dtype).copy_(source, non_blocking=True)

    def meanwhile(self, attempt: Callable[[], bool]) -> None:
        """Calls `attempt` until it returns True, or until the copies are done."""
        streams = self._streams()
        while not attempt() and not all(stream.query() for stream in streams):
            time.sleep(0)  # An embedded server needs the interpreter.

    def __exit__(self, *_: object) -> None:
        for stream in self._streams():
            stream.synchronize()
        self._sources.clear()

    def _streams(self) -> list[torch.cuda.Stream]:
        return [_side_stream(i, "down") for i in {source.get_device() for source in self._sources}]


def to_host(tensor: Tensor) -> Tensor:
    """Waits for the kernels that the current stream has queued."""
    if tensor.is_cpu:
        return tensor
    with Download() as download:
        return download(tensor)
