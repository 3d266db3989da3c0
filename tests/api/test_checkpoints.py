"""Saving and loading, with this process as the one worker."""

import copy
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import internals
import pytest
import safetensors.numpy
import torch
from manual import blocks
from support import ROOT, Net, assert_same, batches, exact, plain_step
from torch import nn, optim

import fleetps
from fleetps import CheckpointError, SparseEmbedding, fleet

FORMAT_1 = ROOT / "tests" / "checkpoints" / "format-1"


class Model(nn.Module):
    """One of everything that a checkpoint holds."""

    def __init__(self, features=("user",), width=6, entry=None):
        super().__init__()
        self.named = nn.ModuleList(SparseEmbedding(name, 3, entry=entry) for name in features)
        self.stock = nn.Embedding(Net.ROWS, 2, sparse=True)
        self.hidden = nn.Linear(3 * (2 + 3 * len(features)), width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.out = nn.Linear(width, 1)

    def forward(self, batch):
        ids, targets = batch
        rows = torch.cat([self.stock(ids), *(table(ids * 2**50 - 7) for table in self.named)], 2)
        return (
            (self.out(self.norm(self.hidden(rows.flatten(1))).tanh())[:, 0] - targets)
            .square()
            .mean()
        )


def adam(model):
    return [optim.Adam(model.parameters(), lr=0.05, amsgrad=True)]


def momentum(model):
    return [optim.SGD(model.parameters(), lr=0.05, momentum=0.9, dampening=0.5)]


def on_the_worker(model):
    tables = [model.stock.weight, *model.named.parameters()]
    dense = [p for p in model.parameters() if not any(p is table for table in tables)]
    return [optim.NAdam(dense, lr=0.05), optim.Adagrad(tables, lr=0.1, lr_decay=0.1)]


class Run:
    """A job of its own, which ends the one before it."""

    def __init__(self, servers=1, seed=0, make=adam, strategy=None, **shape):
        if internals.has_job():
            fleet.stop_worker()
        fleet.init(servers=servers)
        torch.manual_seed(seed)
        self.model = fleet.distributed_model(Model(**shape))
        self.optimizers = [
            fleet.distributed_optimizer(inner, strategy or exact()) for inner in make(self.model)
        ]

    def train(self, first, last):
        for batch in batches(last)[first:]:
            plain_step(self.model(batch), *self.optimizers)
        return self

    def everything(self):
        fleet.barrier_worker()
        rows = {table.name: table.export() for table in self.model.named}
        steps = [optimizer.global_step for optimizer in self.optimizers]
        return copy.deepcopy((dict(self.model.state_dict()), rows, steps))


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("before", "after", "make", "mode"),
    [
        (1, 1, adam, "async"),
        (2, 3, adam, "async"),
        (5, 2, momentum, "sync"),
        (3, 1, on_the_worker, "async"),
        (1, 4, adam, "geo"),
    ],
)
def test_five_steps_a_save_a_load_and_five_more_equal_ten(tmp_path, before, after, make, mode):
    options = {"make": make, "strategy": exact(mode=mode, k_steps=3)}
    ten = Run(**options).train(0, 10).everything()
    Run(before, **options).train(0, 5)
    fleet.save_persistables(tmp_path)
    resumed = Run(after, seed=1, **options)
    assert fleet.load_model(tmp_path) == ([], [], [])
    assert [optimizer.global_step for optimizer in resumed.optimizers][-1] == 5
    torch.testing.assert_close(resumed.train(5, 10).everything(), ten, rtol=1e-4, atol=1e-4)


def test_a_resumed_job_equals_plain_torch(tmp_path):
    model = Net()
    oracle = copy.deepcopy(model)
    plain = optim.Adagrad(oracle.parameters(), lr=0.1)
    for first in (0, 5):
        fleet.init(servers=2 + first)
        optimizer = fleet.distributed_optimizer(optim.Adagrad(model.parameters(), lr=0.1), exact())
        if first:
            fleet.load_model(tmp_path)
        for batch in batches(10)[first : first + 5]:
            optimizer.minimize(model(batch))
            plain_step(oracle(batch), plain)
        fleet.save_persistables(tmp_path)
        assert_same(model, oracle)
        fleet.stop_worker()
        model = Net()


def test_a_save_does_not_disturb_pushes_in_flight_and_holds_them(tmp_path):
    undisturbed = Run(strategy=fleet.DistributedStrategy()).train(0, 8).everything()
    run = Run(2, strategy=fleet.DistributedStrategy()).train(0, 4)
    fleet.save_persistables(tmp_path)
    assert_equal(run.train(4, 8).everything()[0]["out.weight"], undisturbed[0]["out.weight"])
    fleet.load_model(tmp_path)
    assert run.optimizers[0].global_step == 4


def test_a_load_in_mid_run_rolls_everything_back_each_time(tmp_path):
    run = Run(2).train(0, 2)
    fleet.save_persistables(tmp_path)
    saved, later = run.everything(), run.train(2, 9).everything()
    for _ in range(2):
        fleet.load_model(tmp_path)
        assert_equal(run.everything(), saved)
        assert_equal(run.train(2, 9).everything(), later)


@pytest.mark.parametrize("is_new_job", [False, True])
@pytest.mark.parametrize(("make", "mode"), [(adam, "geo"), (on_the_worker, "async")])
def test_training_goes_on_after_a_load_under_inference_mode(tmp_path, make, mode, is_new_job):
    strategy = exact(mode=mode, k_steps=3)
    run = Run(make=make, strategy=strategy).train(0, 5)
    fleet.save_persistables(tmp_path)
    ten = run.train(5, 10).everything()
    if is_new_job:
        run = Run(seed=1, make=make, strategy=strategy)
    with torch.inference_mode():
        fleet.load_model(tmp_path)
    torch.testing.assert_close(run.train(5, 10).everything(), ten, rtol=1e-4, atol=1e-4)


def test_a_load_before_wrapping_reaches_the_model_when_it_is_wrapped(tmp_path):
    ten = Run(make=on_the_worker).train(0, 10).everything()
    Run(2, make=on_the_worker).train(0, 5)
    fleet.save_persistables(tmp_path)
    fleet.stop_worker()

    def load_first(model):
        with pytest.raises(CheckpointError, match="after distributed_optimizer"):
            fleet.load_model(tmp_path, strict=False)
        fleet.load_model(tmp_path)
        return on_the_worker(model)

    assert_equal(Run(3, seed=1, make=load_first).train(5, 10).everything(), ten)


def test_large_tables_travel_in_many_pieces(tmp_path):
    ids, rows = torch.arange(150_000) * 977, torch.randn(150_000, 8)
    for servers in (3, 2):
        fleet.init(servers=servers)
        table, dense = SparseEmbedding("t", 8), nn.Parameter(torch.randn(1_000_003))
        fleet.distributed_optimizer(optim.SGD([dense]))
        if servers == 3:
            table.assign(ids, rows)
            fleet.save_persistables(tmp_path)
            saved = dense.detach().clone()
        else:
            fleet.load_model(tmp_path)
        assert_equal((table.export(), dense.detach()), ((ids, rows), saved))
        fleet.stop_worker()
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*.safetensors")]
    assert len(sizes) > 12
    assert max(sizes) < 1.01 * 2**20


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(b'"updates": ') + 11 if path.suffix == ".json" else -1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("trained_steps", [0, 3])  # Rows are read once, or checked first.
def test_any_missing_cut_or_altered_file_is_named_and_nothing_is_loaded(tmp_path, trained_steps):
    Run(2, make=on_the_worker).train(0, 6)
    fleet.save_persistables(tmp_path)
    run = Run(3, seed=1, make=on_the_worker).train(0, trained_steps)
    before, files = run.everything(), [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 9
    for path in files:
        whole = path.read_bytes()
        for damage in (cut, flip, type(path).unlink):
            damage(path)
            with pytest.raises(CheckpointError, match=path.name):
                fleet.load_model(tmp_path)
            assert_equal(run.everything(), before)
            path.write_bytes(whole)
    fleet.load_model(tmp_path)
    assert run.optimizers[0].global_step == 6


def test_a_manifest_that_an_editor_has_saved_again_still_loads(tmp_path):
    saved = Run().train(0, 2).everything()
    fleet.save_persistables(tmp_path)
    path = tmp_path / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=8, sort_keys=True)
    path.write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    run = Run(seed=1)
    fleet.load_model(tmp_path)
    assert_equal(run.everything(), saved)


def test_a_later_format_or_another_programs_folder_is_named(tmp_path):
    Run()
    with pytest.raises(CheckpointError, match="nowhere is not a folder"):
        fleet.load_model(tmp_path / "nowhere")
    (tmp_path / "manifest.json").write_text('{"name": "my extension"}')
    for call in (fleet.save_persistables, fleet.load_model):
        with pytest.raises(CheckpointError, match="not from fleetps"):
            call(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": "fleetps checkpoint", "version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        fleet.load_model(tmp_path)


def test_a_model_that_gained_a_feature_is_refused_or_takes_what_matches(tmp_path):
    state, rows, _ = Run(2).train(0, 5).everything()
    fleet.save_persistables(tmp_path)
    run = Run(3, seed=1, features=("item", "user"))
    before = run.everything()
    with pytest.raises(CheckpointError, match=r"(?s)table 'item'.*hidden.weight: dense \[6, 24\]"):
        fleet.load_model(tmp_path)
    assert_equal(run.everything(), before)

    missing, unexpected, (mismatched,) = fleet.load_model(tmp_path, strict=False)
    assert (missing, unexpected) == (["table 'item'"], [])
    assert mismatched.startswith("hidden.weight")
    loaded, loaded_rows, _ = run.everything()
    assert_equal(loaded_rows["user"], rows["user"])
    assert_equal(loaded.pop("hidden.weight"), before[0]["hidden.weight"])
    assert_equal(loaded, {name: state.get(name, torch.empty(0, 3)) for name in loaded})
    moments = run.optimizers[0].state_dict()["state"].values()
    assert sorted(int(each["step"]) for each in moments) == [5] * 5  # The new layer has none yet.


def test_another_optimizer_takes_the_weights_and_starts_its_state_afresh(tmp_path):
    state, rows, _ = Run(2).train(0, 5).everything()
    fleet.save_persistables(tmp_path)
    fresh = Run(make=momentum)
    fresh.model.load_state_dict(state)
    fresh.model.named[0].assign(*rows["user"])
    expected = fresh.train(5, 8).everything()[:2]
    run = Run(seed=1, make=momentum).train(0, 2)
    with pytest.raises(CheckpointError, match=r"optimizer state, SGD here, Adam\(amsgrad\) in"):
        fleet.load_model(tmp_path)
    assert len(fleet.load_model(tmp_path, strict=False).mismatched) == 7
    assert_equal(run.train(5, 8).everything()[:2], expected)


def test_parameters_go_by_name_if_they_moved_and_by_order_if_they_were_renamed(tmp_path):
    def start(names):
        fleet.init()
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        fleet.distributed_optimizer(optim.SGD(fleet.distributed_model(model).parameters()))
        return model

    saved = start("ab")
    fleet.save_persistables(tmp_path)
    for names, first in (("ba", "a"), ("xy", "x"), ("bx", "x")):
        fleet.stop_worker()
        model = start(names)
        fleet.load_model(tmp_path)
        assert_equal(model[first].weight, saved["a"].weight)


def start_with_tables(*names):
    if internals.has_job():
        fleet.stop_worker()
    fleet.init()
    model = nn.ModuleDict({name: nn.Embedding(5, 2, sparse=True) for name in names})
    fleet.distributed_optimizer(optim.SGD(fleet.distributed_model(model).parameters()))
    return model


@pytest.mark.parametrize(("others", "strict"), [(["user"], True), ([], True), ([], False)])
def test_a_match_by_order_warns_with_both_names_and_is_in_the_result(
    tmp_path, caplog, others, strict
):
    saved = start_with_tables(*others, "author")
    fleet.save_persistables(tmp_path)
    assert (fleet.load_model(tmp_path).by_order, caplog.text) == ({}, "")
    model = start_with_tables(*others, "music")
    result = fleet.load_model(tmp_path, strict=strict)
    assert_equal(model.music(torch.arange(5)), saved.author.weight)
    assert result.by_order == {"music.weight": "author.weight"}
    for text in (caplog.text, str(result), repr(result)):
        assert "music.weight" in text and "author.weight" in text and "user" not in text


def test_a_model_that_adopts_a_checkpoint_under_other_names_is_warned(tmp_path, caplog):
    start_with_tables("user", "author")
    fleet.save_persistables(tmp_path)
    fleet.stop_worker()
    fleet.init()
    fleet.load_model(tmp_path)
    model = nn.ModuleDict({name: nn.Embedding(5, 2, sparse=True) for name in ("user", "music")})
    fleet.distributed_optimizer(optim.SGD(fleet.distributed_model(model).parameters()))
    assert "'music.weight' from 'author.weight'" in caplog.text


def test_a_new_table_keeps_its_rows_where_the_load_is_not_strict(tmp_path):
    start_with_tables("user", "author")
    fleet.save_persistables(tmp_path)
    model = start_with_tables("user", "music")
    fresh = model.music(torch.arange(5))
    result = fleet.load_model(tmp_path, strict=False)
    assert (result, result.by_order) == ((["music.weight"], ["author.weight"], []), {})
    assert_equal(model.music(torch.arange(5)), fresh)


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(2, 2, bias=False), lambda: nn.Parameter(torch.ones(2))]
)
def test_parameters_with_no_name_of_their_own_are_warned_of_once_one_is_gone(
    tmp_path, caplog, make
):
    def start(count):
        fleet.init()
        parts = [make() for _ in range(count)]
        fleet.distributed_optimizer(optim.SGD(getattr(part, "weight", part) for part in parts))
        return parts

    start(3)
    fleet.save_persistables(tmp_path)
    assert (fleet.load_model(tmp_path).by_order, caplog.text) == ({}, "")
    fleet.stop_worker()
    start(2)
    assert len(fleet.load_model(tmp_path, strict=False).by_order) == 2
    assert "by their order" in caplog.text


def test_the_result_of_a_load_is_still_a_tuple_of_three_lists(tmp_path):
    start_with_tables("author")
    fleet.save_persistables(tmp_path)
    start_with_tables("music")
    missing, unexpected, mismatched = result = fleet.load_model(tmp_path)
    assert result == (missing, unexpected, mismatched) == ([], [], [])
    assert list(result._asdict()) == ["missing", "unexpected", "mismatched"]
    for again in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert (again, again.by_order) == (result, {"music.weight": "author.weight"})
    earlier = pickle.loads(b"\x80\x02cfleetps.worker.matching\nUnmatched\n]]]\x87\x81.")
    assert (earlier, earlier.by_order, type(earlier)) == (result, {}, type(result))


@pytest.mark.parametrize(
    "features", [["user", "music", "item"], ["item", "user", "a", "b"], ["music", "item", "user"]]
)
def test_the_recipe_for_a_new_feature_keeps_the_scores_and_trains_on(
    tmp_path, monkeypatch, features
):
    monkeypatch.chdir(tmp_path)
    recipe = blocks("py")["docs/checkpoints.md-0"]
    definitions, _, tuesday = recipe.partition("old, new = ")
    ids, names = torch.randint(50, (64, 4)), {}
    batch = dict(zip(["user", "item", "music", "a"], ids.T, strict=True)) | {"b": ids[:, 0]}

    def train(model, optimizer):
        for _ in range(20):
            optimizer.minimize((model(batch) - ids.sum(1) % 2).square().mean())
        fleet.barrier_worker()
        return model(batch).detach()

    exec(definitions, names)
    model = fleet.distributed_model(names["Model"](["user", "item"]))
    scores = train(model, fleet.distributed_optimizer(optim.Adam(model.parameters(), lr=0.02)))
    fleet.save_persistables("monday")
    fleet.save_inference_model("monday-export")
    fleet.stop_worker()

    fleet.init(servers=2)
    exec("old, new = " + tuesday.replace('["user", "music", "item"]', repr(features)), names)
    model, layer = names["model"], names["model"].hidden.weight
    assert_equal(model(batch), scores)
    train(model, names["optimizer"])
    assert layer.ne(0).any(0).all()
    assert all(table.num_rows() for table in model.tables.values())


def test_a_parameter_in_no_optimizer_is_saved_with_the_buffers(tmp_path):
    models = []
    for call in (fleet.save_persistables, fleet.load_model):
        fleet.init()
        models.append(fleet.distributed_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))))
        fleet.distributed_optimizer(optim.SGD(models[-1][1].parameters()))
        call(tmp_path)
        fleet.stop_worker()
    assert_same(*models)


def test_ctrl_c_in_a_load_waits_until_all_of_it_is_in(tmp_path, monkeypatch):
    run = Run(2).train(0, 2)
    fleet.save_persistables(tmp_path)
    saved, install = run.everything(), getattr(*internals.INSTALLING_A_LOAD)

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        return install(*arguments)

    run.train(2, 6)
    monkeypatch.setattr(*internals.INSTALLING_A_LOAD, interrupted)
    with pytest.raises(KeyboardInterrupt):
        fleet.load_model(tmp_path)
    assert_equal(dict(run.model.state_dict()), saved[0])
    assert run.optimizers[0].global_step == 2


def test_buffers_that_would_be_left_out_are_warned_of(tmp_path, caplog):
    norm = nn.BatchNorm1d(2)
    fleet.distributed_optimizer(optim.SGD(norm.parameters()))
    fleet.save_persistables(tmp_path)
    assert "'running_mean' of a BatchNorm1d" in caplog.text


def test_a_tables_name_never_becomes_a_path_and_a_save_replaces_only_its_own_files(tmp_path):
    folder, table = tmp_path / "a b" / "é", SparseEmbedding("../../\0evil\n", 2)
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    for value in (1, 2):
        table.assign(torch.tensor([5]), torch.full((1, 2), value))
        fleet.save_persistables(folder)
    (piece,) = tmp_path.rglob("*.safetensors")
    assert piece.parent.parent == folder
    assert safetensors.numpy.load_file(piece)["values"].tolist() == [[2, 2]]
    assert (folder / "notes.txt").read_text() == "mine"


def test_format_1_opens_whole_and_trains_on_as_it_did():
    """The files never change. They are of this model, on two servers, after five steps."""
    run = Run(3, seed=1, make=on_the_worker, entry=fleetps.CountFilterEntry(2))
    assert fleet.load_model(FORMAT_1) == ([], [], [])
    expected = json.loads((FORMAT_1.parent / "format-1.json").read_text())
    inputs = [(torch.tensor(ids), torch.tensor(targets)) for ids, targets in expected["batches"]]
    losses = []
    for batch in inputs:
        losses.append(loss := run.model(batch))
        plain_step(loss, *run.optimizers)
    assert torch.stack(losses).tolist() == pytest.approx(expected["losses"], rel=1e-4)
    assert run.model.norm.running_var.tolist() == pytest.approx(expected["running_var"], rel=1e-4)


def test_inspect_lists_what_a_checkpoint_holds_and_names_damage(tmp_path):
    def inspect(*arguments):
        command = [sys.executable, "-m", "fleetps", "inspect", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    listing = inspect(FORMAT_1).stdout
    for words in (
        "format 1, from 2 servers",
        "optimizer 1: global step 5",
        "dense hidden.weight: [6, 15], NAdam, 5 steps",
        "sparse stock.weight: 40 rows of 2, Adagrad",
        "sparse table 'user': ",
        "the first worker's buffers",
    ):
        assert words in listing
    flip(piece := next(shutil.copytree(FORMAT_1, tmp_path / "copy").glob("*/*.safetensors")))
    failed = inspect(tmp_path / "copy", "--verify")
    assert failed.returncode == 1
    assert failed.stderr.startswith(f"fleetps: {piece} was altered")
