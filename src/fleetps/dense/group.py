"""The dense parameters of one parameter group, as one flat table that is cut over the shards."""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fleetps import ops
from fleetps.client.router import Router
from fleetps.dense.flat import flatten, join, locate
from fleetps.errors import ConfigurationError, FleetError
from fleetps.ops import transfer
from fleetps.protocol import messages as m
from fleetps.protocol.placement import COORDINATOR, DenseLayout, ShardId, Span
from fleetps.protocol.specs import Floats
from fleetps.transport.codec import Joined
from fleetps.util.torch_compat import is_saved_for_backward

log = logging.getLogger(__name__)


class DenseGroup:
    """`flags` below have one byte for each parameter; `flat` joins the flagged ones' values.

    Flat values are float32. A float16 or bfloat16 parameter holds them rounded, and counts as
    edited only where it differs from that, so rounding never reaches the servers.
    """

    def __init__(
        self,
        key: str,
        group: int,
        parameters: list[nn.Parameter],
        label: Callable[[int], str],
        router: Router,
    ) -> None:
        """`label` names the parameter at a position, for errors."""
        self.key, self.group, self.parameters = key, group, parameters
        self.label, self._router = label, router
        self.sizes = [parameter.numel() for parameter in parameters]
        self._has_densified = False
        self.all = b"\1" * len(parameters)
        self.loaded: set[int] = set()  # The `id`s of parameters to send whole. See `dense.loads`.
        self.place(Span.whole(router.shard_count))
        self._whole = DenseLayout(self.sizes, ShardId(0, 1))
        self._forms = [(p.dtype, p.device, p.shape) for p in parameters]
        self._shapes = [parameter.shape for parameter in parameters]
        self.is_on_host = parameters[0].is_cpu
        self.is_rounded = any(parameter.dtype is not torch.float32 for parameter in parameters)
        self._gpu = None if self.is_on_host else parameters[0].device
        # These are the values that last came from the servers. A parameter that differs was edited.
        self._pulled = flatten(parameters).clone()
        # For a 16-bit group, this is the float32 result of local steps.
        self._stepped: Tensor | None = None
        # This reply is on its way to the GPU.
        self._coming: tuple[m.Pulled, transfer.CrossStream] | None = None

    def place(self, span: Span) -> None:
        self.span = span
        self.layouts = [DenseLayout(self.sizes, span.place_of(n)) for n in range(span.total)]

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        return [t.view(s) for t, s in zip(flat.split(self.sizes), self._shapes, strict=True)]

    def has_its_form(self) -> bool:
        return [(p.dtype, p.device, p.shape) for p in self.parameters] == self._forms

    def check_form(self) -> None:
        for index, (p, form) in enumerate(zip(self.parameters, self._forms, strict=True)):
            if (p.dtype, p.device, p.shape) != form:
                raise ConfigurationError(
                    f"{self.label(index)} became {p.dtype} {list(p.shape)} on {p.device} after "
                    f"distributed_optimizer. Keep it {form[0]} {list(form[2])} on {form[1]}: move "
                    "or cast the model before wrapping."
                )

    def gradients(self) -> tuple[bytes, list[Tensor]]:
        gradients = [parameter.grad for parameter in self.parameters]
        for index, gradient in enumerate(gradients):
            if gradient is not None and gradient.layout is not torch.strided:
                gradients[index] = self._densified(index, gradient)
        flags = bytes(gradient is not None for gradient in gradients)
        return flags, [gradient for gradient in gradients if gradient is not None]

    def _densified(self, index: int, gradient: Tensor) -> Tensor:
        if not self._has_densified:
            self._has_densified = True
            log.warning(
                "%s has a sparse gradient, but travels whole at each step as a dense parameter. As "
                "the weight of an nn.Embedding or nn.EmbeddingBag with sparse=True, not hidden by "
                "gc.freeze(), only a batch's rows would.", self.label(index),
            )  # fmt: skip
        return gradient.to_dense()

    def find_nonfinite(self, flags: bytes, flat: Tensor) -> str | None:
        """Gives text such as "'fc.weight' has nan at [3, 17]"."""
        if (bad := ops.first_nonfinite(flat)) is None:
            return None
        ends = list(itertools.accumulate(s * f for s, f in zip(self.sizes, flags, strict=True)))
        index = bisect.bisect_right(ends, bad)
        start = ends[index] - self.sizes[index]
        values = flat[start : ends[index]].view(self._shapes[index])
        return f"{self.label(index)} has {locate(values, bad - start)}"

    def route(self, flags: bytes, flat: Tensor | Joined) -> tuple[Floats, list[int]]:
        """Returns `flat` as a message takes it, and how many of its values each shard gets."""
        values = cast(Floats, flat) if isinstance(flat, Joined) else transfer.to_host(flat).numpy()
        return values, [layout.size(flags) for layout in self.layouts]

    def preload(self, by_shard: Mapping[int, m.Pulled]) -> None:
        """Starts copying to the GPU what `install` will need of these replies."""
        if self._gpu and self._can_read(by_shard):
            replies = [by_shard[shard] for shard in self.span.shards]
            parts = [reply.dense[self.key][1] for reply in replies]
            self._coming = replies[0], transfer.start_join(parts, self._gpu)

    def is_in_a_graph(self) -> bool:
        """Whether a backward pass may still need the values that the parameters have now."""
        return any(map(is_saved_for_backward, self.parameters))

    def install(self, by_shard: Mapping[int, m.Pulled]) -> None:
        """Sets the parameters to the values in the servers' replies."""
        coming, self._coming = self._coming, None
        if not self._can_read(by_shard):
            return
        replies = [by_shard[shard] for shard in self.span.shards]
        each_flags, arrays = zip(*(reply.dense[self.key] for reply in replies), strict=True)
        if coming and coming[0] is replies[0]:
            fresh: Tensor | None = coming[1].take()[0]
        else:
            fresh = join(arrays, self._gpu) if self._gpu else None
        if all(flags == self.all for flags in each_flags):
            self._pulled = join(arrays) if fresh is None else fresh
            self.revert(self.all)
            return
        shares = (
            map(torch.from_numpy, arrays) if fresh is None else fresh.split([*map(len, arrays)])
        )
        moved = np.zeros(len(self.all), np.bool_)
        for shard, flags, share in zip(self.span.shards, each_flags, shares, strict=True):
            layout = self.layouts[shard]
            part, start = self._pulled[layout.start : layout.stop], 0
            for run in layout.runs(flags):
                part[run] = share[start : start + run.stop - run.start]
                start += run.stop - run.start
            moved |= np.frombuffer(flags, np.bool_)
        self.revert(moved.tobytes())

    def _can_read(self, by_shard: Mapping[int, m.Pulled]) -> bool:
        """It cannot if the request is older than this group."""
        return self.key in by_shard[COORDINATOR].dense

    def revert(self, flags: bytes) -> None:
        """Sets the flagged parameters to what was last pulled."""
        self._stepped = None
        if flags == self.all:
            ops.unflatten_(self.parameters, self._pulled)  # type: ignore[arg-type]
        elif any(flags):
            ops.unflatten_(_pick(self.parameters, flags), self._cut(self._pulled, flags))

    def _cut(self, whole: Tensor, flags: bytes) -> Tensor:
        return flatten([whole[run] for run in self._whole.runs(flags)] or [whole[:0]])

    def _rounded(self, whole: Tensor) -> Tensor:
        if not self.is_rounded:
            return whole
        pairs = zip(whole.split(self.sizes), self.parameters, strict=True)
        return flatten([values.to(parameter.dtype) for values, parameter in pairs])

    def unrounded(self) -> Tensor:
        """Returns the float32 values behind the parameters, which a local step then changes."""
        base = self._pulled if self._stepped is None else self._stepped
        held = flatten(self.parameters)
        self._stepped = torch.where(held == self._rounded(base), base, held)
        return self._stepped

    def find_edits(self) -> Tensor:
        """Computes `changed` on the parameters' device, without waiting for the result."""
        return ops.find_edits(self.parameters, self._pulled)  # type: ignore[arg-type]

    def changed(self) -> bytes:
        """Flags the parameters that differ from what was last pulled."""
        if self.is_rounded or not self.is_on_host:
            return _as_flags(self.find_edits())
        first = ops.equal_prefix(self.parameters, self._pulled)  # type: ignore[arg-type]
        if first == len(self.all):
            return bytes(first)
        rest = zip(self.parameters[first:], self.unflatten(self._pulled)[first:], strict=True)
        return bytes(first) + bytes(ops.equal_prefix([p], view) == 0 for p, view in rest)

    def changes(self) -> tuple[bytes, Tensor]:
        """How far the parameters have been moved from what was last pulled."""
        values: Sequence[Tensor] = self.parameters
        if self.is_rounded:
            values = self.unflatten(self.unrounded())
            flags = _as_flags(ops.find_edits(values, self._pulled))
        else:
            flags = self.changed()
        pulled = self._cut(self._pulled, flags)
        return flags, flatten(_pick(values, flags) or [pulled]) - pulled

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
        kept = edited == self._cut(self._rounded(self._pulled), flags)
        kept &= transfer.to_device(torch.from_numpy(~whole), kept.device)
        self.write(0, flags, edited.masked_fill(kept, math.nan))
        if self.is_rounded:
            edited = torch.where(kept, self._cut(self._pulled, flags), edited)
        for held in (self._pulled, self._stepped):
            if held is not None:
                ops.unflatten_(_pick(self.unflatten(held), flags), edited)
        self.loaded.clear()
        return self.label(flags.index(1))

    def fall_behind(self, earlier: dict[int, Tensor]) -> None:
        """Gives parameters, by `id`, their `earlier` values until the next reply, as no edit."""
        for parameter in self.parameters:
            if id(parameter) in earlier:
                parameter.data.copy_(earlier[id(parameter)])
        self._pulled, self._stepped = flatten(self.parameters).clone(), None
        # This changes no value, but the servers then send even those that no push has moved.
        self.write(0, self.all, torch.full_like(self._pulled, math.nan))

    def upload(self) -> None:
        self.write(0, self.all, self._pulled, initial=True)

    def download(self) -> bool:
        """Adopts the servers' values, unseen by autograd. Returns whether any differed."""
        self._pulled, self._stepped = self.read(0), None
        differed = any(self.changed())
        for parameter, view in zip(self.parameters, self.unflatten(self._pulled), strict=True):
            parameter.data.copy_(view)
        return differed

    def read(self, column: int) -> Tensor:
        replies = self._router.broadcast(m.ReadDense(self.key, column))
        return join([reply.values for reply in replies], self._gpu)

    def write(self, column: int, flags: bytes, flat: Tensor, *, initial: bool = False) -> None:
        values, counts = self.route(flags, flat)
        self._router.write(m.WriteDense(self.key, column, flags, values, initial), counts)

    def steps(self) -> list[int]:
        return self._router.call({self.span.first: m.Describe(self.key)})[0].steps

    def set_steps(self, steps: list[int]) -> None:
        self._router.broadcast(m.SetSteps(self.key, steps))


def _as_flags(words: Tensor) -> bytes:
    return bytes(transfer.to_host(words).tolist())


def _pick(tensors: Sequence[Tensor], flags: bytes) -> list[Tensor]:
    return list(itertools.compress(tensors, flags))
