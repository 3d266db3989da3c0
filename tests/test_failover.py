"""Real servers die, freeze, come and go under real workers, and no answered push is lost."""

import json
import os
import re
import signal
import threading
import urllib.request
from pathlib import Path

import pytest
import torch
from clusters import Cluster, Etcd, Summing, needs_etcd
from support import JOBS, Net, assert_same, batches, exact, free_port, plain_step, wait_until

import fleetps
from fleetps import fleet

pytestmark = needs_etcd

TWO_COPIES = "--replicas=2", "--shards=4", "--checkpoint-dir=."


def summing(cluster, mode="async", save_every=2):
    return Summing(cluster.processes, cluster.workers(2, Summing.SCRIPT, mode, save_every))


def status_of(cluster, *endpoints):
    return json.loads(cluster.command("status", "--json", *endpoints).finish())["servers"]


@pytest.mark.parametrize("mode", ["async", "bounded", "sync", "geo"])
def test_the_first_server_is_killed_and_then_its_heir(processes, mode):
    cluster = Cluster(processes, 3, *TWO_COPIES)
    job = summing(cluster, mode)
    for _ in range(2):
        cluster.settle()
        cluster.kill(victim := cluster.owners()[0][0])
        job.train()
    job.finish()
    assert f"at {victim} no longer serves shards" in job.output
    assert "Traceback" not in job.output


def test_sync_mode_equals_the_calm_run(processes):
    calm = processes.workers(2, processes.serve(2), JOBS / "sync_adam.py", "calm.pt")
    cluster = Cluster(processes, 2, "--replicas=2", "--shards=2")
    victim = next(iter(cluster.servers.values()))
    for worker in calm + cluster.workers(2, JOBS / "sync_adam.py", "killed.pt", victim.pid):
        worker.finish()
    assert victim.poll() == -signal.SIGKILL
    found, expected = (torch.load(processes.folder / name) for name in ("killed.pt", "calm.pt"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_frozen_server_is_replaced_and_comes_back_as_a_backup(processes):
    cluster = Cluster(processes, 2, *TWO_COPIES, FLEETPS_SECRET="s", FLEETPS_ENCRYPT="1")
    job = summing(cluster)
    frozen = cluster.owners()[0][0]
    cluster.servers[frozen].send_signal(signal.SIGSTOP)
    job.train()
    assert all(frozen not in owners for owners in cluster.owners())
    cluster.servers[frozen].send_signal(signal.SIGCONT)
    cluster.settle()
    cluster.kill(next(endpoint for endpoint in cluster.servers if endpoint != frozen))
    job.train()
    job.finish()


def test_a_rolling_restart_loses_nothing_with_one_copy(processes):
    cluster = Cluster(processes, 1, "--shards=4", "--checkpoint-dir=.")
    job, (first,) = summing(cluster), cluster.servers
    assert "no other server can take" in cluster.command("drain", first).finish(succeeds=False)
    second = cluster.add()
    cluster.settle()
    assert sorted(cluster.owners()) == sorted([[first], [second]] * 2)
    assert "has handed its shards on" in cluster.command("drain", first).finish()
    cluster.servers.pop(first).finish()
    cluster.add(endpoint=first)
    cluster.settle()
    cluster.servers[second].send_signal(signal.SIGTERM)
    cluster.servers.pop(second).finish()
    assert cluster.owners() == [[first]] * 4
    job.train()
    job.finish()
    assert "no longer serves" not in job.output


def test_a_move_that_would_not_fit_is_refused_before_it_starts(processes, monkeypatch):
    cluster = Cluster(processes, 1, "--shards=2")
    cluster.connect(monkeypatch)
    table, (large,) = fleetps.SparseEmbedding("rows", 16), cluster.servers
    table.assign(torch.arange(50_000), torch.ones(50_000, 16))
    small = cluster.add("--max-memory=1M")

    def drain():
        return cluster.command("drain", large).finish(succeeds=False)

    wait_until(lambda: "no other server" not in drain(), "the servers know each other")
    assert re.search(
        f"is not drained, and goes on: shard . takes .* on server 1 at {small}", drain()
    )
    assert cluster.owners() == [[large]] * 2
    assert "is copied to" not in cluster.servers[large].output
    assert table.num_rows() == 50_000


def test_training_goes_on_while_the_register_is_down_and_failover_waits(processes):
    cluster = Cluster(processes, 2, *TWO_COPIES)
    job, (victim, heir) = summing(cluster), cluster.servers
    cluster.etcd.members[0].send_signal(signal.SIGKILL)
    wait_until(lambda: "failover waits" in cluster.servers[heir].output, "it is noticed")
    job.train()
    cluster.kill(victim)
    (status,) = status_of(cluster, heir)
    assert "does not answer" in status["cluster"]["register_error"]
    assert any(shard["primary"] == victim for shard in status["shards"])
    cluster.etcd.members[0].wait()
    cluster.etcd.start(0)
    job.train()
    job.finish()


def test_a_stalled_worker_learns_of_the_backup_and_the_register(processes, monkeypatch):
    cluster = Cluster(processes, 2, "--replicas=2", "--shards=1")
    cluster.connect(monkeypatch)
    fleet.init()
    table = fleetps.SparseEmbedding("rows", 2)
    fleet.distributed_optimizer(torch.optim.SGD(table.parameters()), exact(timeout_s=4))
    table.assign(torch.arange(3), torch.ones(3, 2))
    ((_, backup),) = cluster.owners()
    cluster.etcd.members[0].send_signal(signal.SIGKILL)
    cluster.kill(backup)
    with pytest.raises(fleetps.ServerUnavailableError, match=f"copy on server . at {backup}.*etcd"):
        table.assign(torch.arange(3), torch.zeros(3, 2))


def test_one_worker_equals_plain_torch_through_a_load_and_two_deaths(processes, monkeypatch):
    cluster = Cluster(processes, 3, *TWO_COPIES)
    cluster.connect(monkeypatch)
    model, oracle = Net(), Net()
    oracle.load_state_dict(model.state_dict())
    plain = torch.optim.Adagrad(oracle.parameters(), lr=0.1)
    optimizer = fleet.distributed_optimizer(torch.optim.Adagrad(model.parameters(), 0.1), exact())
    for step, batch in enumerate(batches(9)):
        plain_step(oracle(batch), plain)
        optimizer.minimize(model(batch))
        if step in (2, 5):
            fleet.save_persistables("saved")
            optimizer.minimize(model(batch))
            cluster.settle()
            victim = cluster.owners()[0][0]
            killing = threading.Timer(0.005, cluster.kill, [victim])
            if step == 2:
                killing.start()
            fleet.load_model("saved")
            if step == 5:  # The backups have loaded too, so nothing is unprotected.
                killing.start()
            killing.join()
    fleet.stop_worker()
    assert_same(model, oracle)


def test_bounded_and_gated_tables_end_as_they_do_on_fixed_servers(processes, monkeypatch):
    def train(disturb):
        torch.manual_seed(0)
        entry = fleetps.CountFilterEntry(2)
        table = fleetps.SparseEmbedding("rows", 4, entry=entry, max_rows=300)
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(table.parameters()), exact())
        for step, ids in enumerate(torch.randint(2000, (60, 200))):
            optimizer.minimize((table(ids) - 1).square().sum())
            disturb(step)
            if step % 20 == 10:
                fleet.shrink(max_age=5)
        ids, rows = table.export()
        fleet.stop_worker()
        return ids.sort().values, rows[ids.argsort()]

    def disturb(step):
        if step % 20 == 5:
            cluster.add()
        elif step % 20 == 15:
            cluster.settle()
            cluster.kill(cluster.owners()[0][0])

    fleet.init(servers=2)
    expected = train(lambda step: None)
    cluster = Cluster(processes, 2, "--replicas=2", "--shards=2")
    cluster.connect(monkeypatch)
    fleet.init()
    torch.testing.assert_close(train(disturb), expected, rtol=0, atol=0)
    assert len(expected[0]) > 200


def test_a_backup_has_no_row_that_a_full_primary_refused(processes, monkeypatch):
    cluster = Cluster(processes, 0, "--replicas=2", "--shards=1")
    small = cluster.add("--max-memory=100K")
    wait_until(lambda: cluster.register.read().endpoints, "it is the first")
    cluster.add()
    cluster.connect(monkeypatch)
    table = fleetps.SparseEmbedding("rows", 16)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 1.0), exact())
    with pytest.raises(fleetps.TableFullError):
        optimizer.minimize(table(torch.arange(5000)).sum())
    with pytest.raises(fleetps.TableFullError):
        table.assign(torch.arange(100, 9000), torch.ones(8900, 16))
    before = table.export()
    assert cluster.owners()[0][0] == small
    cluster.kill(small)
    torch.testing.assert_close(table.export(), before, rtol=0, atol=0)
    assert 100 < len(before[0]) < 5000


@pytest.mark.parametrize("saves", [True, False])
def test_a_shard_with_no_copy_left_comes_from_its_save_or_is_an_error(
    processes, monkeypatch, caplog, saves
):
    flags = ["--checkpoint-dir=.", "--save-every=0.2"] if saves else []
    cluster = Cluster(processes, 2, "--shards=2", *flags)
    cluster.connect(monkeypatch)
    table = fleetps.SparseEmbedding("rows", 1)
    table.assign(ids := torch.arange(50), rows := torch.randn(50, 1))
    (victim,), _ = cluster.owners()
    if saves:
        manifests = lambda: processes.folder.glob("server-0-of-2/*/manifest.json")  # noqa: E731
        wait_until(lambda: any('"edits": 1' in m.read_text() for m in manifests()), "it saves")
    cluster.kill(victim)
    if saves:
        assert table(ids).equal(rows)
        assert "had no copy left, and came back from" in caplog.text
    else:
        with pytest.raises(fleetps.ServerUnavailableError, match="has lost its tables"):
            table(ids)


def test_a_whole_cluster_stops_and_starts_again_from_its_own_saves(processes, monkeypatch):
    cluster = Cluster(processes, 2, *TWO_COPIES, "--save-every=1000")
    job, endpoints = summing(cluster, save_every=1000), list(cluster.servers)
    for server in cluster.servers.values():
        server.send_signal(signal.SIGTERM)
    for endpoint in endpoints:
        cluster.servers.pop(endpoint).finish()
    for endpoint in endpoints:
        cluster.add(endpoint=endpoint)
    job.train()
    job.finish()


def test_status_and_prometheus_show_each_shard(processes, monkeypatch):
    cluster = Cluster(processes, 1, "--replicas=2", "--shards=2")
    (first,), port = cluster.servers, free_port()
    second = cluster.add(f"--metrics=127.0.0.1:{port}")
    cluster.connect(monkeypatch)
    fleetps.SparseEmbedding("rows", 1).assign(torch.arange(5), torch.ones(5, 1))
    servers = status_of(cluster, cluster.etcd.url)
    assert [server["endpoint"] for server in servers] == [first, second]
    fields = "shard", "role", "primary", "backups", "has_spare", "lag"
    assert [[shard[field] for field in fields] for shard in servers[1]["shards"]] == [
        [0, "backup", first, [second], True, None],
        [1, "primary", second, [first], True, 0],
    ]
    cluster.kill(first)
    cluster.settle()
    assert cluster.command("status", second).finish().count("no spare") == 2

    def metrics():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    wait_until(lambda: 'fleetps_shard_has_spare{shard="0"} 0.0' in metrics(), "it has no spare")
    assert f'fleetps_shard_owner{{endpoint="{second}",role="primary",shard="0"}} 1.0' in metrics()
    assert 'fleetps_shard_lag_entries{shard="1"} 0.0' in metrics()


def test_a_member_of_etcd_dies_with_a_server(processes):
    cluster = Cluster(processes, 2, *TWO_COPIES, etcd=Etcd(processes, 3))
    job = summing(cluster)
    cluster.etcd.members[0].send_signal(signal.SIGKILL)
    cluster.kill(next(iter(cluster.servers)))
    job.train()
    job.finish()


def test_rows_on_disk_move_and_a_backup_takes_over_from_a_failed_disk(processes, monkeypatch):
    def train(disturb):
        torch.manual_seed(0)
        table = fleetps.SparseEmbedding("rows", 16, row_dtype="bfloat16")
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(table.parameters()), exact())
        for step, ids in enumerate(torch.randint(40_000, (60, 1000))):
            optimizer.minimize((table(ids) - 1).square().sum())
            disturb(step)
        ids, rows = table.export()
        fleet.stop_worker()
        return ids.sort().values, rows[ids.argsort()]

    def disturb(step):
        if step == 25:
            cluster.add()
        elif step == 50:
            cluster.settle()
            descriptors = Path(f"/proc/{server.pid}/fd").iterdir()
            os.truncate(next(fd for fd in descriptors if "/spill/" in os.readlink(fd)), 0)

    expected = train(lambda step: None)
    flags = "--replicas=2", "--shards=1", "--max-memory=2M", "--spill-dir=spill"
    cluster = Cluster(processes, 1, *flags)
    (server,) = cluster.servers.values()
    cluster.connect(monkeypatch)
    fleet.init()
    torch.testing.assert_close(train(disturb), expected, rtol=0, atol=0)
    assert re.search("is now served by server 1 .* cannot be read", server.output)


def test_a_server_with_the_only_copies_waits_for_another_before_it_ends(processes):
    cluster = Cluster(processes, 1, *TWO_COPIES, FLEETPS_FAILOVER_S="30")
    late = cluster.add()
    job, first = summing(cluster), next(iter(cluster.servers))
    cluster.servers[late].send_signal(signal.SIGTERM)
    cluster.servers.pop(late).finish()
    (leaving := cluster.servers.pop(first)).send_signal(signal.SIGTERM)
    wait_until(lambda: "waits for another server" in leaving.output, "it says why it stays")
    cluster.add(endpoint=late)
    assert "has handed all its shards on" in leaving.finish()
    job.train()
    job.finish()


def test_a_server_that_ends_with_the_only_copies_of_a_running_job_fails(processes):
    cluster = Cluster(processes, 1, "--shards=2")
    Summing(processes, cluster.workers(1, Summing.SCRIPT, "async", 1000))
    (server,) = cluster.servers.values()
    server.send_signal(signal.SIGTERM)
    assert "ends with the only copies of shards [0, 1]" in server.finish(succeeds=False)


def replace_the_server(cluster):
    (old,) = cluster.servers
    cluster.add()
    cluster.settle()
    cluster.servers[old].send_signal(signal.SIGTERM)
    cluster.servers.pop(old).finish()


def restart_the_server(cluster):
    ((endpoint, server),) = cluster.servers.items()
    server.send_signal(signal.SIGTERM)
    server.finish()
    cluster.add(endpoint=endpoint)


def test_a_shard_that_has_only_moved_is_in_the_last_save(processes, monkeypatch):
    cluster = Cluster(processes, 1, "--shards=2", "--checkpoint-dir=.", "--save-every=inf")
    cluster.connect(monkeypatch)
    table = fleetps.SparseEmbedding("rows", 1)
    table.assign(ids := torch.arange(50), rows := torch.randn(50, 1))
    replace_the_server(cluster)
    restart_the_server(cluster)
    assert table(ids).equal(rows)


def test_a_worker_resumes_on_a_shard_that_has_moved_since_its_restore(processes):
    cluster = Cluster(processes, 1, "--shards=2", "--checkpoint-dir=.", "--save-every=inf")
    job = Summing(processes, workers := cluster.workers(1, Summing.SCRIPT, "async", 1000))
    workers[0].send_signal(signal.SIGSTOP)
    restart_the_server(cluster)
    cluster.settle()
    replace_the_server(cluster)
    workers[0].send_signal(signal.SIGCONT)
    job.train()
    job.finish()
    assert "It has lost 0 updates" in job.output
