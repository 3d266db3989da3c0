"""A categorical distribution that names a bad row, and whose gradients stay finite."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import register_kl
from torch.distributions.utils import lazy_property

from fleetps.errors import ArgumentError, InvalidDistributionError
from fleetps.sampling import DeferredCheck, draw, multinomial


class Categorical(torch.distributions.Categorical):
    """torch's `Categorical`, checked, and with finite gradients however unlikely an action is.

        policy = fleetps.Categorical(logits=actor(state))
        action = policy.sample()
        loss = -policy.log_prob(action) * advantage

    `probs` and `logits` are normalised, in float32 or wider. As in torch, the one that was not
    given is computed at its first use, `sample` reads `probs`, and `log_prob` reads `logits`.

    Args:
        probs: Weights, which need not sum to 1.
        logits: Log weights. Give this or `probs`.
        validate_args: By default a bad row raises `InvalidDistributionError` here. With False it
            does so at `sample`.
        deferred: Records a bad row there instead, so that nothing waits for the device.
    """

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        deferred: DeferredCheck | None = None,
    ) -> None:
        given = logits if probs is None else probs
        if given is None or (probs is not None and logits is not None) or given.dim() == 0:
            raise ArgumentError(
                "Categorical takes either probs= or logits=, with the categories in the last "
                "dimension."
            )
        torch.distributions.Distribution.__init__(self, given.shape[:-1], validate_args=False)
        # Not torch's default, which the first `torch.compile` turns off for the whole process.
        checks = validate_args is None or validate_args
        self._deferred, self._num_events = deferred, given.shape[-1]
        self._validate_args = checks and deferred is None and not torch.compiler.is_compiling()
        wide = _widened(given)
        self._given = wide.detach(), probs is None
        if checks or deferred is not None:
            drawn = self._check()
            if torch.compiler.is_compiling():  # It would drop a call whose result nothing reads.
                wide = wide.masked_fill(drawn < 0, 0)
        if probs is None:
            logs = wide.log_softmax(-1)
            # Backward reads the result of `log_softmax`, so an edit in place needs a copy.
            self.logits = self._param = logs.clone() if logs.requires_grad else logs
        else:
            self.probs = self._param = _shares(wide)

    @lazy_property
    def logits(self) -> Tensor:
        probs = _widened(self.probs)
        is_tiny = _is_tiny(probs)
        return torch.where(is_tiny, probs.detach().log(), probs.masked_fill(is_tiny, 1).log())

    def _check(self) -> Tensor:
        """Checks what was given: once normalised, a row is NaN wherever its fault lies."""
        given, logits = self._given
        return draw(given, 1, True, logits, given.new_zeros((), dtype=torch.int64), self._deferred)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Categorical":
        new: Categorical = super().expand(
            batch_shape, self._get_checked_instance(Categorical, _instance)
        )
        new._given, new._deferred = self._given, self._deferred
        return new

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count, shape = math.prod(sample_shape), (*sample_shape, *self.batch_shape)
        if count == 0:
            return self.probs.new_empty(shape, dtype=torch.int64)
        try:
            drawn = multinomial(self.probs, count, True, deferred=self._deferred)
        except InvalidDistributionError as error:
            failure = error
        else:
            return drawn.movedim(-1, 0).reshape(shape)
        self._check()
        raise failure

    def log_prob(self, value: Tensor) -> Tensor:
        """Unless arguments are validated, a value that is no category has -inf."""
        if self._validate_args:
            self._validate_sample(value)
        index = value.long().clamp(0, self._num_events - 1)  # On a GPU, gather would assert.
        spread, logits = torch.broadcast_tensors(index.unsqueeze(-1), self.logits)
        chosen: Tensor = logits.gather(-1, spread[..., :1]).squeeze(-1)
        return chosen if self._validate_args else chosen.masked_fill(index != value, -math.inf)

    def entropy(self) -> Tensor:
        logits = self.logits.clamp(min=torch.finfo(self.logits.dtype).min)
        return -(self.probs * logits.masked_fill(self.probs == 0, 0)).sum(-1)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _is_tiny(weights: Tensor) -> Tensor:
    """The gradient of a log is 1 / weight, so as in torch these weights get none."""
    is_tiny: Tensor = weights < torch.finfo(weights.dtype).tiny ** 0.75
    return is_tiny


def _shares(weights: Tensor) -> Tensor:
    """Divides weights by their sum, with no overflow. A row with a negative one stays bad."""
    fixed = weights.detach()
    weights = torch.where(_is_tiny(fixed) & (fixed != 0), fixed, weights)
    scaled = weights / fixed.abs().amax(-1, keepdim=True)
    return scaled / scaled.sum(-1, keepdim=True).abs()


@register_kl(Categorical, Categorical)  # type: ignore[untyped-decorator]
@register_kl(Categorical, torch.distributions.Categorical)  # type: ignore[untyped-decorator]
def _kl_divergence(p: Categorical, q: torch.distributions.Categorical) -> Tensor:
    """As torch's, but with no NaN gradient where `p` masks, and finite where `q` underflows."""
    # A zero is no underflow if its logit is in range, as after torch's clamp or an edit of `probs`.
    is_masked = (q.probs == 0) & (q.logits.exp() >= torch.finfo(q.logits.dtype).tiny)
    gaps = (p.logits - q.logits).masked_fill(p.probs == 0, 0)
    return (p.probs * gaps).masked_fill(is_masked & (p.probs != 0), math.inf).sum(-1)
