"""`wire_dtype="bfloat16"`, against plain torch rounding at the same places."""

import contextlib
import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from proxy import Proxy
from support import JOBS, Net, assert_same, batches, exact, plain_step
from test_saving_jobs import tensors_of
from torch import nn, optim

from fleetps import ConfigurationError, SparseEmbedding, fleet
from fleetps.protocol import messages as m
from fleetps.transport import codec

LARGEST = torch.finfo(torch.bfloat16).max
FINE = 1 + 2**-12  # bfloat16 rounds it to 1.


def rounded(values):
    return values.bfloat16().float()


def test_every_float_arrives_as_torch_rounds_it_but_a_finite_one_stays_finite(cpu_path):
    """Each upper half, with the lower halves around a tie."""
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lower).view(np.float32).ravel()
    sent = torch.from_numpy(values)
    expected = rounded(torch.where(sent.isfinite(), sent.clamp(-LARGEST, LARGEST), sent))
    floats = [values, codec.Joined(np.split(values, [0, 5, 1001]))]
    reply = m.Met(rows=floats, values=[([3], np.arange(3)), ([1], np.array([FINE]))])
    frames = codec.encode(m.Response(0, 1, reply, is_rounded=True))
    arrived = codec.Decoder(m.ToWorker).decode(frames).reply
    whole, joined = map(torch.from_numpy, arrived.rows)
    for got in (whole, joined):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit()[~sent.isnan()], sent.signbit()[~sent.isnan()])
    assert [each.tolist() for _, each in arrived.values] == [[0, 1, 2], [FINE]]


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_steps_and_lookups_take_half_the_bytes(processes, monkeypatch, mode):
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", "0")
    with contextlib.closing(Proxy(*processes.serve())) as proxy:
        fleet.init(servers=proxy.endpoint)
        dense, table = nn.Parameter(torch.zeros(100_000)), SparseEmbedding("t", 500)
        inner, carried = optim.SGD([dense, *table.parameters()], lr=0.1), {}
        for dtype in ("float32", "bfloat16"):
            optimizer = fleet.distributed_optimizer(inner, exact(mode=mode, wire_dtype=dtype))
            before = len(proxy.carried)
            optimizer.minimize(dense.sum() + table(torch.arange(200)).sum())
            carried[dtype] = len(proxy.carried) - before
        fleet.stop_worker()
    assert carried == pytest.approx({"float32": 1_600_000, "bfloat16": 800_000}, rel=0.02)


@pytest.mark.parametrize(
    ("mode", "prefetches"), [("async", False), ("async", True), ("sync", False)]
)
def test_training_equals_plain_torch_with_rounded_gradients_and_weights(servers, mode, prefetches):
    model = Net()
    masters, oracle = copy.deepcopy(model), copy.deepcopy(model)
    oracle.table.weight.data = rounded(oracle.table.weight.data)  # The dense ones start unrounded.
    plain, inner = (optim.SGD(each.parameters(), lr=0.125) for each in (masters, model))
    optimizer = fleet.distributed_optimizer(inner, exact(mode=mode, wire_dtype="bfloat16"))
    data = batches(8)
    for batch in fleet.prefetch(data, lambda b: {model.table: b[0]}) if prefetches else data:
        optimizer.minimize(model(batch))
        gradients = torch.autograd.grad(oracle(batch), list(oracle.parameters()))
        for master, gradient in zip(masters.parameters(), gradients, strict=True):
            master.grad = rounded(gradient.to_dense())
        plain.step()
        oracle.load_state_dict({key: rounded(v) for key, v in masters.state_dict().items()})
        # `state_dict()` would fetch the servers' exact values.
        assert all(map(torch.equal, model.hidden.parameters(), oracle.hidden.parameters()))
    fleet.stop_worker()
    assert_same(model, masters, tolerance=1e-6)


class Fine(nn.Module):
    """After a step every value is `FINE`, and after two their momentum has more than 8 bits."""

    def __init__(self, **strategy):
        super().__init__()
        self.dense = nn.Parameter(torch.ones(20_000))
        self.stock = nn.Embedding.from_pretrained(torch.ones(9, 2), freeze=False, sparse=True)
        self.named = SparseEmbedding("t", 2)
        self.named.assign(torch.arange(9), torch.ones(9, 2))
        inner = optim.SGD(self.parameters(), lr=FINE - 1, momentum=FINE - 1, maximize=True)
        strategy = fleet.DistributedStrategy(wire_dtype="bfloat16", **strategy)
        self.optimizer = fleet.distributed_optimizer(inner, strategy)

    def step(self):
        ids = torch.arange(9)
        self.optimizer.minimize(self.dense.sum() + self.stock(ids).sum() + self.named(ids).sum())


def values_of(*tensors):
    return {value for tensor in tensors for value in torch.as_tensor(tensor).unique().tolist()}


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_all_that_outlasts_a_step_is_exact(tmp_path, mode):
    fleet.init(servers=2)
    model = Fine(mode=mode, max_pending=0)
    model.step()
    assert values_of(model.dense, model.stock(torch.arange(9)), model.named(torch.arange(9))) == {1}
    assert values_of(model.named.export()[1], model.stock.state_dict()["weight"]) == {FINE}

    fleet.save_inference_model(tmp_path / "exported", model=model)
    files = [safetensors.torch.load_file(path) for path in tmp_path.glob("exported/*/*")]
    floats = [each for file in files for each in file.values() if each.is_floating_point()]
    assert (len(floats), values_of(*floats)) == (3, {FINE})

    fleet.save_persistables(tmp_path / "saved")
    dense, rows = (tensors_of(tmp_path / "saved", kind) for kind in ("dense", "rows"))
    weights = [piece["values"][0] for piece in dense] + [piece["values"][:, :2] for piece in rows]
    assert values_of(*weights) == {FINE}

    fleet.barrier_worker()
    assert values_of(model.state_dict()["dense"]) == {FINE}
    model.step()
    state = model.optimizer.state_dict()["state"]
    assert values_of(*(each["momentum_buffer"].abs() for each in state.values())) == {FINE}
    fleet.load_model(tmp_path / "saved")
    assert values_of(model.dense) == {FINE}
    model.step()
    fleet.stop_worker()
    (last,) = values_of(model.dense, model.stock.weight)
    assert last == pytest.approx(1 + 2**-11, abs=1e-6)


@pytest.mark.parametrize("max_pending", [0, 2])
@pytest.mark.parametrize("count", [1, 2])
def test_rounded_weights_are_no_edit_so_small_steps_add_up_around_a_real_one(count, max_pending):
    fleet.init(servers=count)
    weight, frozen = nn.Parameter(torch.ones(20_000)), nn.Parameter(torch.full((3,), FINE))
    inner = optim.SGD([weight, frozen], lr=FINE - 1, maximize=True)
    strategy = fleet.DistributedStrategy(wire_dtype="bfloat16", max_pending=max_pending)
    optimizer = fleet.distributed_optimizer(inner, strategy)
    for step in range(10):
        if step == 6:
            weight.data[0] = 2 + 2**-10
        optimizer.minimize(weight.sum())
    assert values_of(weight[1:]) == {1}
    fleet.barrier_worker()
    assert weight[0].item() == 2 + 2**-10 + 4 * 2**-12
    assert (values_of(weight[1:]), values_of(frozen)) == ({1 + 10 * 2**-12}, {FINE})


def test_edits_after_every_step_turn_it_off_and_so_erase_no_updates(caplog):
    weights = [nn.Parameter(torch.ones(4)) for _ in range(2)]
    plain, inner = (optim.SGD([weight], lr=1e-3) for weight in weights)
    strategy = fleet.DistributedStrategy(wire_dtype="bfloat16", max_pending=0)
    for weight, each in zip(
        weights, (plain, fleet.distributed_optimizer(inner, strategy)), strict=True
    ):
        for _ in range(100):
            plain_step(weight.sum(), each)
            weight.data.mul_(1 - 1e-4)
    torch.testing.assert_close(*weights, atol=2**-8, rtol=0)
    assert caplog.text.count("travel as float32") == 1


def test_loads_leave_it_on():
    model = nn.Linear(1, 1, bias=False)
    strategy = fleet.DistributedStrategy(wire_dtype="bfloat16", max_pending=0)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), lr=1.0), strategy)
    for _ in range(3):
        model.load_state_dict({"weight": torch.tensor([[FINE + 1]])})
        optimizer.minimize(model.weight.sum())
    assert model.weight.item() == 1


def test_the_largest_gradients_and_weights_stay_finite():
    largest = torch.finfo(torch.float32).max
    weight = nn.Parameter(torch.tensor([0, largest]))
    optimizer = fleet.distributed_optimizer(
        optim.SGD([weight], lr=1.0), exact(wire_dtype="bfloat16")
    )
    optimizer.minimize(weight[0] * largest)
    assert weight.tolist() == [-LARGEST, LARGEST]


def test_sync_workers_may_differ_in_it_and_the_mean_is_taken_in_float32(processes):
    script = """
strategy.wire_dtype = ["bfloat16", "float32"][rank]
fleet.distributed_optimizer(optimizer, strategy)
optimizer.minimize(dense.sum() * (1 + 2**-12))
assert dense.unique().item() == [1, 1 + 2**-13][rank]
"""
    arguments = JOBS / "traced.py", "sync", 0, f"end={script}"
    for worker in processes.workers(2, processes.serve(), *arguments):
        worker.finish()
    assert [result["dense"] for result in processes.results(2)] == [[[1 + 2**-13]] * 2] * 2


@pytest.mark.parametrize("value", ["float16", "bf16", torch.bfloat16, None])
def test_another_value_is_refused(value):
    with pytest.raises(ConfigurationError, match=r"wire_dtype is .*'float32' or 'bfloat16'"):
        fleet.DistributedStrategy(wire_dtype=value)


def test_geo_mode_refuses_it_at_first_and_later():
    inner = optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    for _ in range(2):
        with pytest.raises(ConfigurationError, match=r"wire_dtype would round .* geo mode"):
            fleet.distributed_optimizer(inner, exact(mode="geo", wire_dtype="bfloat16"))
        fleet.distributed_optimizer(inner, exact(mode="geo"))
