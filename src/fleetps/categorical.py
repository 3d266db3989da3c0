"""A categorical distribution whose draws, log-probabilities and entropy cannot disagree."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import register_kl

from fleetps.errors import ArgumentError, InvalidDistributionError
from fleetps.sampling import DeferredCheck, draw, multinomial


class Categorical(torch.distributions.Categorical):
    """torch's `Categorical`, checked, and with finite gradients however unlikely an action is.

        policy = fleetps.Categorical(logits=actor(state))
        action = policy.sample()
        loss = -policy.log_prob(action) * advantage

    Everything reads `logits`: the normalised log-probabilities, in float32 or wider. Arguments
    are keyword-only, so that logits cannot pass for probabilities.

    Args:
        probs: Weights, which need not sum to 1.
        logits: Log weights. Give this or `probs`.
        validate_args: By default a bad row raises `InvalidDistributionError` here. With False it
            does so at `sample`.
        deferred: Records a bad row there instead, so that nothing waits for the device.
    """

    def __init__(
        self,
        *,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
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
        wide = given.to(torch.promote_types(given.dtype, torch.float32))
        self._given = wide.detach(), probs is None
        if checks or deferred is not None:
            drawn = self._check()
            if torch.compiler.is_compiling():  # It would drop a call whose result nothing reads.
                wide = wide.masked_fill(drawn < 0, 0)
        self.logits = self._param = wide.log_softmax(-1) if probs is None else _log_shares(wide)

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
            return self.logits.new_empty(shape, dtype=torch.int64)
        try:
            drawn = multinomial(self.logits, count, True, logits=True, deferred=self._deferred)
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
        probs = self.logits.exp()
        return -(probs * self.logits.masked_fill(probs == 0, 0)).sum(-1)


def _log_shares(weights: Tensor) -> Tensor:
    """log(weights / their sum), with no overflow."""
    # The gradient of the log is 1 / weight, so as in torch a tiny weight gets none.
    is_tiny = weights < torch.finfo(weights.dtype).tiny ** 0.75
    logs = torch.where(is_tiny, weights.detach().log(), weights.masked_fill(is_tiny, 1).log())
    peak = weights.detach().amax(-1, keepdim=True)
    return logs - peak.log() - (weights / peak).sum(-1, keepdim=True).log()


@register_kl(Categorical, Categorical)  # type: ignore[untyped-decorator]
@register_kl(Categorical, torch.distributions.Categorical)  # type: ignore[untyped-decorator]
def _kl_divergence(p: Categorical, q: torch.distributions.Categorical) -> Tensor:
    """As torch's, but an action that `p` masks gives no NaN gradient."""
    probs = p.logits.exp()
    return (probs * (p.logits - q.logits).masked_fill(probs == 0, 0)).sum(-1)
