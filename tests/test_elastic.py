"""torchrun with several nodes that come, go, fail and finish apart. Each node is one agent."""

import contextlib
import time

import psutil
import pytest
from resuming import SCRIPT, Resuming
from support import JOBS, free_port, wait_until

RENDEZVOUS = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
# Without this, torchrun itself fails to take in a new node.
CAN_GROW = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=1", "--local-addr=127.0.0.1"


@pytest.fixture
def job(processes):
    return Resuming(processes)


def elastic(processes, *arguments, **variables):
    """Returns a function that starts one more node of the job."""
    flags = "--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=job"
    endpoint = f"--rdzv-endpoint=127.0.0.1:{free_port()}"

    def start_node(is_host=False, is_first=False):
        """torchrun ranks the nodes by their addresses."""
        address = f"--local-addr=127.0.0.{1 if is_first else 2 if is_host else 3}"
        own = endpoint, address, f"--rdzv-conf={RENDEZVOUS},is_host={is_host}"
        return processes.python(*TORCHRUN, *flags, *own, SCRIPT, *arguments, **variables)

    return start_node


def static(processes, *arguments, **variables):
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return [
        processes.python(*TORCHRUN, *flags, f"--node-rank={node}", *arguments, **variables)
        for node in range(2)
    ]


def power_off(agent):
    for process in [(root := psutil.Process(agent.pid)), *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_training_goes_on_from_the_live_tables_as_a_node_joins_and_leaves(processes, job, mode):
    start_node = elastic(processes, mode, "loads", **CAN_GROW)
    first = start_node(is_host=True)
    job.wait_for("trains", 1)
    _, saved = job.save()
    time.sleep(0.5)
    second = start_node(is_first=mode == "async")
    both = job.wait_for("trains", 3)[1:]
    power_off(second)
    job.tell("note")
    (survivor,) = job.wait_for("goes on", 1)
    assert (survivor["rank"], survivor["workers"]) == (mode == "async", 2)
    job.tell(f"die{survivor['rank']}")  # torchrun counts its nodes again only at a restart.
    job.wait_for("trains", 4)
    job.tell("enough")
    first.finish()

    starts = job.notes("start")
    assert [start["workers"] for start in starts] == [1, 2, 2, 1]
    assert all(start["servers"] == starts[0]["servers"] for start in starts)
    assert min(start["least"] for start in starts[1:3]) > saved
    assert starts[3]["least"] >= max(note["most"] for note in both)
    wait_until(lambda: not processes.alive(), "the servers end")


def test_standalone_servers_are_not_rolled_back_when_a_node_joins(processes, job):
    (endpoint,) = processes.serve(1, "--checkpoint-dir", processes.folder)
    start_node = elastic(processes, "async", "loads", FLEETPS_ENDPOINTS=endpoint, **CAN_GROW)
    nodes = [start_node(is_host=True)]
    job.wait_for("trains", 1)
    _, saved = job.save()
    time.sleep(0.5)
    nodes.append(start_node())
    job.wait_for("trains", 3)
    job.tell("enough")
    for node in nodes:
        node.finish()
    assert min(start["least"] for start in job.notes("start")[1:]) > saved


@pytest.mark.parametrize(("habit", "variables"), [("loads", CAN_GROW), ("never loads", {})])
def test_a_shard_that_leaves_with_its_node_means_the_checkpoint_or_an_error(
    processes, job, habit, variables
):
    start_node = elastic(processes, "async", habit, FLEETPS_TIMEOUT_S=12, **variables)
    first, second = start_node(is_host=True), start_node(is_first=habit == "loads")
    assert len(job.wait_for("trains", 2)[0]["servers"]) == 2, "the nodes did not start together"
    least, most = job.save()
    time.sleep(0.5)
    power_off(second)
    if habit == "loads":
        job.wait_for("trains", 3)
        job.tell("enough")
        assert "It goes back to the checkpoint" in first.finish()
        again = job.notes("start")[2]
        assert least <= again["least"] <= again["most"] <= most
    else:
        output = first.finish(succeeds=False)
        assert "the job's tables are lost" in output
        assert "fleet.load_model()" in output
        assert len(job.notes("trains")) == 2
    wait_until(lambda: not processes.alive(), "the servers end")


def test_sync_mode_goes_on_when_static_rendezvous_restarts_one_node(processes, job):
    nodes = static(processes, "--max-restarts=1", SCRIPT, "sync")
    before = job.wait_for("trains", 2)
    job.tell("die1")
    job.wait_for("trains", 3)
    job.tell("enough")
    for node in nodes:
        node.finish()
    assert [start["rank"] for start in job.notes("start")[2:]] == [1]
    assert job.notes("start")[2]["least"] >= before[0]["least"]


def test_collectives_never_pair_a_restarted_node_with_one_that_went_on(processes, job):
    nodes = static(processes, "--max-restarts=3", SCRIPT, "async", "sums")
    job.wait_for("trains", 2)
    job.tell("die1")
    job.wait_for("trains", 4)
    assert "torchrun restarted worker 1 but not worker 0" in nodes[0].output
    assert sorted(note["rank"] for note in job.notes("trains")[2:]) == [0, 1]


@pytest.mark.parametrize(("early", "backend"), [(0, "static"), (1, "static"), (0, "c10d")])
def test_a_node_that_finishes_long_before_the_other_does_not_end_the_job(processes, early, backend):
    """torchrun's 300 s at its exit barrier have no flag, so this launcher makes them one."""
    (launcher := processes.folder / "impatient.py").write_text(
        "import functools, torch.distributed.launcher.api as api, torch.distributed.run as run\n"
        "api.LocalElasticAgent = functools.partial(api.LocalElasticAgent, exit_barrier_timeout=1)\n"
        "run.main()\n"
    )
    leave = "3=if os.environ['EARLY'] == 'True': fleet.stop_worker(); mark('left'); sys.exit()"
    train_on = "4=wait_for('left'); time.sleep(4)"
    evaluate = (
        "end=fleet.stop_worker(); time.sleep(4); print('sum', dense.sum().item()); sys.exit()"
    )
    script = JOBS / "traced.py", "async", 6, leave, train_on, evaluate
    flags = "--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    nodes = [
        processes.python(
            launcher, *TORCHRUN[2:], *flags, f"--node-rank={node}",
            f"--rdzv-conf=is_host={node == 0}", *script, EARLY=node == early,
        )
        for node in range(2)
    ]  # fmt: skip
    assert "sum 9000.0" in nodes[1 - early].finish()
    nodes[early].finish()


def test_a_restarted_script_with_no_steps_left_does_not_end_on_lost_tables(processes):
    kill = "import psutil; [each.kill() for each in psutil.Process().children()]; die()"
    script = JOBS / "traced.py", "async", 2
    plot = (
        "0=if Path('once').exists(): fleet.stop_worker(); sys.exit()",
        f"end=mark('once'); {kill}",
    )
    output = processes.torchrun(1, "--max-restarts=1", *script, *plot).finish(succeeds=False)
    assert "tables are lost, and the model has its initial values again" in output


def test_a_node_that_has_no_worker_does_not_hold_the_others_up(processes):
    (script := processes.folder / "roles.py").write_text(
        "import os\n"
        "from fleetps import fleet\n"
        "if os.environ['RANK'] == '1':\n"
        "    fleet.init(fleet.UserDefinedRoleMaker(current_id=0, role=fleet.Role.WORKER,\n"
        "        worker_num=1, server_endpoints=[os.environ['SERVER']]))\n"
        "    print('sum', fleet.metrics.sum(3))\n"
    )
    assert "sum 3" in static(processes, script, SERVER=processes.serve()[0])[1].finish()


def test_uneven_sync_steps_before_torchs_barrier_name_the_cure(processes):
    group = "0=import torch.distributed as dist; dist.init_process_group('gloo')"
    script = JOBS / "traced.py", "sync", 3, group, "2=rank and dist.barrier()"
    launcher = processes.torchrun(2, *script, GLOO_SOCKET_IFNAME="lo")
    wait_until(lambda: "call fleet.barrier_worker() on every worker" in launcher.output, "advice")
    assert "worker 1" in launcher.output
