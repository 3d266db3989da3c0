"""Sends large dense gradients while backward still runs, for a worker that waits for its pushes.

Any other worker's push travels during its next step anyway, and shared memory needs no sending.
The step uses a bucket only if the gradient is still the same, so clipping makes it useless but
never wrong. After that, it is tried ever more rarely.
"""

import contextlib
import functools
from collections import Counter

import torch
from torch import Tensor

from fleetps.dense.flat import as_arrays
from fleetps.dense.group import DenseGroup
from fleetps.training.plan import Plan

MIN_WEIGHTS_A_SHARD = 1 << 20  # Of a group. A smaller one travels as one frame.
_MIN_BUCKET_WEIGHTS = 1 << 16
_MAX_BACKOFF_STEPS = 1024


class EarlyBuckets:
    """A bucket is the part of one parameter's gradient that goes to one shard."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._client = plan, plan.router.client
        self._hooks: contextlib.ExitStack | None = None
        # How often each parameter has been given a gradient in this step, and in the one before.
        # A script that accumulates gradients has its buckets sent in the last backward pass only.
        self._passes: Counter[int] = Counter()
        self._passes_before: Counter[int] = Counter()
        self._sent_bytes = self._used_before = 0
        self._steps_left, self._backoff_steps = 0, 2  # Until it is tried, now and next time.

    def before_push(self) -> None:
        if self._hooks:
            self._used_before = self._client.count_used_ahead()

    def after_push(self, can_overlap: bool) -> None:
        if self._hooks is None:
            self._steps_left -= 1
            if can_overlap and self._steps_left < 0:
                self._start()
            return
        has_tried = bool(self._passes_before)
        were_used = 2 * (self._client.count_used_ahead() - self._used_before) > self._sent_bytes
        self._passes_before, self._passes, self._sent_bytes = self._passes, Counter(), 0
        if were_used:
            self._backoff_steps = 2
        if not can_overlap or (has_tried and not were_used):
            self.stop()

    def stop(self) -> None:
        if self._hooks:
            self._hooks.close()
            self._client.forget_ahead()
        self._hooks, self._passes, self._passes_before = None, Counter(), Counter()
        self._steps_left = self._backoff_steps
        self._backoff_steps = min(4 * self._backoff_steps, _MAX_BACKOFF_STEPS)

    def _start(self) -> None:
        hooks, has_buckets = contextlib.ExitStack(), False
        for group in filter(_is_large, self._plan.dense):
            for position, parameter in enumerate(group.parameters):
                if parameter.requires_grad and parameter.numel() >= _MIN_BUCKET_WEIGHTS:
                    send = functools.partial(self._send, _buckets_of(group, position))
                    hooks.callback(parameter.register_post_accumulate_grad_hook(send).remove)
                    has_buckets = True
        if has_buckets:
            self._hooks = hooks
        else:
            self.stop()

    def _send(self, buckets: list[tuple[int, slice]], parameter: Tensor) -> None:
        self._passes[key := id(parameter)] += 1
        gradient = parameter.grad
        if self._passes[key] != self._passes_before[key] or type(gradient) is not Tensor:
            return
        if gradient.layout is torch.strided and gradient.is_contiguous():
            (values,) = as_arrays([gradient])
            for shard, stretch in buckets:
                self._sent_bytes += self._client.send_ahead(shard, values[stretch])


def _is_large(group: DenseGroup) -> bool:
    is_plain = group.is_on_host and not group.is_rounded
    return is_plain and sum(group.sizes) > MIN_WEIGHTS_A_SHARD * group.span.size


def _buckets_of(group: DenseGroup, position: int) -> list[tuple[int, slice]]:
    buckets, start = [], 0
    for shard, layout in enumerate(group.layouts):
        size = int(layout.bounds[position + 1] - layout.bounds[position])
        if size >= _MIN_BUCKET_WEIGHTS:
            buckets.append((shard, slice(start, start + size)))
        start += size
    return buckets
