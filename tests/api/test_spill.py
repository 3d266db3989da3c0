"""Jobs whose tables are larger than their servers' memory, against jobs whose tables are not."""

import json
import os
import re
import resource
import signal
import stat
import urllib.request
from pathlib import Path

import pytest
import torch
from support import exact, wait_until

import fleetps
from fleetps import (
    CheckpointError,
    ConfigurationError,
    CountFilterEntry,
    FleetError,
    SparseEmbedding,
    TableFullError,
    fleet,
)

SMALL = "--max-memory", "1M", "--spill-dir", "spill", "--checkpoint-dir", "."


def sorted_rows(table):
    ids, rows = table.export()
    return ids.sort().values, rows[ids.argsort()]


def model_and_optimizer(**options):
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        [
            SparseEmbedding("all", 16, **options),
            SparseEmbedding("bounded", 16, entry=CountFilterEntry(2), max_rows=4000, **options),
            torch.nn.Linear(16, 1),
        ]
    )
    return model, fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.01), exact())


def train(model, optimizer, steps):
    def ids_of(step):
        return torch.randint(20_000, (1500,), generator=torch.Generator().manual_seed(step))

    losses = []
    for ids in fleet.prefetch(map(ids_of, steps)):
        loss = (model[2](model[0](ids) + model[1](ids // 2))[:, 0] - ids % 3).square().mean()
        optimizer.minimize(loss)
        losses.append(loss.item())
    return losses


def status_of(processes, endpoint, *flags):
    return processes.python("-m", "fleetps", "status", endpoint, *flags).finish()


def spill_files(server):
    links = Path(f"/proc/{server.pid}/fd").iterdir()
    return [link for link in links if "/spill/" in os.path.realpath(link)]


def fill_until_full(table):
    with pytest.raises(TableFullError) as refusal:
        for first in range(0, 200_000, 1000):
            ids = torch.arange(first, first + 1000)
            table.assign(ids, ids.float()[:, None].expand(-1, table.embedding_dim))
    return str(refusal.value), first


@pytest.mark.parametrize("row_dtype", ["float32", "bfloat16"])
def test_a_job_that_spills_trains_saves_loads_and_exports_as_one_in_ram(
    processes, tmp_path, row_dtype
):
    def run(name, *flags):
        fleet.init(servers=processes.serve(2, *flags))
        model, optimizer = model_and_optimizer(row_dtype=row_dtype)
        losses = train(model, optimizer, range(25))
        fleet.save_persistables(name)
        dropped = fleet.shrink(max_age=10)
        losses += train(model, optimizer, range(25, 30))
        shrunk = [sorted_rows(table) for table in model[:2]]
        fleet.load_model("in-ram")
        losses += train(model, optimizer, range(30, 35))
        fleet.load_model(name)
        losses += train(model, optimizer, range(35, 40))
        fleet.save_inference_model(tmp_path / f"{name}-export", model=model)
        (server,) = json.loads(status_of(processes, fleet.server_endpoints()[0], "--json"))[
            "servers"
        ]
        fleet.stop_worker()
        fleetps.load_inference_model(model, tmp_path / f"{name}-export")
        return (losses, dropped, shrunk, model[0](torch.arange(20_000))), server

    wanted, _ = run("in-ram", "--checkpoint-dir", ".")
    found, server = run("spilled", *SMALL)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    table = next(table for table in server["tables"] if table["name"] == "all")
    assert table["disk_rows"] > table["rows"] * 0.6 and server["tables_bytes"] <= 2**20


def test_status_and_prometheus_show_both_tiers_and_the_hit_rate(processes):
    fleet.init(servers=(endpoints := processes.serve(1, *SMALL, "--metrics", "127.0.0.1:0")))
    train(*model_and_optimizer(), range(12))
    (server,) = json.loads(status_of(processes, endpoints[0], "--json"))["servers"]
    spill, tables = server["spill"], [t for t in server["tables"] if t["kind"] == "sparse"]
    assert 0 < spill["hit_rate"] == spill["hits"] / (spill["hits"] + spill["misses"]) < 1
    assert spill["bytes"] >= sum(table["disk_bytes"] for table in tables) > 2**20
    assert server["tables_bytes"] == sum(table["bytes"] for table in server["tables"])
    text = status_of(processes, endpoints[0])
    assert f"hit rate {spill['hit_rate']:.1%}" in text and f"{tables[0]['disk_rows']:,}" in text
    url = re.search(r"metrics at (\S+)", processes.started[0].output)[1]
    lines = [
        f'fleetps_table_disk_rows{{table="all"}} {tables[0]["disk_rows"]}.0',
        f"fleetps_spill_hit_ratio {spill['hit_rate']}",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    wait_until(lambda: set(lines) <= set(opener.open(url).read().decode().split("\n")), "metrics")


@pytest.mark.parametrize("limit", ["--max-spill", "the file system"])
def test_a_full_disk_is_refused_by_name_and_the_server_still_serves_and_saves(
    processes, tmp_path, limit
):
    flags = ("--max-spill", "2M") * (limit == "--max-spill")
    fleet.init(servers=processes.serve(1, *SMALL, *flags))
    if not flags:  # A write past this size fails, as on a full disk. Checkpoints have small files.
        resource.prlimit(processes.started[0].pid, resource.RLIMIT_FSIZE, (2**21, 2**21))
    message, rows = fill_until_full(table := SparseEmbedding("t", 16))
    assert f"spill file in {tmp_path / 'spill'}" in message and "--max-spill" in message
    assert 20_000 < rows < 40_000
    ids = torch.arange(rows)
    for piece in ids.split(1000):
        table.assign(piece, -piece.float()[:, None].expand(-1, 16))
    assert table(ids)[:, 3].equal(-ids.float())
    fleet.save_persistables("saved")
    fleet.stop_worker()
    fleet.init(servers=processes.serve(1, *SMALL, "--max-spill", "1M"))
    table = SparseEmbedding("t", 16)
    with pytest.raises(CheckpointError, match=r"needs about.*1 MiB in .*spill"):
        fleet.load_model("saved")
    fleet.stop_worker()
    fleet.init()
    table = SparseEmbedding("t", 16)
    fleet.load_model(tmp_path / "saved")
    assert table(ids)[:, 3].equal(-ids.float())


def test_a_server_whose_index_fills_its_memory_says_so(processes):
    fleet.init(servers=processes.serve(1, *SMALL))
    message, rows = fill_until_full(SparseEmbedding("t", 4))
    assert "the index of the rows there fills that memory" in message and rows > 2**20 / 24


def test_the_file_is_private_has_no_name_and_gives_no_damaged_row(processes, tmp_path):
    fleet.init(servers=processes.serve(1, *SMALL))
    table, ids, server = SparseEmbedding("t", 16), torch.arange(30_000), processes.started[0]
    for piece in ids.split(2000):
        table.assign(piece, torch.ones(len(piece), 16))
    fleet.save_persistables("saved")
    file = spill_files(server)[0]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_nlink == 0
    with file.open("r+b") as damaged:
        damaged.write(bytes(100))
        damaged.flush()
        os.fsync(damaged.fileno())
    name = re.escape(f"{tmp_path}/spill/#{file.stat().st_ino}")
    with pytest.raises(CheckpointError, match=f"{name} has a damaged block at byte 0"):
        fleet.save_persistables("saved")
    fleet.load_model("saved")
    assert table.export()[1].eq(1).all() and table.num_rows() == len(ids)
    os.truncate(file, 0)
    with pytest.raises(FleetError, match=f"table 't' has lost rows.*{name} cannot be read"):
        table(ids)
    server.send_signal(signal.SIGKILL)
    server.wait()
    assert not list((tmp_path / "spill").iterdir())


def test_a_script_that_runs_alone_spills_by_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("FLEETPS_MAX_MEMORY", "1M")
    monkeypatch.setenv("FLEETPS_SPILL_DIR", str(tmp_path))
    monkeypatch.setenv("FLEETPS_MAX_SPILL", "3M")
    table = SparseEmbedding("t", 16)
    _, rows = fill_until_full(table)
    assert rows > 30_000 and table(torch.arange(rows))[:, 0].equal(torch.arange(rows).float())


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MAX_SPILL": "1G"}, "there is no --spill-dir"),
        ({"SPILL_DIR": "spill", "MAX_SPILL": "500"}, "500 bytes, which holds no rows"),
        ({"SPILL_DIR": "file"}, "cannot make its spill file: it is a file"),
        ({"SPILL_DIR": "s3://bucket/spill"}, "is the URL"),
        ({"SPILL_DIR": "spill", "DEVICE": "cuda:0"}, "a GPU's rows cannot spill"),
    ],
)
def test_a_spill_that_cannot_work_is_refused_at_the_start(monkeypatch, tmp_path, variables, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for name, value in variables.items():
        monkeypatch.setenv(f"FLEETPS_{name}", value)
    with pytest.raises(ConfigurationError, match=cause):
        fleet.init()
        SparseEmbedding("t", 1).num_rows()
