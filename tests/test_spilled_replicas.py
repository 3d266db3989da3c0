"""Servers that spill and keep two copies, through a move, a death and a damaged file."""

import os

import torch
from clusters import Cluster, needs_etcd
from test_spill import SMALL, model_and_optimizer, sorted_rows, spill_files, train

import fleetps
from fleetps import fleet

pytestmark = needs_etcd


def test_results_and_deltas_equal_those_of_one_server_in_ram(processes, monkeypatch, tmp_path):
    def run(name, *events):
        model, optimizer = model_and_optimizer(row_dtype="float16")
        losses = []
        for stage, event in enumerate(events):
            losses += train(model, optimizer, range(10 * stage, 10 * stage + 10))
            fleet.save_inference_model(tmp_path / name, model=model, delta=stage > 0)
            event()
        rows = [sorted_rows(table) for table in model[:2]]
        fleet.stop_worker()
        fleetps.load_inference_model(model, tmp_path / name)
        return losses, rows, [table(torch.arange(20_000)) for table in model[:2]]

    def shrink():
        assert fleet.shrink(max_age=15) > 1000

    fleet.init(servers=2)
    wanted = run("in-ram", *[lambda: None] * 2, shrink, *[lambda: None] * 2)

    cluster = Cluster(processes, 2, "--replicas=2", "--shards=2", *SMALL)

    def move():
        cluster.add()
        cluster.settle()

    def kill():
        cluster.kill(cluster.owners()[0][0])
        cluster.settle()

    def damage():
        nonlocal damaged
        damaged = cluster.servers[cluster.owners()[0][0]]
        os.truncate(spill_files(damaged)[0], 0)

    damaged = None
    cluster.connect(monkeypatch)
    fleet.init()
    found = run("spilled", move, kill, shrink, damage, lambda: None)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert "the spill file" in damaged.output
