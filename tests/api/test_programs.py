"""A loaded model as a program of torch.export and of ONNX, against the model itself."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fleetps
from fleetps import ConfigurationError, SparseEmbedding, SparseEmbeddingBag, fleet
from fleetps.serving import programs

KNOWN = torch.cat([torch.arange(-600, 600) * 2**52 + 1, torch.tensor([-(2**63), 0, 2**53])])
UNKNOWN = torch.tensor([2**63 - 1, 2, 2**53 + 2, 1 - 2**63])
DYNAMIC = [{0: Dim.DYNAMIC}] * 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = SparseEmbedding("user", 3, padding_idx=0)
        self.fixed = SparseEmbeddingBag("user", 3, mode="mean", padding_idx=0)
        self.means = SparseEmbeddingBag("user", 3, mode="mean", padding_idx=1)
        self.sums = SparseEmbeddingBag("last", 2, include_last_offset=True)
        self.empty, self.stock = SparseEmbedding("empty", 1), nn.Embedding(4, 1, sparse=True)
        self.out = nn.Linear(16, 2)

    def forward(self, ids, flat, offsets, weights):
        bounds = torch.cat([offsets, offsets.new_full((1,), flat.shape[0] - 1)])
        parts = (
            self.users(ids).flatten(1), self.fixed(ids), self.means(flat, offsets),
            self.sums(flat, bounds, weights), self.empty(ids[:, 0]), self.stock(ids[:, 0] & 3),
        )  # fmt: skip
        return torch.cat([rows := torch.cat(parts, 1), self.out(rows)], 1)


def inputs(batch):
    special = torch.cat([UNKNOWN, KNOWN[-3:], torch.tensor([1])])
    pool = torch.cat([KNOWN, special.repeat(100)])
    ids, flat = (pool[torch.randint(len(pool), size)] for size in ((batch, 2), (3 * batch,)))
    offsets = torch.randint(3 * batch - 1, (batch,)).sort().values
    return ids, flat, offsets * (torch.arange(batch) > 0), torch.rand(3 * batch)


def load(folder, row_dtype="float32"):
    """Some of its rows come from a delta."""
    model, last = Model(), torch.cat([UNKNOWN[:1], KNOWN[-31:]])
    for ids in (KNOWN[:900], KNOWN[800:]):
        model.users.assign(ids, torch.randn(len(ids), 3))
        model.sums.assign(last, torch.randn(len(last), 2))
        fleet.save_inference_model(folder, model=model, delta=True, row_dtype=row_dtype)
    return fleetps.load_inference_model(Model(), folder)


def test_a_program_predicts_the_same_without_fleetps(tmp_path, processes):
    model = load(tmp_path / "export", "float16")
    program = torch.export.export(model, inputs(5), dynamic_shapes=DYNAMIC)
    assert sum(c.shape == (len(KNOWN) + 1, 3) for c in program.constants.values()) == 1
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save([(each, model(*each)) for each in map(inputs, (1, 400))], tmp_path / "cases.pt")
    script = """if True:
        import sys, torch
        sys.modules["fleetps"] = None
        program = torch.export.load("model.pt2").module()
        for inputs, expected in torch.load("cases.pt"):
            torch.testing.assert_close(program(*inputs), expected)
        print("they are equal")
    """
    (tmp_path / "run.py").write_text(script)
    assert "they are equal" in processes.python("run.py").finish()


@pytest.mark.filterwarnings("ignore")
def test_onnx_predicts_the_same_in_onnxruntime(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # The newest Python may have no wheel of it.
    model, path = load(tmp_path / "export", "int8"), tmp_path / "model.onnx"
    torch.onnx.export(model, inputs(5), path, dynamic_shapes=DYNAMIC, verbose=False)
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    for given in map(inputs, (1, 400)):
        (found,) = session.run(None, {n: t.numpy() for n, t in zip(names, given, strict=True)})
        torch.testing.assert_close(torch.from_numpy(found), model(*given))


def trained_and_loaded(folder):
    def make():
        return nn.Sequential(SparseEmbedding("user", 3), nn.Linear(3, 1))

    (trained := make())[0].assign(KNOWN, torch.randn(len(KNOWN), 3))
    fleet.save_inference_model(folder, model=trained)
    return trained, fleetps.load_inference_model(make(), folder)


def test_a_table_too_large_for_onnx_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    _, model = trained_and_loaded(tmp_path)
    monkeypatch.setattr(programs, "MAX_ONNX_BYTES", 1000)
    with pytest.raises(Exception, match=r"'user' takes 23.5 KiB, and an ONNX.*RowsAsInputs"):
        torch.onnx.export(model, (KNOWN[:5],), verbose=False)


def test_a_table_past_the_limit_is_refused_and_its_rows_can_be_inputs(tmp_path, monkeypatch):
    (trained, model), ids = trained_and_loaded(tmp_path), KNOWN[:5]
    monkeypatch.setattr(programs.machine, "memory_bytes", lambda: 1000)
    with pytest.raises(ConfigurationError, match=r"memory allows.*RowsAsInputs"):
        torch.export.export(model, (ids,))
    dense, shapes = fleetps.RowsAsInputs(model), torch.export.ShapesCollection()
    shapes[rows := model[0](ids)] = shapes[ids] = {0: Dim("batch")}
    program = torch.export.export(dense, ({"0": rows}, ids), dynamic_shapes=shapes)
    assert not program.constants
    assert program.module()({"0": model[0](KNOWN)}, KNOWN).equal(model(KNOWN))
    with pytest.raises(ConfigurationError, match=r"names among \['0'\]"):
        dense({"1": rows}, ids)
    with pytest.raises(ConfigurationError, match="more often"):
        dense({"0": []}, ids)
    with pytest.raises(fleetps.FleetError, match="load_inference_model"):
        torch.export.export(trained, (ids,))
