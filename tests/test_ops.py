"""Each worker kernel against a few lines of torch, on both processor paths."""

import math
import platform
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from fleetps import _native, ops

DIMS = [1, 7, 8, 16, 32, 33, 128]
any_id = st.one_of(st.integers(-3, 3), st.integers(-(2**63), 2**63 - 1))


def test_the_vector_path_is_chosen_where_the_processor_has_it():
    flags = Path("/proc/cpuinfo").read_text().split()
    has_it = platform.machine() == "x86_64" and "avx2" in flags and "fma" in flags
    assert _native.cpu_path() == ("avx2" if has_it else "scalar")


@given(st.lists(any_id, max_size=200), st.integers(1, 7))
def test_unique_finds_each_id_once_and_routes_it_by_the_id_alone(values, servers):
    ids = torch.tensor(values, dtype=torch.int64)
    unique = ops.Unique(ids, span := (0, servers, servers))
    assert sorted(unique.ids.tolist()) == sorted(set(values))
    assert torch.equal(unique.ids[unique.positions], ids)
    for server, owned in enumerate(unique.ids.split(unique.counts)):
        assert ops.Unique(owned.flip(0), span).counts[server] == len(owned)


LAYOUTS = [
    lambda ids: ids,
    lambda ids: torch.stack([ids, ~ids], 1)[:, 0],
    lambda ids: torch.stack([ids, ~ids], 1)[:, :1],
    lambda ids: ids.view(-1, 2 - len(ids) % 2).t().contiguous().t(),
    lambda ids: torch.stack([ids, ~ids], 1)[None, :, :1],
]
lookups = st.lists(st.integers(0, 9) | any_id, max_size=20)


@given(
    st.lists(st.lists(lookups, min_size=1, max_size=3), min_size=1, max_size=4),
    lookups,
    st.integers(1, 3),
    st.sampled_from(LAYOUTS),
)
def test_several_tables_are_deduplicated_as_each_would_be_alone(tables, asked, shards, laid_out):
    def tensor(values):
        return laid_out(torch.tensor(values, dtype=torch.int64))

    spans = [(n % shards, shards - n % shards, shards) for n in range(len(tables))]
    joint = ops.UniqueByTable([list(map(tensor, own)) for own in tables], spans)
    every = [lookup for own in tables for lookup in own]
    assert joint.array[joint.positions].tolist() == [id for lookup in every for id in lookup]
    start = first = 0
    for number, own in enumerate(tables):
        alone = ops.Unique(torch.cat([tensor(lookup).flatten() for lookup in own]), spans[number])
        distinct = alone.ids.tolist()
        assert joint.array[start : start + len(distinct)].tolist() == distinct
        assert joint.counts[number].tolist() == alone.counts
        for ids in (*own, own[0][::-1], asked):
            assert joint.match(number, tensor(ids)) == (
                first + own.index(ids) if ids in own else -1
            )
            located = joint.locate(number, tensor(ids))
            assert (located is not None) == set(ids).issubset(distinct)
            assert located is None or alone.ids[located].flatten().tolist() == ids
        start, first = start + len(distinct), first + len(own)


@pytest.mark.parametrize("stride", [1, 6, 2**32, 2**48])
def test_ids_with_a_pattern_spread_evenly_over_servers(stride):
    counts = torch.tensor(ops.Unique(torch.arange(30_000) * stride, (0, 6, 6)).counts)
    assert ((counts - 5000) ** 2 / 5000).sum() < 20.5  # Chi-square, 5 degrees, p = 0.001.


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("shape", [(), (0,), (9,), (4, 5), (2, 0), (2, 3, 4)])
def test_gather_and_its_gradient(cpu_path, dim, shape):
    rows = torch.randn(6, dim, requires_grad=True)
    positions = torch.randint(-1, 6, shape, dtype=torch.int32)
    expected = functional.pad(rows, (0, 0, 0, 1))[positions.long()]
    assert torch.equal(ops.gather(rows.detach(), positions), expected)

    gradient = torch.randn(*shape, dim + 3)[..., :dim]  # A slice, as `cat` hands back.
    expected.backward(gradient)
    sums = torch.ones(6, dim)
    ops.add_gathered_(sums, gradient, positions)
    torch.testing.assert_close(sums, rows.grad + 1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=6),
    st.sampled_from(DIMS),
    st.sampled_from(["sum", "mean", "weighted"]),
)
def test_pool_and_its_gradient(cpu_path, lengths, dim, kind):
    rows, mean = torch.randn(6, dim, requires_grad=True), kind == "mean"
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    positions = torch.randint(-1, 6, (sum(lengths),), dtype=torch.int32)
    weights = torch.randn(sum(lengths)) if kind == "weighted" else None
    expected = functional.embedding_bag(
        positions.long() + 1, functional.pad(rows, (0, 0, 1, 0)), offsets[:-1],
        mode="mean" if mean else "sum", per_sample_weights=weights, padding_idx=0,
    )  # fmt: skip
    torch.testing.assert_close(ops.pool(rows.detach(), positions, offsets, weights, mean), expected)

    gradient, sums = torch.randn(dim, len(lengths)).t(), torch.zeros(6, dim)
    expected.backward(gradient)
    ops.add_pooled_(sums, gradient, positions, offsets, weights, mean)
    torch.testing.assert_close(sums, rows.grad)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("at", [0, 7, 1023, 1024, 2998])
def test_the_first_nonfinite_value_is_found(cpu_path, bad, at):
    values = torch.full((3000,), torch.finfo().max)
    assert ops.first_nonfinite(values) is None
    values[at] = values[-1] = bad
    assert ops.first_nonfinite(values) == at


def test_unflatten_fills_tensors_of_any_layout_and_equal_prefix_sees_a_change():
    tensors, flat = [torch.zeros(2, 3).t(), torch.zeros(0), torch.zeros(4)], torch.arange(10.0)
    versions = [tensor._version for tensor in tensors]
    ops.unflatten_(tensors, flat)
    assert torch.equal(torch.cat([tensor.flatten() for tensor in tensors]), flat)
    assert [t._version - v for t, v in zip(tensors, versions, strict=True)] == [1, 0, 1]
    assert ops.equal_prefix(tensors, flat) == 3
    tensors[2][3] = 0
    assert ops.equal_prefix(tensors, flat) == 2


def test_kernels_refuse_what_would_read_or_write_out_of_bounds():
    rows, positions = torch.zeros(2, 4), torch.tensor([0, 2], dtype=torch.int32)
    with pytest.raises(IndexError, match="past the last row"):
        ops.gather(rows, positions)
    with pytest.raises(IndexError, match="past the last row"):
        ops.add_gathered_(rows, torch.zeros(2, 4), positions)
    for offsets in ([0, 3], [1, 2], [0, 2, 1]):
        with pytest.raises(IndexError, match="offsets"):
            ops.pool(rows, positions // 2, torch.tensor(offsets), None, False)
    with pytest.raises(ValueError, match="int32"):
        ops.gather(rows, positions.long())
    with pytest.raises(ValueError, match="gradients must be"):
        ops.add_gathered_(rows, torch.zeros(2, 3), positions)
    with pytest.raises(ValueError, match="no longer than flat"):
        ops.unflatten_([rows], torch.zeros(7))


def sampler_samples():
    weights, seed = torch.rand(2, 3, 700), torch.tensor(5)
    status = torch.zeros(6, dtype=torch.int64)
    draws = [
        (weights, 2, False, False, seed),
        (weights[0].t().half().requires_grad_(), 4, True, True, seed),
    ]
    bad = (-weights, 1, False, False, seed)
    return {"multinomial": draws, "multinomial_deferred": [(*d, status) for d in [*draws, bad]]}


def opcheck_samples():
    ids, rows = torch.tensor([[5, -1, 5], [2**62, 9, 9]]), torch.randn(4, 3)
    unique = ops.Unique(ids, (0, 2, 2))
    bags = unique.positions.flatten(), torch.tensor([0, 2, 2, 6])
    return sampler_samples() | {
        "gather": [(rows, unique.positions)],
        "pool": [(rows, *bags, None, True), (rows, *bags, torch.randn(6), False)],
        "add_gathered_": [(rows, torch.randn(2, 3, 3), unique.positions)],
        "add_pooled_": [(rows, torch.randn(3, 3), *bags, torch.randn(6), False)],
        "finite_prefix": [(rows,)],
        "equal_prefix": [([rows[:1], rows[1:]], rows.flatten().clone())],
        "unflatten_": [([torch.zeros(2, 2), torch.zeros(3).half()], torch.randn(7))],
        "flatten_checked": [([rows, rows.t().bfloat16()],), ([rows],)],
        "find_edits": [([rows[:1], rows[1:].half()], rows.flatten().clone())],
    }


@pytest.mark.parametrize("name", list(torch.ops.fleetps))
def test_every_registered_op_passes_opcheck(name):
    for arguments in opcheck_samples()[name]:
        results = torch.library.opcheck(getattr(torch.ops.fleetps, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({*torch.ops.fleetps} - {"equal_prefix"}))
def test_the_cuda_ops_pass_opcheck(name):
    for arguments in tree_map_only(torch.Tensor, to_gpu, opcheck_samples()[name]):
        results = torch.library.opcheck(getattr(torch.ops.fleetps, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def to_gpu(tensor):
    return tensor.detach().cuda().requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", list(ops.FLOATS))
def test_the_first_nonfinite_value_is_found_in_every_dtype(where, dtype):
    most = torch.finfo(dtype).max
    for values, first in [([], None), ([most, most], None), ([most, -math.inf, math.nan], 1)]:
        assert ops.first_nonfinite(torch.tensor(values, dtype=dtype, device=where)) == first
    assert ops.first_nonfinite(torch.tensor([1, math.nan], dtype=dtype, device=where)) == 1
