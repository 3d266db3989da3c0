"""The view inside a server: `fleetps status`, Prometheus, and progress in the log."""

import json
import os
import re
import signal
import time
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from support import exact, free_port, wait_until
from torch import nn, optim

from fleetps import SparseEmbedding, fleet
from fleetps.client import client
from fleetps.formats import checkpoint
from fleetps.server.status import RequestTimes

NAME = 'us"er\\\033[2J\n'


def train(endpoints, workers=2):
    fleet.init(fleet.UserDefinedRoleMaker(worker_num=workers, server_endpoints=endpoints))
    model = nn.Sequential(SparseEmbedding(NAME, 4), nn.Linear(4, 1))
    optimizer = fleet.distributed_optimizer(optim.Adam(model.parameters()))
    for step in range(7):
        optimizer.minimize(model(torch.arange(10) + 10 * step).sum())
    model[0].num_rows()


def status(processes, *arguments, **variables):
    return processes.python("-m", "fleetps", "status", *arguments, **variables)


def test_status_shows_tables_requests_and_workers_and_names_a_server_that_is_away(processes):
    endpoints, absent = processes.serve(2), f"127.0.0.1:{free_port()}"
    train(endpoints)
    servers = json.loads(status(processes, "--json", ",".join(endpoints)).finish())["servers"]
    assert [(s["endpoint"], s["index"], s["updates"]) for s in servers] == [
        (e, i, 7) for i, e in enumerate(endpoints)
    ]
    dense, sparse = zip(*(server["tables"] for server in servers), strict=True)
    assert (sum(t["weights"] for t in dense), sum(t["rows"] for t in sparse)) == (5, 70)
    assert sum(t["bytes"] for t in sparse) == 70 * (3 * 4 * 4 + 40)
    exchanges = servers[0]["requests"]["exchange"]
    assert exchanges["count"] == 14
    mine, other = servers[0]["workers"]
    assert (mine["state"], mine["step"], mine["staleness"]) == ("running", 7, 1)
    assert (other["state"], other["last_contact_s"]) == ("expected", None)
    assert (mine["stats"].keys(), other["stats"]) == (fleet.stats().keys(), None)
    assert (mine["stats"]["messages"], mine["stats"]["fetched_ahead"]) == (4, 0)

    text = status(processes, "--timeout", "2", endpoints[0], absent).finish(succeeds=False)
    assert f"{endpoints[0]}: server 0 of 2, on cpu" in text
    assert re.search(rf"{re.escape(repr(NAME))} +{sparse[0]['rows']} +4 ", text)
    assert re.search(r"\n  0 +running +7 +1.0 ", text)
    assert re.search(r"a step of worker .* fetched ahead\n  0 .* 4.0 .* 0%\n", text)
    assert re.search(f"{absent}: it did not answer.*refused", text)


def test_status_needs_the_secret_and_watches_until_ctrl_c(processes):
    (endpoint,) = processes.serve(1, FLEETPS_SECRET="right")
    assert "wrong secret" in status(processes, endpoint, FLEETPS_SECRET="no").finish(False)
    watcher = status(
        processes, endpoint, "--watch", "--json", "--interval", "0.3", FLEETPS_SECRET="right"
    )
    wait_until(lambda: watcher.output.count("\n") > 1, "it repeats")
    watcher.send_signal(signal.SIGINT)
    times = [json.loads(line)["servers"][0]["uptime_s"] for line in watcher.finish().splitlines()]
    assert times == sorted(set(times))


def test_rates_and_latencies_are_of_the_last_ten_seconds():
    times = RequestTimes()
    for second in range(100):
        times.tick(second)
        for request in range(200 if second >= 80 else 5):
            times.note("exchange", 1.0 if second < 80 else 0.001 if request > 5 else 0.05)
    summary = times.summary(100)["exchange"]
    assert (summary["count"], summary["per_s"]) == (4400, 200)
    assert 0.001 <= summary["p50_s"] < 0.0015
    assert 0.05 <= summary["p99_s"] < 0.075


def test_prometheus_gets_the_same(processes):
    port = free_port()
    train(processes.serve(1, "--metrics", f"127.0.0.1:{port}"), workers=1)
    samples = {}

    def scrape():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as page:
            for family in text_string_to_metric_families(page.read().decode()):
                samples.update({(s.name, *s.labels.values()): s.value for s in family.samples})
        return samples["fleetps_updates",] == 7

    wait_until(scrape, "the metrics are up to date")
    assert samples["fleetps_table_rows", NAME] == 70
    assert samples["fleetps_worker_step", "0"] == 7
    assert samples["fleetps_worker_step_messages", "0"] == 2
    assert samples["fleetps_request_seconds_count", "exchange"] == 14


@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_save_shows_its_progress(tmp_path, monkeypatch, caplog, is_long):
    write = checkpoint.write_piece
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A busy disk makes any save long.
    if is_long:
        monkeypatch.setattr(client, "_TRANSFER_LOG_S", (0.1, 0.1))
        monkeypatch.setattr(checkpoint, "write_piece", lambda *a: time.sleep(0.25) or write(*a))
    fleet.distributed_optimizer(optim.SGD([nn.Parameter(torch.zeros(4_000_000))]), exact())
    fleet.save_persistables(tmp_path)
    shares = [int(share) for share in re.findall(r"the save to .* \((\d+)% of about", caplog.text)]
    assert shares == sorted(shares)
    assert len(set(shares)) > 1 if is_long else caplog.text == ""


def test_a_step_and_its_waits_show_in_the_profiler():
    table = SparseEmbedding("t", 4)
    optimizer = fleet.distributed_optimizer(optim.Adam(table.parameters()), exact())
    with torch.profiler.profile() as profile:
        for _ in range(3):
            optimizer.minimize(table(torch.arange(10)).sum())
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["Optimizer.step#DistributedOptimizer.step"] == counts["fleetps::gather"] == 3
    assert counts["fleetps::send"] == counts["fleetps::wait"] == 6
