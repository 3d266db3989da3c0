import math

import pytest
import torch
from support import assert_frequencies
from torch import distributions

from fleetps import Categorical, ConfigurationError, DeferredCheck, InvalidDistributionError

both_kinds = pytest.mark.parametrize("kind", ["probs", "logits"])


@both_kinds
def test_values_and_gradients_are_torchs(device, kind):
    given = (torch.rand(2, 3, 7, dtype=torch.float64, device=device) + 0.1).requires_grad_()
    value, results = torch.randint(7, (4, 1, 3), device=device), []
    for cls in (Categorical, distributions.Categorical):
        d, other = cls(**{kind: given}), cls(logits=given.flip(-1))
        outputs = [d.log_prob(value), d.entropy(), d.probs, distributions.kl_divergence(d, other)]
        gradients = [
            torch.autograd.grad(o.square().sum(), given, retain_graph=True) for o in outputs
        ]
        wider = d.expand((5, 2, 3))
        shapes = [d.sample((4, 5)).shape, d.sample().shape, wider.sample().shape, d.param_shape]
        results.append([outputs, gradients, shapes, d.mode, wider.entropy(), d.enumerate_support()])
    torch.testing.assert_close(*results)
    assert isinstance(Categorical(**{kind: given}), distributions.Categorical)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_samples_come_as_often_as_log_prob_says(device, kind, dtype):
    d = Categorical(**{kind: torch.tensor([[0.9, 0.1, 0], [0, 3, 1]]).to(device, dtype)})
    drawn, chances = d.sample((20_000,)), d.log_prob(d.enumerate_support()).exp()
    for row in range(2):
        assert_frequencies(drawn[:, row], chances[:, row])
    assert d.sample((0,)).shape == (0, 2)


@pytest.mark.parametrize("gap", [90.0, 1e4, 3e38])
def test_an_unlikely_action_has_a_finite_gradient(device, gap):
    logits = torch.tensor([0, -gap], device=device, requires_grad=True)
    d = Categorical(logits=logits)
    log_prob = d.log_prob(torch.tensor(1, device=device))
    (log_prob + 100 * d.entropy()).backward()
    assert log_prob.item() == pytest.approx(-gap)
    torch.testing.assert_close(logits.grad.cpu(), torch.tensor([-1.0, 1]))


@pytest.mark.parametrize(
    ("kind", "values"),
    [("logits", [0, -math.inf, 0]), ("probs", [1.0, 0, 1]), ("probs", [3e38, -0.0, 3e38])],
)
def test_a_masked_action_spoils_no_gradient(device, kind, values):
    given = torch.tensor(values, device=device, requires_grad=True)
    d = Categorical(**{kind: given})
    divergence = distributions.kl_divergence(d, Categorical(probs=torch.ones(3, device=device)))
    (100 * d.entropy() + d.log_prob(d.sample()) + divergence).backward()
    assert given.grad.isfinite().all()
    assert d.entropy().item() == pytest.approx(math.log(2), rel=1e-4)
    assert d.log_prob(torch.tensor(1, device=device)) == -math.inf


@pytest.mark.parametrize(
    ("kind", "values", "words"),
    [
        ("logits", [[0, 0], [1, math.nan]], "nan at row 1, column 1"),
        ("logits", [0, math.inf], "inf at row 0, column 1"),
        ("logits", [-math.inf, -math.inf], "no mass"),
        ("probs", [-1.0, -3], "a negative weight, -1"),
        ("probs", [0.0, 0], "no mass"),
    ],
)
def test_a_bad_row_is_reported_as_it_was_given(device, kind, values, words):
    given, deferred = {kind: torch.tensor(values, device=device)}, DeferredCheck(device)
    unchecked = Categorical(**given, validate_args=False)
    assert Categorical(**given, deferred=deferred).sample().flatten()[-1] == 0
    for call in (lambda: Categorical(**given), unchecked.sample, deferred.check):
        with pytest.raises(InvalidDistributionError, match=words):
            call()


def test_a_value_that_is_no_category_never_reaches_a_kernel(device):
    logits, values = torch.zeros(2, device=device), torch.tensor([-1, 1, 2], device=device)
    with pytest.raises(ValueError, match="support"):
        Categorical(logits=logits).log_prob(values)
    unchecked = Categorical(logits=logits, validate_args=False).log_prob(values)
    assert unchecked.exp().tolist() == [0, 0.5, 0]


def test_probabilities_from_a_softmax_give_no_nan_gradient(device):
    logits = torch.tensor([0.0, -90], device=device, requires_grad=True)
    log_prob = Categorical(probs=logits.softmax(0)).log_prob(torch.tensor(1, device=device))
    log_prob.backward()
    assert log_prob.item() == pytest.approx(-90, abs=1e-3)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("weights", [[1e-20, 1e-40], [1e20, 1e-15], [1e-35, 1e-35]])
def test_weights_of_any_scale_give_finite_gradients(weights):
    given = torch.tensor(weights, requires_grad=True)
    d = Categorical(given)
    log_prob = d.log_prob(torch.tensor(1))
    (log_prob + d.entropy()).backward()
    assert log_prob.item() == pytest.approx(math.log(weights[1] / sum(weights)), rel=1e-4)
    assert given.grad.isfinite().all()


def test_counts_and_masks_are_weights():
    assert Categorical(probs=torch.tensor([False, True])).sample() == 1
    assert Categorical(probs=torch.tensor([1, 3])).probs.tolist() == pytest.approx([0.25, 0.75])


def test_it_is_checked_when_compiled_or_mapped():
    def score(logits):
        d = Categorical(logits=logits)
        return d.log_prob(d.sample()) + d.entropy()

    logits = torch.zeros(3, 4)
    compiled = torch.compile(score, fullgraph=True, backend="aot_eager")
    for call in (compiled, torch.vmap(score, randomness="different")):
        torch.testing.assert_close(call(logits), torch.zeros(3))
        with pytest.raises(InvalidDistributionError, match="row 2, column 3"):
            call(logits.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(math.nan)))


def test_it_takes_torchs_positional_arguments():
    given, values = torch.tensor([0.1, 0.2, 0.7]), torch.arange(3)
    for arguments in ((given,), (None, given), (given, None, False)):
        expected = distributions.Categorical(*arguments).log_prob(values)
        torch.testing.assert_close(Categorical(*arguments).log_prob(values), expected)
    assert Categorical(given, None, False).log_prob(torch.tensor(3)) == -math.inf


EDITS = [
    "d.probs = d.probs * scale",
    "d.probs = scale.expand(2, 4).to(d.probs)",
    "d.probs = d.probs.detach()",
    "d.probs *= scale",
    "d.probs[:, 0] = 0.01",
    "d.probs.data[:, 0] = 0.01",
    "d.logits = d.logits * scale",
    "d.logits -= scale",
    "d.logits[:, 0] = -5",
    "d.logits.data[:, 0] = -5",
]


@both_kinds
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "script",
    [
        "{}",
        "d.sample(); {}",
        "d.log_prob(value); {}",
        "d.entropy(); {}",
        "{}; d = d.expand((3, 2))",
    ],
)
def test_an_edit_of_probs_or_logits_has_torchs_effect(kind, edit, script):
    """In torch, what an edit reaches depends on which of the two had been computed by then."""
    given = (torch.rand(2, 4, dtype=torch.float64) + 0.1).requires_grad_()
    value, scale = torch.tensor([0, 3]), torch.tensor([0.1, 0.9, 0.3, 0.6], dtype=torch.float64)

    def outcome(cls):
        names = {"d": cls(**{kind: given}), "value": value, "scale": scale}
        exec(script.format(edit), names)
        d, other = names["d"], cls(logits=scale)
        return d, [d.log_prob(value), d.entropy(), distributions.kl_divergence(d, other), d.mode]

    (ours, outputs), (oracle, expected) = outcome(Categorical), outcome(distributions.Categorical)
    torch.testing.assert_close(outputs, expected)
    assert_frequencies(ours.sample((5000,))[..., 1], oracle.probs.reshape(-1, 4)[1])
    for output, wanted in zip(outputs, expected, strict=True):
        try:
            gradient = torch.autograd.grad(wanted.sum(), given, retain_graph=True)
        except RuntimeError:  # It has no gradient, or the edit overwrote what backward needs.
            continue
        torch.testing.assert_close(
            torch.autograd.grad(output.sum(), given, retain_graph=True), gradient
        )


@both_kinds
def test_an_action_that_is_masked_afterwards_is_never_drawn(device, kind):
    with torch.inference_mode():
        d = Categorical(**{kind: torch.ones(4, device=device)})
        d.probs[:3] = 0
        assert d.sample((200,)).unique().tolist() == [3]
        d.probs = torch.tensor([1, -1.0, 0, 0], device=device)
        with pytest.raises(InvalidDistributionError, match="a negative weight, -1"):
            d.sample()


@pytest.mark.parametrize("cls", [Categorical, distributions.Categorical])
def test_the_divergence_from_a_masked_action_is_infinite(cls):
    p, mask = Categorical(torch.ones(2)), torch.tensor([1.0, 0])
    masked_later = cls(logits=torch.zeros(2))
    masked_later.probs = mask
    for q in (cls(mask), masked_later):
        assert distributions.kl_divergence(p, q) == math.inf
    assert distributions.kl_divergence(p, cls(logits=torch.tensor([0.0, -200]))).isfinite()


def test_it_takes_either_probs_or_logits_and_building_it_draws_nothing():
    given, state = torch.ones(2), torch.get_rng_state()
    for arguments in ({}, {"probs": given, "logits": given}, {"probs": given[0]}):
        with pytest.raises(ConfigurationError, match="either probs= or logits="):
            Categorical(**arguments)
    Categorical(probs=given)
    assert torch.equal(state, torch.get_rng_state())
