"""URLs, `~` and other people's folders. `tests/cluster` has a real S3 server."""

import importlib.util
import json
from pathlib import Path

import fsspec
import pytest
import torch
from slot_files import SAMPLES, SLOTS, samples_in, text_of
from support import Net, assert_same, batches, exact

import fleetps
from fleetps import CheckpointError, ConfigurationError, FleetError, fleet

SAVES = [fleet.save_persistables, fleet.save_inference_model]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """fsspec's store in memory, which the threads of a lone script share."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield (files := fsspec.filesystem("memory"))
    files.store.clear()


class Training:
    def __init__(self):
        self.model = Net()
        inner = torch.optim.Adam(self.model.parameters())
        self._optimizer = fleet.distributed_optimizer(inner, exact())

    def go_on(self):
        """Trains a little, and returns a plain copy of the model."""
        for batch in batches(3):
            self._optimizer.minimize(self.model(batch))
        (copy := Net()).load_state_dict(self.model.state_dict())
        return copy


@pytest.fixture
def training():
    (started := Training()).go_on()
    return started


@pytest.mark.parametrize("name", ["memory://bucket/a [1]*/last/", "~/last"])
def test_a_checkpoint_comes_back_and_makes_no_stray_folder(training, tmp_path, name):
    for _ in range(2):
        oracle = training.go_on()
        fleet.save_persistables(name)
    training.go_on()
    fleet.load_model(name)
    assert_same(training.model, oracle, tolerance=0)
    assert [path.name for path in tmp_path.iterdir()] == ["home"] * name.startswith("~")


def test_a_save_that_fails_at_any_write_leaves_the_last_one_whole(training, store, monkeypatch):
    writes, url = [], "memory://bucket/last"
    oracle = training.go_on()
    fleet.save_persistables(url)
    files, pipe_file = len(store.find(url)), type(store).pipe_file

    def write(self, path, *arguments, **keywords):
        writes.append(path)
        if len(writes) > allowed:
            raise ConnectionError("the store went away")
        pipe_file(self, path, *arguments, **keywords)

    monkeypatch.setattr(type(store), "pipe_file", write)
    for allowed in range(files):  # noqa: B007
        writes.clear()
        training.go_on()
        with pytest.raises(CheckpointError, match=r"memory://bucket/last.*the store went away"):
            fleet.save_persistables(url)
        fleet.load_model(url)
        assert_same(training.model, oracle, tolerance=0)
    assert writes[-1].endswith("manifest.json")


def test_serving_keeps_one_local_copy_and_mends_it(training, tmp_path):
    (batch,) = batches(1)
    for _ in range(2):
        oracle = training.go_on()
        fleet.save_inference_model("memory://bucket/model")
        assert fleetps.load_inference_model(Net(), "memory://bucket/model")(batch) == oracle(batch)
    (copy,) = tmp_path.glob("cache/fleetps/*/*")
    files = {path: path.stat().st_ino for path in copy.iterdir()}
    fleetps.load_inference_model(Net(), "memory://bucket/model")
    assert {path: path.stat().st_ino for path in copy.iterdir()} == files
    min(files).write_bytes(b"")
    assert fleetps.load_inference_model(Net(), "memory://bucket/model")(batch) == oracle(batch)


def test_a_damaged_export_is_named_by_its_url(training, store):
    fleet.save_inference_model("memory://bucket/model")
    name = store.glob("/bucket/model/*/*")[0]
    store.pipe(name, store.cat(name)[::-1])
    with pytest.raises(CheckpointError, match=f"memory:/{name} was altered"):
        fleetps.load_inference_model(Net(), "memory://bucket/model")


@pytest.mark.parametrize("folder", ["memory://bucket/day=1/hour=2", "~/data"])
def test_slot_files_are_found_by_a_pattern(folder):
    for part in range(2):
        with fsspec.open(f"{folder}/part-{part}", "wb") as file:
            file.write(text_of(SAMPLES, "slot:value"))
    pattern = folder.replace("1", "?") + "/part-*"
    dataset = fleetps.SlotDataset(pattern, SLOTS, format="slot:value", batch_size=2)
    assert samples_in(dataset) == SAMPLES * 2
    with pytest.raises(ConfigurationError, match="is a folder"):
        fleetps.SlotDataset(folder, SLOTS, format="slot:value", batch_size=2)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("folder", ["memory://bucket/site", "site"])
@pytest.mark.parametrize("text", [json.dumps({"name": "an app"}), "[]", "not JSON", ""])
def test_a_manifest_that_is_not_ours_is_never_overwritten(training, save, folder, text):
    with fsspec.open(f"{folder}/manifest.json", "w") as file:
        file.write(text)
    with pytest.raises(CheckpointError, match=r"site/manifest\.json is not from fleetps"):
        save(folder)
    files, path = fsspec.core.url_to_fs(folder)
    assert list(files.cat(path, recursive=True, on_error="omit").values()) == [text.encode()]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (Path("s3://bucket/x"), "went through pathlib.Path"),
        (Path("memory://bucket/x"), "went through pathlib.Path"),
        (Path("abfss://box/x"), "went through pathlib.Path"),
        (Path("file:///tmp/x"), "went through pathlib.Path"),
        ("file://~/x", "names a host"),
        ("memory://user:hunter2@bucket/x", "has a password"),
        ("memory://bucket/x?token=hunter2", "a query"),
        ("memory://bucket/../x", "not a plain URL"),
        ("nostore://bucket/x", "nostore://bucket/x.*Protocol not known"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_makes_no_folder(
    training, tmp_path, save, name, cause
):
    with pytest.raises(FleetError, match=cause) as caught:
        save(name)
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(bool(importlib.util.find_spec("s3fs")), reason="s3fs is installed")
@pytest.mark.parametrize("save", SAVES)
def test_a_missing_extra_is_named(training, save):
    with pytest.raises(FleetError, match=r"s3://bucket/x.*Install s3fs.*\[s3\]"):
        save("s3://bucket/x")


def test_a_standalone_server_takes_no_url_outside_its_folder(processes):
    fleet.init(servers=processes.serve(1, "--checkpoint-dir", "memory://bucket/runs"))
    training = Training()
    oracle = training.go_on()
    fleet.save_persistables("last")
    for outside in ("memory://bucket/runs2", "memory://bucket", "../x", "/tmp/x", "file:///tmp/x"):
        with pytest.raises(FleetError, match="memory://bucket/runs"):
            fleet.save_persistables(outside)
    training.go_on()
    fleet.load_model("memory://bucket/runs/last")
    assert_same(training.model, oracle, tolerance=0)


def test_a_file_url_is_its_path(training, tmp_path):
    fleet.save_persistables((tmp_path / "my run").as_uri())
    fleet.save_persistables(f"file://localhost{tmp_path}/other")
    assert sorted(path.parent.name for path in tmp_path.rglob("manifest.json")) == [
        "my run",
        "other",
    ]


def test_a_cache_that_cannot_be_written_names_its_variable(training, tmp_path):
    fleet.save_inference_model("memory://bucket/model")
    (tmp_path / "cache").touch()
    with pytest.raises(CheckpointError, match="Set XDG_CACHE_HOME"):
        fleetps.load_inference_model(Net(), "memory://bucket/model")
