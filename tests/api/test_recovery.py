"""Checkpoints, exports and initial values stay whole around restarts, freezes and tight limits."""

import contextlib
import json
import pickle
import resource
import signal
import socket

import psutil
import pytest
import safetensors.numpy
import torch
from proxy import Proxy
from support import exact, free_port, wait_until
from torch import nn, optim

import fleetps
from fleetps import FleetError, SparseEmbedding, fleet


def counter(strategy=None):
    table = SparseEmbedding("t", 1, init_scale=0)
    sgd = optim.SGD(table.parameters(), lr=1, maximize=True)
    return table, fleet.distributed_optimizer(sgd, strategy or exact())


def saved_rows(folder):
    pieces = map(safetensors.numpy.load_file, folder.glob("*/server*"))
    return [row for piece in pieces for row in piece["values"].flatten().tolist()]


def test_a_save_waits_for_a_worker_that_has_yet_to_reconnect(processes, monkeypatch):
    flags, port = ("--checkpoint-dir", ".", "--save-every", "inf"), free_port()
    endpoints = processes.serve(1, *flags) + processes.serve(1, *flags, port=port)
    pusher = """
import os, signal, time, torch, fleetps
from fleetps import fleet
table = fleetps.SparseEmbedding("t", 1, init_scale=0)
optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), lr=1, maximize=True))
loss = table(torch.arange(64)).sum()
fleet.barrier_worker()
while not os.path.exists("push"):
    time.sleep(0.02)
optimizer.minimize(loss)
fleet.barrier_worker()
"""
    variables = {"WORLD_SIZE": "2", "FLEETPS_ENDPOINTS": ",".join(endpoints)}
    other = processes.python("-c", pusher, RANK=1, **variables)
    for name, value in (variables | {"RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    counter()
    fleet.barrier_worker()
    processes.started[1].send_signal(signal.SIGTERM)
    processes.started[1].finish()
    (processes.folder / "push").touch()

    def updates():
        status = processes.python("-m", "fleetps", "status", "--json", endpoints[0]).finish()
        return json.loads(status)["servers"][0]["updates"]

    wait_until(updates, "the push reaches the first server")
    other.send_signal(signal.SIGSTOP)
    processes.serve(1, *flags, port=port)
    processes.run("sh", "-c", f"sleep 3; kill -CONT {other.pid}")
    fleet.save_persistables("whole")
    assert saved_rows(processes.folder / "whole") == [1] * 64
    fleet.barrier_worker()
    other.finish()


def test_a_worker_that_thaws_after_another_took_over_adopts_the_trained_rows(processes):
    (endpoint,) = processes.serve()
    script = """
import os, signal, time, torch
from fleetps import fleet

rank = fleet.worker_index()
table = torch.nn.Embedding.from_pretrained(torch.zeros(2000, 4), freeze=False, sparse=True)
dense = torch.nn.Parameter(torch.zeros(4))
sgd = torch.optim.SGD([dense, table.weight], lr=1, maximize=True)
if rank == 0:  # The upload of the rows begins with this call, after that of the dense weights.
    arange = torch.arange
    def freeze(*arguments, **options):
        torch.arange = arange
        os.kill(os.getpid(), signal.SIGSTOP)
        return arange(*arguments, **options)
    torch.arange = freeze
optimizer = fleet.distributed_optimizer(sgd, fleet.DistributedStrategy(max_pending=0))
for _ in range(10 * rank):
    optimizer.minimize(table(torch.arange(2000)).sum() + dense.sum())
print("wrapped", flush=True)
while not os.path.exists("end"):
    time.sleep(0.02)
fleet.stop_worker()
print(table.weight.unique().tolist(), dense.unique().tolist())
"""
    with contextlib.closing(Proxy(endpoint)) as proxy:
        first = processes.python(
            "-c", script, RANK=0, WORLD_SIZE=2, FLEETPS_ENDPOINTS=proxy.endpoint
        )
        wait_until(lambda: psutil.Process(first.pid).status() == "stopped", "the freeze")
        proxy.cut()  # The heartbeat would do this after a minute.
        second = processes.python("-c", script, RANK=1, WORLD_SIZE=2, FLEETPS_ENDPOINTS=endpoint)
        wait_until(lambda: "wrapped" in second.output, "the other worker takes over and trains")
        first.send_signal(signal.SIGCONT)
        wait_until(lambda: "wrapped" in first.output or first.poll() is not None, "the thaw")
        (processes.folder / "end").touch()
        assert "adopts the other's values" in first.finish()
        assert all(worker.finish().endswith("[10.0] [10.0]\n") for worker in (first, second))


def test_a_worker_that_was_cut_off_from_a_collective_is_told_so_and_goes_on(processes):
    (endpoint,) = processes.serve()
    script = """
import os, signal, time
from fleetps import FleetError, fleet

fleet.barrier_worker()
if fleet.worker_index() == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
try:
    print("first", fleet.util.all_reduce(1), flush=True)
except FleetError as error:
    print(error, flush=True)
while not os.path.exists("go on"):
    time.sleep(0.02)
print("second", fleet.util.all_reduce(1))
"""
    with contextlib.closing(Proxy(endpoint)) as proxy:
        late = processes.python(
            "-c", script, RANK=0, WORLD_SIZE=2, FLEETPS_ENDPOINTS=proxy.endpoint
        )
        other = processes.python("-c", script, RANK=1, WORLD_SIZE=2, FLEETPS_ENDPOINTS=endpoint)
        wait_until(lambda: psutil.Process(late.pid).status() == "stopped", "the freeze")
        proxy.cut()
        wait_until(lambda: "first 1" in other.output, "the other goes on alone")
        late.send_signal(signal.SIGCONT)
        wait_until(lambda: "held while worker 0 was cut off" in late.output, "the error")
        (processes.folder / "go on").touch()
        assert all("second 2" in worker.finish() for worker in (late, other))


@pytest.mark.parametrize("event", ["a load", "a restart"])
def test_an_export_that_the_rows_are_renumbered_under_raises(event, processes):
    flags, port = ("--checkpoint-dir", ".", "--save-every", "inf"), free_port()
    fleet.init(servers=processes.serve(1, *flags, port=port))
    table, optimizer = counter()
    for start in (0, 500):
        optimizer.minimize(table(torch.arange(start, 1000)).sum())
    assert fleet.shrink(min_count=2) == 500
    fleet.save_persistables("checkpoint")
    next(pieces := table.export_pieces(max_rows=100))
    if event == "a load":
        fleet.load_model("checkpoint")
    else:
        processes.started[0].send_signal(signal.SIGTERM)
        processes.started[0].finish()
        processes.serve(1, *flags, port=port)
    with pytest.raises(FleetError, match=r"table 't' was loaded, or its server restarted"):
        list(pieces)
    assert table.export()[0].tolist() == list(range(500, 1000))


def test_a_server_at_its_descriptor_limit_still_gives_its_status(processes):
    (endpoint,) = processes.serve()
    server, (host, port) = psutil.Process(processes.started[0].pid), endpoint.split(":")
    watch = processes.python("-m", "fleetps", "status", "--json", "--timeout", "60", endpoint)
    watch.finish()
    wait_until(lambda: len(server.net_connections("tcp")) == 1, "the connection closes")
    # There is room for one connection, and for nothing that answering it might open.
    server.rlimit(resource.RLIMIT_NOFILE, (server.num_fds() + 1,) * 2)
    status = processes.python("-m", "fleetps", "status", "--json", endpoint).finish()
    assert json.loads(status)["servers"][0]["resident_bytes"] > 0
    socket.create_connection((host, int(port))).close()
    assert processes.started[0].poll() is None


def test_a_server_at_its_address_space_limit_still_saves(processes):
    fleet.init(servers=processes.serve(1, "--checkpoint-dir", "."))
    table, optimizer = counter()
    optimizer.minimize(table(torch.arange(100)).sum())
    server = psutil.Process(processes.started[0].pid)
    server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + (4 << 20),) * 2)
    fleet.save_persistables("checkpoint")
    assert saved_rows(processes.folder / "checkpoint") == [1] * 100


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("fleetps.worker.embedding", "SparseEmbedding"),
        ("fleetps.worker.embedding", "SparseEmbeddingBag"),
        ("fleetps.worker.loads", "_note"),
        ("fleetps.worker.matching", "Unmatched"),
        ("fleetps.worker.progress", "Staleness"),
        ("fleetps.serving.mapped_table", "MappedTable"),
        ("fleetps.serving.table_file", "TableFile"),
    ],
)
def test_the_names_in_earlier_pickles_are_found(module, name):
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert found is getattr(fleetps, name, found)
    assert found.__name__ == name or name == "_note"


def test_a_module_with_the_state_of_an_earlier_pickle_trains():
    state = nn.Module().__dict__ | {"name": "t", "embedding_dim": 1, "padding_idx": None}
    spec = {"name": "t", "dim": 1, "initializer": "uniform", "init_scale": 0.0, "seed": 0}
    spec |= dict.fromkeys(["count_filter", "probability", "max_rows"])
    earlier = SparseEmbedding.__new__(SparseEmbedding)
    earlier.__setstate__(state | {"_spec": spec, "_table": None})
    table, optimizer = counter()
    optimizer.minimize(earlier(torch.tensor([5])).sum())
    assert table(torch.tensor([5])).item() == 1
