"""The C++ tables by themselves."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fleetps import _native
from fleetps._native import Rule, Settings, SparseTable

ADD = Settings(Rule.add)
EVERY_KERNEL = _native.settings_of_every_kernel()
KERNELS = [settings for settings in EVERY_KERNEL if settings.rule != Rule.rowwise_adagrad]
MOMENTUM = Settings(Rule.sgd, lr=0.1, momentum=0.9, nesterov=True)


def ids_of(values):
    return np.array(list(values), np.int64)


def test_every_rule_and_variant_is_among_the_kernels_that_are_compared():
    assert {settings.rule for settings in EVERY_KERNEL} == set(Rule.__members__.values())
    rmsprop = [settings.slots for settings in EVERY_KERNEL if settings.rule == Rule.rmsprop]
    assert sorted(rmsprop) == [1, 2, 2, 3]


def on_both_paths(compute):
    if _native.cpu_path() != "avx2":
        pytest.skip("this processor has one path")
    try:
        _native.set_cpu_path("scalar")
        scalar = compute()
    finally:
        _native.set_cpu_path("avx2")
    return compute(), scalar


@pytest.mark.parametrize("dim", [1, 7, 8, 16, 32, 33])
@pytest.mark.parametrize("settings", EVERY_KERNEL)
def test_the_vector_and_scalar_paths_agree(settings, dim):
    def train():
        rng, table = np.random.default_rng(0), SparseTable(dim, scale=1)
        dense, steps = rng.random((4, 3 * dim), np.float32), np.zeros(2, np.int64)
        dense[1:] = 0
        for _ in range(6):
            gradients = rng.standard_normal((20, dim), np.float32)
            table.push(settings, rng.permutation(30)[:20], gradients)
            bounds, active = ids_of([0, dim, 3 * dim]), np.ones(2, bool)
            _native.push_dense(settings, dense, bounds, steps, active, gradients[:3])
        columns = [table.read(np.arange(30), column, False) for column in range(4)]
        return np.concatenate([dense, *columns], axis=None)

    np.testing.assert_allclose(*on_both_paths(train), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("normal", [False, True])
def test_initial_values_are_the_same_bits_on_both_paths(normal):
    table = SparseTable(33, normal, 0.3, seed=5)
    np.testing.assert_array_equal(*on_both_paths(lambda: table.read(np.arange(3000), 0, False)))


@pytest.mark.parametrize("normal", [False, True])
def test_initial_values_have_their_distribution(normal):
    values = torch.from_numpy(SparseTable(5, normal, 0.5).read(np.arange(20_000), 0, False))
    law = torch.distributions.Normal(0, 0.5) if normal else torch.distributions.Uniform(-0.5, 0.5)
    counts = law.cdf(values).histc(20, 0, 1)
    assert ((counts - 5000) ** 2 / 5000).sum() < 43.8  # Chi-square, 19 degrees, p = 0.001.
    assert (values.t().corrcoef() - torch.eye(5)).abs().max() < 0.03


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000), st.integers(0, 2000)), max_size=12))
def test_a_table_is_a_dict_through_pushes_and_erasures(operations):
    table, expected = SparseTable(2), {}
    for is_push, first, count in operations:
        ids = np.arange(first, first + count) << 40
        if is_push:
            table.push(ADD, ids, np.ones((count, 2), np.float32))
            expected |= {key: expected.get(key, 0) + 1 for key in ids.tolist()}
        else:
            assert table.erase(ids) == sum(expected.pop(key, 0) > 0 for key in ids.tolist())
    everything = np.arange(5000) << 40
    assert table.read(everything, 0, True)[:, 1].tolist() == [
        expected.get(k, 0) for k in everything
    ]
    assert sorted(table.scan(0, table.end)) == sorted(expected)
    assert len(table) == len(expected)


def test_rows_survive_growth_over_many_chunks_and_widening():
    table = SparseTable(16)
    ids = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 600_000)
    values = np.arange(len(ids) * 16, dtype=np.float32).reshape(-1, 16)
    table.write(ids, 0, values)
    table.reserve(32)
    np.testing.assert_array_equal(table.read(ids, 0, True), values)
    assert not table.read(ids, 2, True).any()
    assert len(table) == len(ids)


def test_an_erased_row_is_used_again_with_fresh_state():
    table, gradients = SparseTable(4, scale=1), np.ones((100, 4), np.float32)
    table.push(MOMENTUM, np.arange(100), gradients)
    after_one_step = table.read(np.arange(100), 0, True)
    table.erase(np.arange(100))
    table.push(MOMENTUM, np.arange(100), gradients)
    np.testing.assert_array_equal(table.read(np.arange(100), 0, True), after_one_step)
    assert table.end == 100


@pytest.mark.parametrize("settings", KERNELS)
def test_a_weight_that_would_not_be_finite_keeps_its_value_and_state(cpu_path, settings):
    table, ids = SparseTable(19, scale=1), ids_of([4, -5])
    gradients = np.ones((2, 19), np.float32)
    assert table.push(settings, ids, gradients) == (None, 0)
    before = np.stack([table.read(ids, column, False) for column in range(4)])
    gradients[1, [3, 18]] = np.inf, np.nan
    assert table.push(settings, ids, gradients) == (2**64 - 5, 0)
    after = np.stack([table.read(ids, column, False) for column in range(4)])
    np.testing.assert_array_equal((after == before).all(0), ~np.isfinite(gradients))


def test_sizes_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="one row for each id"):
        SparseTable(4).push(ADD, np.arange(3), np.zeros(11, np.float32))
    columns, steps = np.zeros((4, 6), np.float32), np.zeros(1, np.int64)
    for bounds, size, cause in (([0, 7], 7, "lie in the table"), ([0, 6], 5, "do not match")):
        with pytest.raises(ValueError, match=cause):
            gradients = np.zeros(size, np.float32)
            _native.push_dense(ADD, columns, ids_of(bounds), steps, np.ones(1, bool), gradients)


@pytest.mark.parametrize("settings", [s for s in KERNELS if s.slots])
def test_state_that_decays_becomes_zero_and_never_a_denormal(settings):
    table, dense = SparseTable(8, scale=0), np.zeros((4, 8), np.float32)
    steps, bounds, active = np.zeros(1, np.int64), ids_of([0, 8]), np.ones(1, bool)
    for step in range(1500):
        gradient = np.full((1, 8), 1e-3 * (step == 0), np.float32)
        table.push(settings, ids_of([0]), gradient)
        _native.push_dense(settings, dense, bounds, steps, active, gradient)
    rows = [table.read(ids_of([0]), 1 + slot, False) for slot in range(settings.slots)]
    state = np.abs(np.concatenate([dense[1:], *rows]))
    assert ((state == 0) | (state >= np.finfo(np.float32).tiny)).all()
