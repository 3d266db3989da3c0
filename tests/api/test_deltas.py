"""A base with its deltas is a full export, whatever has happened to the tables."""

import json
import random
import shutil
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from clusters import Cluster, needs_etcd
from support import JOBS, ROOT, exact, wait_until
from test_checkpoints import cut
from torch import nn, optim

import fleetps
from fleetps import CheckpointError, SparseEmbedding, SparseEmbeddingBag, fleet
from fleetps.cli.inspection import describe
from fleetps.formats import id_sorter
from fleetps.persistence import changed_rows, export
from fleetps.persistence.export_writer import ExportWriter
from fleetps.storage import deltas

SAMPLES = ROOT / "tests" / "checkpoints"
IDS = torch.arange(-3, 45).view(-1, 3)

pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.fixture
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = SparseEmbedding("user", 3, entry=fleetps.CountFilterEntry(2), max_rows=24)
        self.tags = SparseEmbeddingBag("tag", 5, mode="mean", init_scale=0.5)
        self.stock = nn.Embedding(16, 2, sparse=True)
        self.norm, self.out = nn.BatchNorm1d(20), nn.Linear(20, 1)

    def forward(self, ids):
        rows = self.users(ids).flatten(1), self.tags(ids * 2**50), self.stock(ids % 16).flatten(1)
        return self.out(self.norm(torch.cat(rows, 1)))[:, 0]


def start(mode="async"):
    model = fleet.distributed_model(Model())
    strategy = fleet.DistributedStrategy(mode=mode, k_steps=3)
    optimizer = fleet.distributed_optimizer(optim.Adam(model.parameters(), 0.05), strategy)

    def train(steps=1):
        for ids in torch.randint(45, (steps, 4, 3)):
            optimizer.minimize((model(ids) - ids[:, 0] % 2).square().mean())

    return model, train


def contents(model):
    tables = {m.name: (*m.export(), m.num_rows()) for m in (model.users, model.tags)}
    return model.state_dict(), tables, model.users.contains(IDS), model(IDS).detach()


def assert_equal(model, folder):
    expected = contents(fleetps.load_inference_model(Model(), folder))
    torch.testing.assert_close(contents(model), expected, rtol=0, atol=0)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-4 if path.suffix == ".json" else len(data) // 2] ^= 1
    path.write_bytes(data)


def base_of(folder):
    return json.loads((folder / "manifest.json").read_text())["id"]


def delta_files(folder):
    return sorted(folder.glob(f"shards-{base_of(folder)}/delta-*"))


@pytest.mark.parametrize(
    ("seed", "mode", "row_dtype", "shards"),
    [(0, "async", "float32", 2), (1, "sync", "int8", None), (2, "geo", "float16", None)],
)
def test_a_base_and_its_deltas_equal_a_full_export(
    tmp_path, monkeypatch, seed, mode, row_dtype, shards
):
    """The log of removals is short, where the server is in this process."""
    monkeypatch.setattr(deltas, "MIN_LOGGED_IDS", 48)
    monkeypatch.setattr(deltas, "_MIN_PART_IDS", 4)
    fleet.init(servers=shards)
    follow_random_changes(tmp_path, monkeypatch, seed, mode, row_dtype, rounds=20)


@needs_etcd
def test_they_do_so_through_failovers_and_moves(processes, tmp_path, monkeypatch):
    """A server dies in the middle of a delta, another joins, and a third is drained in a base."""
    cluster = Cluster(processes, 3, "--replicas=2", "--shards=2", "--checkpoint-dir=.")
    cluster.connect(monkeypatch)
    fleet.init()
    advance, faults = changed_rows.ChangedRows._advance, []

    def drain():
        cluster.settle()
        cluster.command("drain", drained := cluster.owners()[1][0]).finish()
        cluster.servers.pop(drained).finish()

    def before_round(number):
        if number == 3:
            cluster.settle()
            faults.append(lambda: cluster.kill(cluster.owners()[0][0]))
        elif number == 6:
            cluster.add()
        elif number == 11:
            faults.append(drain)

    def advance_after_a_fault(*arguments):
        while faults:
            faults.pop()()
        return advance(*arguments)

    monkeypatch.setattr(changed_rows.ChangedRows, "_advance", advance_after_a_fault)
    follow_random_changes(tmp_path, monkeypatch, 3, "async", "float32", 15, before_round)
    assert len(cluster.servers) == 2


def test_they_do_so_while_rows_move_between_memory_and_disk(processes, tmp_path, monkeypatch):
    """Rows are trained between any two pieces of the base, and so spill and come back."""
    fleet.init(servers=processes.serve(1, "--max-memory=6M", "--spill-dir", tmp_path))
    table, ids = SparseEmbedding("t", 64, row_dtype="bfloat16"), torch.arange(60_000)
    optimizer = fleet.distributed_optimizer(optim.SGD(table.parameters(), 1), exact())
    for part in ids.split(2000):
        optimizer.minimize(table(part).sum())
    advance, steps = changed_rows.ChangedRows._advance, iter(range(20))

    def advance_after_a_step(rows, stream, piece):
        if not stream.request.since and next(steps, None) is not None:
            optimizer.minimize(table(torch.randint(60_000, (2000,))).sum())
        return advance(rows, stream, piece)

    monkeypatch.setattr(changed_rows, "PIECE_FLOATS", 64 * 4000)
    monkeypatch.setattr(changed_rows.ChangedRows, "_advance", advance_after_a_step)
    for _ in range(2):
        fleet.save_inference_model(tmp_path / "chain", model=table, delta=True)
        served = SparseEmbedding("t", 64, row_dtype="bfloat16")
        fleetps.load_inference_model(served, tmp_path / "chain")
        torch.testing.assert_close(served.export(), table.export(), rtol=0, atol=0)
        assert served.num_rows() == table.num_rows()
        assert table.contains(ids).equal(served.contains(ids))
        fleet.shrink(min_count=2)
    assert len(delta_files(tmp_path / "chain")) == 2


def follow_random_changes(tmp_path, monkeypatch, seed, mode, row_dtype, rounds, before_round=int):
    """Pieces are a few rows each. Round 11 writes a plain export, which later deltas follow."""
    monkeypatch.setattr(changed_rows, "PIECE_FLOATS", 32)
    (model, train), rng = start(mode), random.Random(seed)
    chain, full, bases = tmp_path / "chain", tmp_path / "full", []
    train(2)
    fleet.save_persistables(tmp_path / "checkpoint")

    def assign(table):
        ids = torch.randperm(60)[: rng.randint(0, 9)]
        table.assign(ids, torch.randn(len(ids), table.embedding_dim))

    def edit():
        with torch.no_grad():
            model.stock.weight[rng.randrange(16)] += 1

    actions = {
        lambda: train(rng.randint(1, 4)): 8,
        lambda: assign(model.users): 2,
        lambda: assign(model.tags): 2,
        lambda: fleet.shrink(max_age=rng.randint(0, 4)): 1,
        lambda: fleet.shrink(min_count=2): 1,
        edit: 1,
        lambda: fleet.load_model(tmp_path / "checkpoint"): 0.4,
    }
    for number in range(rounds):
        before_round(number)
        for action in rng.choices(list(actions), list(actions.values()), k=rng.randint(0, 3)):
            action()
        fleet.save_inference_model(chain, delta=number != 11, row_dtype=row_dtype)
        fleet.save_inference_model(full, row_dtype=row_dtype)
        if not number:
            live = fleetps.LiveModel(followed := Model(), chain, poll_s=None)
        live.refresh()
        assert live.version == number + 1
        assert_equal(followed, full)
        if number % 5 == 4:
            assert_equal(fleetps.load_inference_model(Model(), chain), full)
        bases.append(base_of(chain))
    assert 1 < len(set(bases)) < 12
    if row_dtype == "float32":
        fleet.barrier_worker()
        assert_equal(model.eval(), chain)


def test_a_delta_has_only_what_changed_and_inspect_shows_it(tmp_path):
    table, stock = SparseEmbedding("t", 16), nn.Embedding(5000, 16, sparse=True)
    model = nn.ModuleList([table, stock, nn.Linear(200, 200).requires_grad_(False)])
    optimizer = fleet.distributed_optimizer(optim.SGD([*table.parameters(), stock.weight], 1))
    table.assign(ids := torch.arange(5000), torch.ones(5000, 16))
    fleet.save_inference_model(tmp_path, model=model)
    optimizer.minimize(table(ids[:10]).sum() + stock(ids[:7]).sum())
    fleet.save_inference_model(tmp_path, model=model, delta=True)
    table.assign(ids[-3:], torch.zeros(3, 16))
    fleet.save_inference_model(tmp_path, model=model, delta=True)
    fleet.save_inference_model(tmp_path, model=model, delta=True)
    assert all(path.stat().st_size < 2000 for path in delta_files(tmp_path))
    assert fleet.shrink(min_count=1) == 4990
    fleet.save_inference_model(tmp_path, model=model, delta=True)
    lines = list(describe(tmp_path, verify=False))
    assert "  format 1, a model for inference" in lines
    assert lines[-5] == "  4 deltas, up to version 5:"
    counts = [line.split(": ")[1].rsplit(", ", 1)[0] for line in lines[-4:]]
    assert counts == [
        f"{r} rows, {d} ids removed" for r, d in [(17, 0), (3, 0), (0, 0), (0, "4,990")]
    ]


def test_it_writes_a_new_base_where_a_delta_would_be_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_DELTAS", 3)
    (model, train), folder = start(), tmp_path / "export"

    def is_base(**options):
        train()
        fleet.save_inference_model(folder, delta=True, **options)
        return not delta_files(folder)

    assert [is_base() for _ in range(9)] == [True, False, False, False] * 2 + [True]
    assert len(list(folder.glob("shards-*"))) == 2  # Readers may still use the base before.
    monkeypatch.setattr(export, "_KEEPS_OLD_BASE_S", 0)
    assert not is_base()
    wait_until(lambda: len(list(folder.glob("shards-*"))) == 1, "the old base is removed")
    monkeypatch.setattr(export, "_KEEPS_OLD_BASE_S", 60)
    fleet.save_persistables(tmp_path / "checkpoint")
    assert not is_base()
    for cause in (
        lambda: fleet.load_model(tmp_path / "checkpoint"),
        lambda: shutil.rmtree(folder),
        lambda: delta_files(folder)[-1].unlink(),
        lambda: model.register_buffer("new", torch.ones(1)),
    ):
        cause()
        assert [is_base(), is_base()] == [True, False]
    assert [is_base(row_dtype="int8"), is_base(row_dtype="int8")] == [True, False]


def test_deltas_go_on_while_a_thread_writes_a_large_base(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_DELTAS", 3)
    monkeypatch.setattr(export, "_THREADED_BYTES", 0)
    (model, train), may_write, write = start(), threading.Event(), ExportWriter.write_draft

    def held_back(writer, base_id, stop=None):
        draft = write(writer, base_id, stop)
        assert stop is None or may_write.wait(60)
        return draft

    def publish(times):
        for _ in range(times):
            train(2)
            fleet.shrink(max_age=3)
            fleet.save_inference_model(tmp_path, delta=True)
        fleet.barrier_worker()
        assert_equal(model.eval(), tmp_path)
        model.train()
        return base_of(tmp_path)

    monkeypatch.setattr(ExportWriter, "write_draft", held_back)
    first = publish(1)
    assert publish(6) == first
    may_write.set()  # The chain has twice its usual length now, so the next call waits for it.
    assert publish(1) != first
    assert fleetps.LiveModel(Model(), tmp_path, poll_s=None).version == 8
    may_write.clear()
    publish(3)
    fleet.save_inference_model(tmp_path)  # This gives up the base that is under way.
    may_write.set()
    wait_until(lambda: "fleetps base" not in [t.name for t in threading.enumerate()], "it ends")
    assert len(list(tmp_path.glob("shards-*"))) == 1
    publish(1)


def test_the_folder_stays_within_a_few_times_the_base(tmp_path):
    table, ids, sizes = SparseEmbedding("t", 64), torch.arange(5000), []
    for _ in range(24):
        table.assign(ids[: 2500 if sizes else None], torch.randn(2500 if sizes else 5000, 64))
        fleet.save_inference_model(tmp_path, model=table, delta=True)
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*.*")))
    assert 4 * sizes[0] < max(sizes) < 11 * sizes[0]


def test_a_delta_is_one_cut_while_others_train(processes):
    """Each push adds 1 to one row of each of two tables, and to a dense weight on each server."""
    workers = processes.workers(2, processes.serve(2), JOBS / "exporting.py")
    folder, seen = processes.folder / "exported", set()
    wait_until(lambda: (folder / "manifest.json").exists() or workers[0].poll(), "an export")
    model = nn.Module()
    model.named, model.stock = SparseEmbedding("t", 1), nn.Embedding(500, 1)
    model.dense = nn.Parameter(torch.zeros(2))
    live = fleetps.LiveModel(model, folder, poll_s=None)

    def has_seen_enough():
        live.refresh()
        sums = [model.named.export()[1].sum(), model.stock.weight.sum(), *model.dense]
        assert len({each.item() for each in sums}) == 1, sums
        seen.add(sums[0].item())
        return len(seen) > 15 or workers[0].poll() is not None

    wait_until(has_seen_enough, "enough versions")
    (processes.folder / "stop").touch()
    assert "a base came with a delta" in "".join(worker.finish() for worker in workers)


def test_a_thread_may_export_while_its_worker_trains(tmp_path):
    (model, train), stop, errors = start(), threading.Event(), []

    def publish():
        try:
            for _ in range(10):
                fleet.save_inference_model(tmp_path, delta=True)
        except Exception as error:
            errors.append(error)
        stop.set()

    (thread := threading.Thread(target=publish)).start()
    while not stop.is_set():
        train()
    thread.join()
    fleet.barrier_worker()
    fleet.save_inference_model(tmp_path, delta=True)
    assert not errors
    assert_equal(model.eval(), tmp_path)


def test_a_damaged_delta_fails_a_load_and_a_failed_one_harms_nothing(tmp_path, monkeypatch):
    _, train = start()
    for _ in range(4):
        train()
        fleet.save_inference_model(tmp_path, delta=True)
    good, files = fleetps.load_inference_model(Model(), tmp_path), delta_files(tmp_path)
    for path in (files[0], files[-1], files[0].with_name("deltas.json")):
        whole = path.read_bytes()
        for damage in (cut, flip, type(path).unlink, lambda p: shutil.copy(files[1], p)):
            damage(path)
            with pytest.raises(CheckpointError, match=path.name):
                fleetps.load_inference_model(Model(), tmp_path)
            path.write_bytes(whole)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    train()
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setattr("os.fsync", disk_full)
        fleet.save_inference_model(tmp_path, delta=True)
    assert_equal(good, tmp_path)
    train()


@pytest.mark.parametrize("count", [0, 5, 64, 1000])
def test_ids_are_sorted_through_a_file(tmp_path, monkeypatch, count):
    monkeypatch.setattr(id_sorter, "RUN_IDS", 64)
    monkeypatch.setattr(id_sorter, "_SAMPLES_A_RUN", 8)
    ids = np.random.default_rng(count).integers(-300, 300, count) * 2**54
    with (tmp_path / "scratch").open("w+b") as scratch:
        sorter = id_sorter.IdSorter(scratch)
        for part in np.array_split(ids, 50):
            sorter.add(part)
        pieces = list(sorter.in_order())
    ordered, positions = map(np.concatenate, zip(*pieces, strict=True))
    assert ordered.tolist() == sorted(ids) == ids[positions].tolist()
    assert sorted(positions) == list(range(count))
    assert max(len(part) for part, _ in pieces) <= 3 * 64


@pytest.mark.parametrize(("row_dtype", "share"), [("float16", 0.54), ("int8", 0.33)])
def test_rows_shrink_and_stay_close(tmp_path, row_dtype, share):
    table, stock = SparseEmbedding("t", 64), nn.Embedding(2000, 64, sparse=True)
    model, rows = nn.ModuleList([table, stock]), torch.randn(2000, 64) * torch.rand(2000, 1)
    rows[0], rows[1], rows[2, 1:] = 0, -3.5, 1e-42
    fleet.distributed_optimizer(optim.SGD(model.parameters()))
    table.assign(torch.arange(2000), rows)
    sizes = []
    for name in ("float32", row_dtype):
        fleet.save_inference_model(tmp_path / name, model=model, row_dtype=name)
        sizes.append(sum(path.stat().st_size for path in (tmp_path / name).rglob("*.*")))
        manifest = json.loads((tmp_path / name / "manifest.json").read_text())
        assert manifest["version"] == (1 if name == "float32" else 2)
    assert sizes[1] < share * sizes[0]
    served = nn.ModuleList([SparseEmbedding("t", 64), nn.Embedding(2000, 64)])
    fleetps.load_inference_model(served, tmp_path / row_dtype)
    for module, whole in zip(served, (rows, stock.weight.detach()), strict=True):
        found = module(torch.arange(2000)).detach()
        if row_dtype == "float16":
            assert found.equal(whole.half().float())
        else:
            steps = (whole.amax(1) - whole.amin(1)) / 255
            assert ((found - whole).abs().amax(1) <= 0.501 * steps).all()
    (file,) = (tmp_path / row_dtype).glob("*/table-0.safetensors")
    assert len(safetensors.torch.load_file(file)["values"]) == 2000


def test_rows_that_do_not_fit_their_dtype_are_refused(tmp_path):
    (table := SparseEmbedding("t", 2)).assign(torch.tensor([1]), torch.tensor([[3e38, -3e38]]))
    for row_dtype in ("float16", "int8"):
        with pytest.raises(CheckpointError, match=r"table 't' has a value of size 3e\+38"):
            fleet.save_inference_model(tmp_path, model=table, row_dtype=row_dtype)
    assert not list(tmp_path.iterdir())
    with pytest.raises(fleetps.ConfigurationError, match="row_dtype is 'int4'"):
        fleet.save_inference_model(tmp_path, model=table, row_dtype="int4")


def write_sample(folder, row_dtype):
    """This wrote the samples, and returns what they must predict."""
    _, train = start()
    for _ in range(3):
        train(4)
        fleet.shrink(max_age=2)
        fleet.save_inference_model(folder, delta=True, row_dtype=row_dtype)
    return fleetps.load_inference_model(Model(), folder)(IDS[:3]).tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model-format-1-deltas", [0.1493908, -0.1892758, -0.2461046]),
        ("model-format-2-float16", [0.1493879, -0.189296, -0.2460341]),
        ("model-format-2-int8", [0.1493908, -0.1894464, -0.2464347]),
    ],
)
def test_the_samples_predict_what_they_did(name, expected):
    model = fleetps.load_inference_model(Model(), SAMPLES / name)
    assert model(IDS[:3]).tolist() == pytest.approx(expected, rel=1e-5)
    assert len(delta_files(SAMPLES / name)) == 2


def test_a_long_export_counts_each_tables_rows_apart(tmp_path, monkeypatch, caplog):
    fleet.init()
    tables = nn.ModuleList(SparseEmbedding(name, 2) for name in ("many", "empty", "few"))
    optimizer = fleet.distributed_optimizer(optim.SGD(tables.parameters(), lr=1), exact())
    optimizer.minimize(tables[0](torch.arange(30)).sum() + tables[2](torch.arange(4)).sum())
    monkeypatch.setattr(changed_rows, "_LOG_INTERVAL_S", 0)
    fleet.save_inference_model(tmp_path / "model", model=tables)
    assert sorted(line for line in caplog.messages if line.startswith("exporting")) == [
        "exporting table 'few': 4 of 4 rows",
        "exporting table 'many': 30 of 30 rows",
    ]
