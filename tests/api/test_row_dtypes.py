"""Embeddings whose rows have 16 bits on the servers."""

import copy

import pytest
import torch
from support import exact

from fleetps import (
    CheckpointError,
    ConfigurationError,
    FleetError,
    SparseEmbedding,
    SparseEmbeddingBag,
    fleet,
)

IDS = torch.arange(300)


@pytest.mark.parametrize("kind", [SparseEmbedding, SparseEmbeddingBag])
@pytest.mark.parametrize("row_dtype", ["bfloat16", "float16"])
def test_updates_too_small_for_the_type_add_up_as_in_float32(kind, row_dtype):
    table = copy.deepcopy(kind("t", 8, row_dtype=row_dtype))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 1e-4), exact())
    table.assign(IDS, torch.ones(len(IDS), 8))
    for _ in range(100):
        optimizer.minimize(table(IDS[:, None]).sum())
    rows = table(IDS[:, None]).detach()
    assert rows.dtype == torch.float32 and rows.equal(rows.to(getattr(torch, row_dtype)).float())
    assert rows.mean().item() == pytest.approx(0.99, abs=5e-4)


def test_a_checkpoint_is_float32_and_loads_into_any_row_dtype(tmp_path):
    def start(row_dtype, servers):
        fleet.init(servers=servers)
        table = SparseEmbedding("t", 5, init_scale=1, row_dtype=row_dtype)
        return table, fleet.distributed_optimizer(torch.optim.Adam(table.parameters()), exact())

    def train(table, optimizer):
        for _ in range(3):
            optimizer.minimize(table(IDS).square().sum())
        return table(IDS).detach()

    saved, later = {}, {}
    for row_dtype in ("float32", "bfloat16"):
        saved[row_dtype] = train(*(trained := start(row_dtype, 1)))
        fleet.save_persistables(tmp_path / row_dtype)
        later[row_dtype] = train(*trained)
        fleet.stop_worker()
    for row_dtype in ("float32", "bfloat16", "float16"):
        table, optimizer = start(row_dtype, 2)
        for source, rows in saved.items():
            fleet.load_model(tmp_path / source)
            assert table(IDS).equal(rows.to(getattr(torch, row_dtype)).float())
            assert train(table, optimizer).equal(later[source]) == (source == row_dtype)
        fleet.stop_worker()


def test_a_value_beyond_float16_is_refused_by_assign_and_by_a_load(tmp_path):
    SparseEmbedding("t", 2).assign(IDS[:1], large := torch.tensor([[1, 70_000.0]]))
    fleet.save_persistables(tmp_path)
    fleet.stop_worker()
    fleet.init()
    table = SparseEmbedding("t", 2, row_dtype="float16")
    table.assign(IDS[:1], torch.ones(1, 2))
    with pytest.raises(FleetError, match="table 't' is too large for its row_dtype, float16"):
        table.assign(IDS[:1], large)
    with pytest.raises(
        CheckpointError, match="too large for table 't', whose row_dtype is float16"
    ):
        fleet.load_model(tmp_path)
    assert table(IDS[:1]).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"row_dtype": "int8"}, "Make it 'float32', 'bfloat16' or 'float16'"),
        ({"row_dtype": torch.float16}, "row_dtype=torch.float16"),
        ({"row_dtype": "float16", "init_scale": 1e5}, "at most 8,000"),
    ],
)
def test_a_row_dtype_that_cannot_work_is_refused(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        SparseEmbedding("t", 2, **options)
