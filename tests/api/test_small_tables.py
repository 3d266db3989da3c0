"""Small tables lie on few of a job's shards, and a step skips the others."""

import copy
import json
import shutil
import signal

import psutil
import pytest
import torch
from support import ROOT, Net, assert_same, batches, exact, free_port, plain_step, wait_until
from test_faults import stop
from torch import nn, optim

from fleetps import fleet
from fleetps.client.status import ask
from fleetps.protocol.placement import WEIGHTS_A_SHARD, Span, choose_spans
from fleetps.protocol.specs import ParameterSpec
from fleetps.transport.endpoint import Endpoint

SAMPLES = ROOT / "tests" / "checkpoints"


class Mixed(Net):
    """On five shards, its table has the first, its first group the next two, and `out` one."""

    def __init__(self, sparse=True):
        torch.manual_seed(0)
        super().__init__(sparse)
        self.wide = nn.Parameter(torch.linspace(0, 1, WEIGHTS_A_SHARD))

    def forward(self, batch):
        return super().forward(batch) + self.wide.square().mean()

    def optimizers(self):
        groups = [self.wide, *self.hidden.parameters()], self.out.parameters()
        return (
            optim.SparseAdam(self.table.parameters(), lr=0.05),
            optim.Adam([{"params": group} for group in groups], lr=0.05),
        )


def one_optimizer(model):
    rest = [model.wide, *model.hidden.parameters()]
    groups = model.table.parameters(), rest, model.out.parameters()
    return optim.Adagrad([{"params": group} for group in groups], lr=0.1, lr_decay=0.2)


def train(model, optimizers, steps, seed=1):
    for batch in batches(steps, seed):
        plain_step(model(batch), *optimizers)


def statuses(endpoints):
    return ask([Endpoint.parse(each, "a server") for each in endpoints], 30)


def held(status):
    return [table.get("weights", table.get("rows")) for table in status["tables"]]


def test_tables_take_turns_on_the_shards():
    def spans(total, *shares, kind="dense"):
        sizes = [[int(share * WEIGHTS_A_SHARD)] for share in shares]
        listed = [ParameterSpec("", str(n), kind, size, "") for n, size in enumerate(sizes)]
        return {key: span[:2] for key, span in choose_spans(listed, total).items()}

    assert spans(4, 0, 1, 1.1, 0.5) == {"0": (0, 1), "1": (1, 1), "2": (2, 2), "3": (0, 1)}
    assert spans(4, 3, 3.1, 2) == {"0": (0, 3), "2": (2, 2)}
    assert spans(3, 0.1) == spans(8, 0.1, kind="named") == {}
    assert [Span(1, 2, 4).place_of(shard).number for shard in range(4)] == [2, 0, 1, 2]


def test_steps_skip_the_other_servers_and_adams_step_counts_stay_right(processes):
    fleet.init(servers=(endpoints := processes.serve(5)))
    oracle = copy.deepcopy(model := Mixed())
    wrapped = [fleet.distributed_optimizer(each, exact()) for each in model.optimizers()]
    train(oracle, plain := oracle.optimizers(), 30)
    train(model, wrapped, 30)
    steps = [status["updates"] for status in statuses(endpoints)]
    assert steps == [60, 30, 30, 0, 0]
    assert_same(model, oracle)
    for mine, torchs in zip(wrapped, plain, strict=True):
        torch.testing.assert_close(mine.state_dict()["state"], torchs.state_dict()["state"])


@pytest.mark.parametrize(
    "strategy", [{"mode": "sync"}, {"max_staleness": 0}, {"mode": "geo"}], ids=str
)
def test_every_mode_gives_plain_torchs_result(processes, strategy):
    fleet.init(servers=(endpoints := processes.serve(5)))
    oracle = copy.deepcopy(model := Mixed())
    wrapped = fleet.distributed_optimizer(one_optimizer(model), exact(**strategy))
    train(oracle, [one_optimizer(oracle)], 8)
    train(model, [wrapped], 8)
    fleet.barrier_worker()
    assert_same(model, oracle)
    half = (WEIGHTS_A_SHARD + 112) // 2
    expected = [[0, 0, Net.ROWS], [half, 0, 0], [half, 0, 0], [0, 8, 0], [0, 0, 0]]
    assert list(map(held, statuses(endpoints))) == expected


def test_a_fresh_optimizer_moves_the_tables_with_their_gradients(processes):
    fleet.init(servers=processes.serve(4))
    oracle = copy.deepcopy(model := Mixed())
    for net, wrap in (oracle, lambda inner, _: inner), (model, fleet.distributed_optimizer):
        train(net, [wrap(one_optimizer(net), exact())], 3)
        net(batches(1, seed=5)[0]).backward()
        train(net, [wrap(optim.SGD([*net.parameters()], lr=0.1), exact())], 3)
    assert_same(model, oracle)


def resume(endpoints, load=None):
    """Trains on from four steps, and compares with plain torch."""
    fleet.init(servers=endpoints)
    oracle = copy.deepcopy(model := Mixed())
    wrapped = fleet.distributed_optimizer(one_optimizer(model), exact())
    if load:
        fleet.load_model(load)
    train(oracle, [plain := one_optimizer(oracle)], 4)
    train(oracle, [plain], 3, seed=2)
    train(model, [wrapped], 3, seed=2)
    assert_same(model, oracle)


def train_four_steps(endpoints):
    fleet.init(servers=endpoints)
    model = Mixed()
    train(model, [fleet.distributed_optimizer(one_optimizer(model), exact())], 4)


@pytest.mark.parametrize(("before", "after"), [(5, 2), (2, 4)])
@pytest.mark.parametrize("at_start", [False, True], ids=["load_model", "restore"])
def test_a_checkpoint_loads_on_other_servers(processes, before, after, at_start):
    flags = "--checkpoint-dir", "."
    train_four_steps(processes.serve(before, *flags))
    fleet.save_persistables("saved")
    fleet.stop_worker()
    manifest = json.loads((processes.folder / "saved" / "manifest.json").read_text())
    assert manifest["version"] == (2 if before > 3 else 1)
    flags += ("--restore", "saved") * at_start
    resume(processes.serve(after, *flags), None if at_start else "saved")


def test_the_sample_of_format_2_loads(processes):
    shutil.copytree(SAMPLES / "format-2", processes.folder / "saved")
    resume(processes.serve(4, "--checkpoint-dir", "."), "saved")


@pytest.mark.parametrize("is_format_1", [False, True])
def test_own_saves_keep_the_shards_that_their_tables_had(processes, is_format_1, caplog):
    """In format 1, every table was cut over all shards."""
    code = "from fleetps.protocol import placement; placement._MIN_SHARDS_FOR_SPANS = 9; "
    start = "-c", code * is_format_1 + "import fleetps.__main__", "serve"
    flags = "--checkpoint-dir", ".", "--save-every", "inf"
    servers = [
        processes.python(*start, *flags, "--bind", f"127.0.0.1:{free_port()}") for _ in range(4)
    ]
    train_four_steps([server.endpoint for server in servers])
    fleet.stop_worker()
    for server in servers:
        stop(server, signal.SIGTERM)
    resume(endpoints := processes.serve(4, *flags))
    assert all(held(statuses(endpoints)[0])) == is_format_1
    assert "lacks" not in caplog.text


def test_a_server_whose_own_save_is_older_than_the_others_is_named(processes, caplog):
    flags = "--checkpoint-dir", ".", "--save-every", "inf"
    for _ in range(2):
        train_four_steps(processes.serve(5, *flags))
        fleet.stop_worker()
        for server in processes.started[-5:]:
            stop(server, signal.SIGTERM)
    shutil.rmtree(max((processes.folder / "server-2-of-5").glob("0*")))
    train_four_steps(processes.serve(5, *flags))
    (warning,) = (line for line in caplog.messages if "lacks" in line)
    assert warning.startswith("server 2") and "lacks 4 updates" in warning


FROZEN_WORKER = """
import os, signal, torch
from fleetps import fleet
weight = torch.nn.Parameter(torch.zeros(1))
inner = torch.optim.SGD([weight], lr=1)
optimizer = fleet.distributed_optimizer(inner, fleet.DistributedStrategy(max_pending=0))
fleet.barrier_worker()
for _ in range(5):
    optimizer.minimize(weight.sum())
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_save_does_not_wait_for_a_frozen_worker_to_reach_the_shards_that_it_skips(processes):
    endpoints = ",".join(processes.serve(4, "--checkpoint-dir", "."))
    other = processes.python("-c", FROZEN_WORKER, RANK=1, WORLD_SIZE=2, FLEETPS_ENDPOINTS=endpoints)
    fleet.init(fleet.UserDefinedRoleMaker(worker_num=2, server_endpoints=endpoints))
    fleet.distributed_optimizer(optim.SGD([nn.Parameter(torch.zeros(1))], lr=1), exact())
    fleet.barrier_worker()
    process = psutil.Process(other.pid)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the other worker froze")
    fleet.save_persistables("saved")
    manifest = json.loads((processes.folder / "saved" / "manifest.json").read_text())
    assert manifest["global_steps"] == {"optimizer 0": 5}
    # Had the save waited, the servers would have given the worker up by now.
    assert statuses(endpoints.split(","))[3]["workers"][1]["state"] == "running"
