"""Native tables whose weights have 16 bits, against float32 ones and torch's rounding."""

import numpy as np
import pytest
import torch

from fleetps import _native
from fleetps._native import Rule, Settings, SparseTable

ADD = Settings(Rule.add)
DTYPES = pytest.mark.parametrize("row_dtype", ["bfloat16", "float16"])


def nearest(values, row_dtype):
    return torch.from_numpy(values).to(getattr(torch, row_dtype)).float().numpy()


def neighbours(values, row_dtype):
    """The numbers of that type on each side, which are the same if it holds the value."""
    near = torch.from_numpy(values).to(getattr(torch, row_dtype))
    up, down = (near.nextafter(near.new_tensor(to)).float().numpy() for to in (np.inf, -np.inf))
    near = near.float().numpy()
    return np.where(near > values, down, near), np.where(near < values, up, near)


@DTYPES
@pytest.mark.parametrize("dim", [1, 7, 16])
def test_initial_and_written_weights_are_rounded_as_torch_rounds(row_dtype, dim):
    narrow, ids = SparseTable(dim, True, 0.1, row_dtype=row_dtype), np.arange(500)
    initial = nearest(SparseTable(dim, True, 0.1).read(ids, 0, False), row_dtype)
    np.testing.assert_array_equal(narrow.read(ids, 0, False), initial)
    narrow.push(ADD, ids, np.zeros_like(initial))
    np.testing.assert_array_equal(narrow.read(ids, 0, True), initial)
    values = np.random.default_rng(0).standard_normal((500, dim), np.float32) ** 7
    for column in (0, 1):
        narrow.write(ids, column, values)
    np.testing.assert_array_equal(narrow.read(ids, 0, True), nearest(values, row_dtype))
    np.testing.assert_array_equal(narrow.read(ids, 1, True), values)


@DTYPES
@pytest.mark.parametrize("settings", _native.settings_of_every_kernel())
def test_an_update_is_the_float32_one_rounded_to_a_neighbour(cpu_path, settings, row_dtype):
    rng, ids = np.random.default_rng(0), np.arange(40)
    narrow, wide = SparseTable(9, scale=1, row_dtype=row_dtype), SparseTable(9)
    for _ in range(4):
        wide.write(ids, 0, narrow.read(ids, 0, False))
        gradients = rng.standard_normal((40, 9), np.float32)
        assert narrow.push(settings, ids, gradients) == wide.push(settings, ids, gradients)
        found, wanted = narrow.read_records(ids)[1], wide.read_records(ids)[1]
        np.testing.assert_allclose(found[:, 9:], wanted[:, 9:], rtol=1e-5, atol=1e-6)
        # The two kernels may fuse their multiplications differently.
        low, high = (neighbours(wanted[:, :9] + by, row_dtype) for by in (-1e-6, 1e-6))
        assert ((low[0] <= found[:, :9]) & (found[:, :9] <= high[1])).all()


@pytest.mark.parametrize(
    ("row_dtype", "start", "unit"),
    [("bfloat16", 1, 2**-7), ("bfloat16", -3, 2**-6), ("float16", 1, 2**-10),
     ("float16", -(2**-20), 2**-24), ("float16", 0, 2**-24)],
)  # fmt: skip
@pytest.mark.parametrize("share", [1 / 64, 0.5, 0.875])
def test_rounding_is_unbiased_and_independent_by_id_column_and_step(row_dtype, start, unit, share):
    table, ids = SparseTable(16, row_dtype=row_dtype), np.arange(2000)
    rounds = []
    for _ in range(2):
        table.write(ids, 0, np.full((2000, 16), start, np.float32))
        table.push(ADD, ids, np.full((2000, 16), share * unit, np.float32))
        rounds.append((table.read(ids, 0, True) - start) / unit)
    went_up = np.hstack(rounds)
    assert set(went_up.flat) == {0, 1}
    deviations = (went_up.sum(0) - 2000 * share) / np.sqrt(2000 * share * (1 - share))
    assert (deviations**2).sum() < 85  # Chi-square, 32 degrees, p = 1e-6.
    assert np.abs(np.corrcoef(went_up.T) - np.eye(32)).max() < 0.15


@DTYPES
def test_copies_agree_whatever_their_row_numbers_order_and_threads(row_dtype):
    rng, ids = np.random.default_rng(0), np.arange(4000)
    tables = [SparseTable(16, scale=1, seed=seed, row_dtype=row_dtype) for seed in (1, 1, 2)]
    tables[2].write(ids, 0, tables[0].read(ids, 0, False))
    gradients = rng.standard_normal((4000, 16), np.float32) / 1000
    for table, threads in zip(tables, (1, 2, 1), strict=True):
        order = rng.permutation(4000)
        how = [4000], ids[order], ADD, gradients[order], _native.Threads(threads)
        assert SparseTable.push_each([table], *how) == []
    first, second, with_another_seed = (table.read(ids, 0, True) for table in tables)
    assert (first == second).all() and (first != with_another_seed).any()


@pytest.mark.parametrize("rule", [Rule.adagrad, Rule.rowwise_adagrad])
def test_a_weight_that_float16_cannot_hold_keeps_its_value_and_state(rule):
    table, ids = SparseTable(3, row_dtype="float16"), np.array([5, 6])
    table.write(ids, 0, np.array([[0, 0, 0], [0, 65_000, 0]], np.float32))
    assert table.push(Settings(rule, lr=1024), ids, -np.ones((2, 3), np.float32)) == (6, 0)
    stays = [1024, 65_000 // 32 * 32, 1024, 1, 0, 1] if rule == Rule.adagrad else [0, 64_992, 0, 0]
    rows = table.read_records(ids)[1]
    assert rows[0, :4].tolist() == [1024, 1024, 1024, 1] and rows[1].tolist() == stays
    too_large = np.full((2, 3), 70_000, np.float32)
    assert not table.can_hold(too_large)
    with pytest.raises(ValueError, match="too large"):
        table.write(ids, 0, too_large)
    assert table.write(ids, 1, too_large) == 0
