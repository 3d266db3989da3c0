"""Sampling that says what is wrong with a distribution, and never kills the process or the GPU."""

import torch
from torch import Tensor

from fleetps.errors import ArgumentError
from fleetps.ops import multinomial as _ops
from fleetps.ops import transfer
from fleetps.util.torch_compat import mark_static_address

_SEEDS = 1 << 62


class DeferredCheck:
    """Holds the first bad distribution of the draws that it is given to, so that none waits.

        deferred = fleetps.DeferredCheck("cuda")
        for _ in range(steps):
            action = fleetps.multinomial(policy(state), 1, deferred=deferred)
        deferred.check()

    A bad row gives index 0. For a CUDA graph, make it before the capture and check after replays.
    """

    def __init__(self, device: torch.device | str | int) -> None:
        with torch.inference_mode(False):
            self._status = torch.zeros(_ops.STATUS_WORDS, dtype=torch.int64, device=device)
        if self._status.device.type == transfer.GPU:
            _ops.load_kernels(self._status.get_device())
            # Without this, torch.compile makes no graph of code that writes to the status.
            mark_static_address(self._status)

    def check(self) -> None:
        """Raises the first failure since the last check, and forgets it. Waits for the device."""
        if self._status.device.type == transfer.GPU:
            torch.cuda.synchronize(self._status.device)  # The draws may be on any stream.
        if (failure := self._status.tolist())[0]:
            self._status.copy_(torch.zeros_like(self._status, device="cpu"))  # This waits too.
            raise _ops.invalid_distribution(failure)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
    logits: bool = False,
    deferred: DeferredCheck | None = None,
) -> Tensor:
    """Draws indices along the last dimension, as `torch.multinomial` does, checking every entry.

        try:
            token = fleetps.multinomial(scores, 1, logits=True)
        except fleetps.InvalidDistributionError as error:
            print(error.reason, error.row, error.column, error.value)

    Args:
        input: Weights, which need not sum to 1, under any number of leading dimensions.
        num_samples: How many to draw from each row.
        replacement: Whether an index may be drawn again.
        generator: Of the input's device. The draws repeat with it, or with torch's seed.
        logits: Whether `input` holds log weights. A logit of -inf is never drawn.
        deferred: Records a bad row there and gives it index 0, instead of raising.
    """
    if not isinstance(input, Tensor):
        raise TypeError(f"multinomial got a {type(input).__name__}. Pass a tensor.")
    if isinstance(num_samples, float):
        raise TypeError(f"num_samples is {num_samples}. Pass an int.")
    if generator is None:
        seed = torch.randint(_SEEDS, (), device=input.device)
    elif not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}. Pass a torch.Generator.")
    elif generator.device.type == input.device.type:
        seed = torch.randint(_SEEDS, (), device=input.device, generator=generator)
    else:
        raise ArgumentError(
            f"the input is on {input.device}, but the generator is on {generator.device}. Pass "
            f"torch.Generator({input.device.type!r})."
        )
    return draw(input, num_samples, replacement, logits, seed, deferred)


def draw(
    input: Tensor,
    samples: int,
    replacement: bool,
    logits: bool,
    seed: Tensor,
    deferred: DeferredCheck | None,
) -> Tensor:
    if deferred is None:
        return _ops.multinomial(input, samples, replacement, logits, seed)
    if not isinstance(deferred, DeferredCheck):
        raise TypeError(f"deferred is {deferred!r}. Pass a fleetps.DeferredCheck(device).")
    return _ops.multinomial_deferred(input, samples, replacement, logits, seed, deferred._status)
