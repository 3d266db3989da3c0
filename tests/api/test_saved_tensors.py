"""Buffers of every dtype and layout come back from a checkpoint and from an export."""

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import fleetps
from fleetps import CheckpointError, fleet

DTYPES = [
    torch.complex32, torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64,
    torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2,
    torch.bfloat16, torch.int8,
]  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore:.*(ComplexHalf|Sparse|quantize)")


def of_every_dtype():
    buffers = {"odd": torch.rand(3) < 0.5, "conjugate": torch.randn(2, dtype=torch.cdouble).conj()}
    for number, dtype in enumerate(DTYPES):
        values = torch.randint(60, (3, 2 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        forms = {"matrix": values, "column": values[:, 1], "one": values[0, 0], "empty": values[:0]}
        buffers |= {f"{form}{number}": tensor for form, tensor in forms.items()}
    return buffers


def holding(buffers):
    model = nn.Linear(2, 2)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def start(buffers):
    fleet.init()
    model = fleet.distributed_model(holding(buffers))
    fleet.distributed_optimizer(optim.SGD(model.parameters()))
    return model


def contents(model):
    def bytes_of(tensor):
        return tensor.resolve_conj().reshape(-1, 1).clone().reshape(-1).view(torch.uint8).tolist()

    return {name: (t.dtype, t.shape, bytes_of(t)) for name, t in model.state_dict().items()}


def test_a_checkpoint_holds_every_dtype_and_empty_buffers(tmp_path):
    saved = start(of_every_dtype())
    fleet.save_persistables(tmp_path)
    fleet.stop_worker()
    model = start(of_every_dtype())
    assert fleet.load_model(tmp_path) == ([], [], [])
    assert contents(model) == contents(saved)


@pytest.mark.parametrize("on_meta", [False, True])
def test_an_export_holds_every_dtype_and_empty_buffers(tmp_path, on_meta):
    saved = start(of_every_dtype())
    fleet.save_inference_model(tmp_path)
    model = holding(of_every_dtype())
    served = fleetps.load_inference_model(model.to("meta") if on_meta else model, tmp_path)
    assert contents(served) == contents(saved)
    (file,) = tmp_path.glob("*/weights.safetensors")
    assert safetensors.torch.load_file(file)["weight"].equal(saved.weight)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_checkpoint_holds_a_sparse_buffer_without_its_zeros(tmp_path, layout):
    def graph(edges):
        ends, size = torch.randint(10**6, (2, edges)), (10**6, 10**6)
        entries = torch.sparse_coo_tensor(ends, torch.rand(edges), size).coalesce()
        return entries.to_sparse(layout=layout)

    saved = start({"graph": graph(5)})
    fleet.save_persistables(tmp_path)
    with pytest.raises(CheckpointError, match="'graph', which is no dense tensor"):
        fleet.save_inference_model(tmp_path / "export")
    fleet.stop_worker()
    model = start({"graph": graph(3)})
    fleet.load_model(tmp_path)
    torch.testing.assert_close(model.graph, saved.graph)


@pytest.mark.parametrize("save", [fleet.save_persistables, fleet.save_inference_model])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: torch.ones(2, device="meta"),
    ],
)
def test_a_buffer_that_no_file_can_hold_is_named(tmp_path, save, make):
    start({"scale": make()})
    with pytest.raises(CheckpointError, match=r"'scale' is .*Nothing was saved"):
        save(tmp_path)
    assert not list(tmp_path.iterdir())
