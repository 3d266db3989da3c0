"""Checkpoints, exports and slot files in a real S3 server, SeaweedFS."""

import contextlib
import json
import secrets
import signal
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from slot_files import SAMPLES, SLOTS, samples_in, text_of
from support import Net, assert_same, batches, exact, wait_until

import fleetps
from fleetps import CheckpointError, FleetError, fleet

KEY, SECRET = "tester", secrets.token_hex(16)
ENDPOINT = "http://127.0.0.1:8333"


class Store:
    def __init__(self, processes):
        self._processes, folder = processes, processes.folder
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": KEY, "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        (folder / "weed").mkdir()
        self.files = fsspec.filesystem("s3", use_listings_cache=False)
        self.start()

    def start(self):
        self.process = self._processes.run(
            "weed", "server", "-dir=weed", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3",
            "-s3.config=s3.json", "-master.volumeSizeLimitMB=256", "-volume.max=100",
            "-master.telemetry=false",
        )  # fmt: skip
        wait_until(self._takes_a_file, "the store answers")

    def _takes_a_file(self):
        assert self.process.poll() is None, self.process.output
        with contextlib.suppress(Exception):
            self.files.makedirs("bucket", exist_ok=True)
            self.files.pipe("bucket/probe", b"x" * 5000)
            return True
        return False


@pytest.fixture
def store(processes, monkeypatch):
    variables = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    variables |= {"AWS_ENDPOINT_URL": ENDPOINT, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"XDG_CACHE_HOME": str(processes.folder / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(processes.folder)
    return Store(processes)


def trained(steps=3):
    model = Net()
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), exact())
    for batch in batches(steps):
        optimizer.minimize(model(batch))
    return model, optimizer


def copy_of(model):
    (copy := Net()).load_state_dict(model.state_dict())
    return copy


def test_a_checkpoint_goes_from_two_servers_to_three_and_an_export_is_served(store, processes):
    fleet.init(servers=processes.serve(2, "--checkpoint-dir", "s3://bucket/runs"))
    model, _ = trained()
    oracle = copy_of(model)
    for _ in range(2):
        fleet.save_persistables("s3://bucket/runs/last")
    fleet.save_inference_model("s3://bucket/exported")
    for outside in ("s3://bucket/runs2/last", "s3://other/runs", "../last", processes.folder):
        with pytest.raises(FleetError, match="s3://bucket/runs"):
            fleet.save_persistables(outside)
    fleet.stop_worker()
    first, second = (store.files.glob(f"bucket/runs/last/shards-*/server{n}-*") for n in (0, 1))
    assert len(first) == len(second) > 0
    assert len({name.split("/")[3] for name in store.files.find("bucket/runs/last")}) == 2

    fleet.init(servers=processes.serve(3, "--checkpoint-dir", "s3://bucket/runs"))
    model, _ = trained(steps=0)
    fleet.load_model("last")
    assert_same(model, oracle, tolerance=0)
    fleet.stop_worker()
    served, (batch,) = fleetps.load_inference_model(Net(), "s3://bucket/exported"), batches(1)
    assert served(batch) == oracle(batch)
    assert not list(processes.folder.glob("s3:*"))
    assert not any(SECRET in process.output for process in processes.started[1:])


def test_a_server_comes_back_from_its_own_save_in_the_store(store, processes):
    flags = "--checkpoint-dir", "s3://bucket/own", "--save-every", 1000
    fleet.init(servers=processes.serve(1, *flags))
    oracle = copy_of(trained()[0])
    fleet.stop_worker()
    processes.started[-1].send_signal(signal.SIGTERM)
    processes.started[-1].finish()
    fleet.init(servers=processes.serve(1, *flags))
    assert_same(trained(steps=0)[0], oracle, tolerance=0)


def test_the_last_checkpoint_is_whole_after_the_store_is_killed_in_mid_save(store, processes):
    fleet.init(servers=processes.serve(2, "--checkpoint-dir", "s3://bucket/runs"))
    table, ids = fleetps.SparseEmbedding("rows", 64, init_scale=0), torch.arange(400_000)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), lr=1), exact())
    optimizer.minimize(table(ids).sum())
    fleet.save_persistables("last")
    first = set(store.files.find("bucket/runs/last"))
    optimizer.minimize(table(ids).sum())

    def kill_at_the_first_new_file():
        wait_until(lambda: set(store.files.find("bucket/runs/last")) - first, "a file is written")
        store.process.send_signal(signal.SIGKILL)

    (killer := threading.Thread(target=kill_at_the_first_new_file)).start()
    with pytest.raises(CheckpointError, match=r"s3://bucket/runs/last.* from the store"):
        fleet.save_persistables("last")
    killer.join()
    optimizer.minimize(table(ids).sum())
    assert table(ids).unique().tolist() == [-3]

    store.start()
    fleet.load_model("last")
    assert table(ids).unique().tolist() == [-1]
    fleet.save_persistables("last")
    assert len(store.files.find("bucket/runs/last")) == len(first)


def test_a_wrong_key_and_a_missing_bucket_are_named_and_the_key_is_not(store, processes):
    wrong = "not-" + SECRET
    flags = "--checkpoint-dir", "s3://bucket/runs"
    fleet.init(servers=processes.serve(1, *flags, AWS_SECRET_ACCESS_KEY=wrong))
    trained()
    with pytest.raises(CheckpointError, match=r"s3://bucket/runs/last.*PermissionError") as caught:
        fleet.save_persistables("last")
    assert SECRET not in str(caught.value) + processes.started[-1].output
    with pytest.raises(CheckpointError, match="s3://nowhere/model"):
        fleetps.load_inference_model(Net(), "s3://nowhere/model")


@pytest.mark.parametrize("format", ["slot:value", "parquet"])
def test_slot_files_are_read_by_a_pattern_in_a_loaders_workers(store, format):
    schema = {
        "click": pa.float32(),
        "counters": pa.float32(),
        "7": pa.uint64(),
        "tags": pa.uint64(),
    }
    schema = pa.schema({name: pa.list_(kind) for name, kind in schema.items()})
    for part in range(3):
        with store.files.open(f"bucket/data/part-{part}", "wb") as file:
            if format == "parquet":
                pq.write_table(pa.Table.from_pylist(SAMPLES * 50, schema), file, row_group_size=40)
            else:
                file.write(text_of(SAMPLES * 50, format))
    dataset = fleetps.SlotDataset("s3://bucket/data/part-*", SLOTS, format=format, batch_size=16)
    found = samples_in(torch.utils.data.DataLoader(dataset, None, num_workers=2, timeout=60))
    assert [found.count(sample) for sample in SAMPLES] == [150] * 3
    assert len(found) == 450
