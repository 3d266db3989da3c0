"""The dense parameters of one parameter group, as one flat table cut over the servers."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from fleetps import ops
from fleetps.errors import ConfigurationError, FleetError
from fleetps.wire.codec import Message
from fleetps.wire.layout import DenseLayout
from fleetps.worker import discovery
from fleetps.worker.job import Job


def require_finite(values: Tensor, label: str) -> None:
    if (bad := ops.first_nonfinite(values)) is not None:
        raise FleetError(
            f"{label} has {locate(values, bad)}, and no non-finite value may enter a table. Give "
            "it finite values, or keep it out of the optimizer."
        )


def locate(values: Tensor, flat_index: int) -> str:
    """Such as 'nan at [3, 17]'."""
    index = [int(i) for i in np.unravel_index(flat_index, values.shape)]
    return f"{values[tuple(index)].item()} at {index}"


class DenseGroup:
    """`flags` below have one byte for each parameter; `flat` joins the flagged ones' values."""

    def __init__(
        self, key: str, group: int, parameters: list[nn.Parameter], labels: list[str], job: Job
    ) -> None:
        self.key, self.group, self.parameters = key, group, parameters
        self._labels, self._job = labels, job
        self.sizes = [parameter.numel() for parameter in parameters]
        self.all = b"\1" * len(parameters)
        self.timeout_s: float | None = None
        self.loaded: set[int] = set()  # The `id`s of parameters to send whole; see `loads`.
        self._layouts = [DenseLayout(self.sizes, s, job.server_num) for s in range(job.server_num)]
        self._whole = DenseLayout(self.sizes, 0, 1)
        self._shapes = [parameter.shape for parameter in parameters]
        self._device = parameters[0].device
        # What this worker last had from the servers. A parameter that differs was edited.
        self._pulled = flatten(parameters).clone()

    @property
    def _views(self) -> list[Tensor]:
        return self.unflatten(self._pulled)

    def label(self, index: int) -> str:
        name = discovery.declared_names().get(id(self.parameters[index]))
        return repr(name) if name else self._labels[index]

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        return [t.view(s) for t, s in zip(flat.split(self.sizes), self._shapes, strict=True)]

    def check_form(self) -> None:
        for index, (parameter, shape) in enumerate(zip(self.parameters, self._shapes, strict=True)):
            if (parameter.dtype, parameter.device, parameter.shape) != (
                torch.float32,
                self._device,
                shape,
            ):
                raise ConfigurationError(
                    f"{self.label(index)} became {parameter.dtype} {list(parameter.shape)} on "
                    f"{parameter.device} after distributed_optimizer. Keep it float32 "
                    f"{list(shape)} on {self._device}: move the model before wrapping. "
                    "torch.autocast gives lower precision."
                )

    def gradients(self) -> tuple[bytes, Tensor]:
        gradients = [parameter.grad for parameter in self.parameters]
        for index, gradient in enumerate(gradients):
            if gradient is not None and gradient.layout is not torch.strided:
                raise FleetError(
                    f"{self.label(index)} has a sparse gradient, but is not the weight of an "
                    "nn.Embedding or nn.EmbeddingBag with sparse=True. Look it up through such a "
                    "module, built before distributed_optimizer and not hidden by gc.freeze(), "
                    "or pass sparse=False."
                )
        flags = bytes(gradient is not None for gradient in gradients)
        return flags, flatten([gradient for gradient in gradients if gradient is not None])

    def find_nonfinite(self, flags: bytes, flat: Tensor) -> str | None:
        """Such as "'fc.weight' has nan at [3, 17]"."""
        if (bad := ops.first_nonfinite(flat)) is None:
            return None
        ends = list(itertools.accumulate(s * f for s, f in zip(self.sizes, flags, strict=True)))
        index = bisect.bisect_right(ends, bad)
        start = ends[index] - self.sizes[index]
        values = flat[start : ends[index]].view(self._shapes[index])
        return f"{self.label(index)} has {locate(values, bad - start)}"

    def shares(self, flags: bytes, flat: Tensor) -> list[NDArray[np.float32]]:
        """`flat`, cut for the servers."""
        array, start, shares = flat.cpu().numpy(), 0, []
        for layout in self._layouts:
            shares.append(array[start : start + layout.size(flags)])
            start += len(shares[-1])
        return shares

    def install(self, replies: Sequence[Message]) -> None:
        """Sets the parameters to the values in the servers' replies."""
        parts = [reply["dense"][self.key] for reply in replies]
        if all(flags == self.all for flags, _ in parts):
            self._pulled = join([values for _, values in parts]).to(self._device)
            self.revert(self.all)
            return
        pulled, moved = self._pulled, np.zeros(len(self.all), np.bool_)
        for layout, (flags, values) in zip(self._layouts, parts, strict=True):
            part, start = pulled[layout.start : layout.stop], 0
            for run in layout.runs(flags):
                part[run] = torch.from_numpy(values[start : start + run.stop - run.start])
                start += run.stop - run.start
            moved |= np.frombuffer(flags, np.bool_)
        self.revert(moved.tobytes())

    def revert(self, flags: bytes) -> None:
        """Sets the flagged parameters to what was last pulled."""
        if flags == self.all:
            ops.unflatten_(self.parameters, self._pulled)  # type: ignore[arg-type]
        elif any(flags):
            ops.unflatten_(_pick(self.parameters, flags), self._pulled_of(flags))

    def _pulled_of(self, flags: bytes) -> Tensor:
        return flatten([self._pulled[run] for run in self._whole.runs(flags)])

    def changed(self) -> bytes:
        """Flags the parameters that differ from what was last pulled."""
        first = ops.equal_prefix(self.parameters, self._pulled)  # type: ignore[arg-type]
        if first == len(self.all):
            return bytes(first)
        rest = zip(self.parameters[first:], self._views[first:], strict=True)
        return bytes(first) + bytes(ops.equal_prefix([p], view) == 0 for p, view in rest)

    def changes(self) -> tuple[bytes, Tensor]:
        """How far the parameters have been moved from what was last pulled."""
        flags = self.changed()
        return flags, flatten(_pick(self.parameters, flags)) - self._pulled_of(flags)

    def send_edits(self, *, only_loads: bool) -> str | None:
        """Sets on the servers each value that the user changed. Returns a name among them."""
        changed = bytes(len(self.all)) if only_loads else self.changed()
        if not (self.loaded or any(changed)):
            return None
        loaded = [id(parameter) in self.loaded for parameter in self.parameters]
        flags = bytes(map(max, changed, loaded))
        edited = flatten(_pick(self.parameters, flags))
        if problem := self.find_nonfinite(flags, edited):
            raise FleetError(f"after an edit, {problem}. Nothing was sent. Give it finite values.")
        # The servers keep their own value under a NaN, so other workers' updates there survive.
        whole = np.repeat(loaded, np.multiply(self.sizes, list(flags)))
        kept = (edited == self._pulled_of(flags)) & torch.from_numpy(~whole).to(self._device)
        self.write(0, flags, edited.masked_fill(kept, math.nan))
        ops.unflatten_(_pick(self._views, flags), edited)
        self.loaded.clear()
        return self.label(flags.index(1))

    def upload(self) -> None:
        self.write(0, self.all, self._pulled, initial=True)

    def download(self) -> bool:
        """Adopts the servers' values, unseen by autograd. Returns whether any differed."""
        self._pulled = self.read(0)
        differed = any(self.changed())
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.data.copy_(view)
        return differed

    def read(self, column: int) -> Tensor:
        replies = self._call("read_dense", column=column)
        return join([reply["values"] for reply in replies]).to(self._device)

    def write(self, column: int, flags: bytes, flat: Tensor, *, initial: bool = False) -> None:
        common = {"key": self.key, "column": column, "flags": flags, "initial": initial}
        bodies = [common | {"values": share} for share in self.shares(flags, flat)]
        self._job.call("write_dense", bodies, self.timeout_s)

    def steps(self) -> list[int]:
        steps: list[int] = self._call("describe")[0]["steps"]
        return steps

    def set_steps(self, steps: list[int]) -> None:
        self._call("set_steps", steps=steps)

    def _call(self, op: str, **fields: object) -> list[Message]:
        return self._job.call(op, {"key": self.key, **fields}, self.timeout_s)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end. It shares memory with the tensor if there is only one."""
    if not tensors:
        return torch.empty(0, dtype=torch.float32, device="cpu")
    flat: Tensor = _flatten_dense_tensors(tensors)
    return flat.detach() if flat.requires_grad else flat


def join(parts: Sequence[NDArray[np.float32]]) -> Tensor:
    """The servers' arrays end to end. One server's is not copied."""
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))


def _pick(tensors: Sequence[Tensor], flags: bytes) -> list[Tensor]:
    return list(itertools.compress(tensors, flags))
