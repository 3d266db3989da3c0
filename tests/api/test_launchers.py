"""The ranks of any launcher train one model. `tests/cluster` has the real Slurm, Ray and MPI."""

import time

import pytest
import torch
from support import JOBS, free_port, wait_until

from fleetps import ConfigurationError, ServerUnavailableError, fleet

SCRIPT = JOBS / "traced.py", "async", 5
ONE_MODEL = [{"dense": [[5], [5]], "rows": [[5], [5]], "global_step": 10}] * 2


def slurm(rank, size=2):
    step = {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_ID": 0}
    return step | {"SLURM_JOB_ID": 7, "SLURM_NTASKS": size, "SLURM_PROCID": rank}


def open_mpi(rank):
    sizes = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
    return sizes | {"OMPI_COMM_WORLD_RANK": rank, "PMIX_NAMESPACE": 41}


def mpich(rank):
    return {"PMI_SIZE": 2, "PMI_RANK": rank, "MASTER_ADDR": "127.0.0.1"}


def env(rank):
    return {"WORLD_SIZE": 2, "RANK": rank, "MASTER_ADDR": "127.0.0.1"}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("launcher", [slurm, open_mpi, mpich, env])
def test_ranks_train_one_model_and_leave_no_server(processes, launcher):
    common = {"MASTER_PORT": free_port(), "FLEETPS_SERVERS": 2}
    for worker in [processes.python(*SCRIPT, **launcher(rank), **common) for rank in (1, 0)]:
        worker.finish()
    assert processes.results(2) == ONE_MODEL
    wait_until(lambda: not processes.alive(), "the servers end")


@pytest.mark.parametrize(("scheme", "platform"), [("tcp", {}), ("file", {"WORLD_SIZE": 1})])
def test_the_processes_of_mp_spawn_train_one_model(processes, scheme, platform):
    place = f"127.0.0.1:{free_port()}" if scheme == "tcp" else processes.folder / "store"
    spawner = JOBS / "spawned.py", f"{scheme}://{place}"
    processes.python(*spawner, *SCRIPT, GLOO_SOCKET_IFNAME="lo", **platform).finish()
    assert processes.results(2) == ONE_MODEL
    wait_until(lambda: not processes.alive(), "the servers end")


def test_a_process_group_can_be_made_after_fleet_init(processes):
    group = "0=import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    common = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    for worker in [processes.python(*SCRIPT, group, **env(rank), **common) for rank in range(2)]:
        worker.finish()
    assert processes.results(2) == ONE_MODEL


def test_a_rank_that_began_alone_before_its_process_group_is_refused(processes):
    method = f"tcp://127.0.0.1:{free_port()}"
    group = "0=os.environ['WORLD_SIZE'] = '2'; import torch.distributed as d; "
    group += "d.init_process_group('gloo', {!r}, None, 2, {})"
    scripts = [(*SCRIPT, group.format(method, rank)) for rank in range(2)]
    for worker in [processes.python(*script, GLOO_SOCKET_IFNAME="lo") for script in scripts]:
        assert "Call init_process_group() before fleetps" in worker.finish(succeeds=False)


def test_the_rank_that_started_the_servers_stays_until_the_others_have_finished(processes):
    script = processes.folder / "uneven.py"
    script.write_text(
        "import pathlib, time, torch\n"
        "from fleetps import fleet\n"
        "weight = torch.nn.Parameter(torch.zeros(1))\n"
        "optimizer = fleet.distributed_optimizer(torch.optim.SGD([weight], 1, maximize=True))\n"
        "while fleet.worker_index() and not pathlib.Path('go').exists():\n"
        "    time.sleep(0.02)\n"
        "optimizer.minimize(weight.sum())\n"
        "fleet.stop_worker()\n"
        "print('stopped at', weight.item(), flush=True)\n"
    )
    port = free_port()
    first, last = (processes.python(script, **env(rank), MASTER_PORT=port) for rank in range(2))
    wait_until(lambda: "stopped at 1.0" in first.output, "the first worker stops")
    time.sleep(1)
    (processes.folder / "go").touch()
    assert "stopped at 2.0" in last.finish()
    first.finish()


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_PROCID": 0},  # A batch script.
        {"SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_COUNT": 8, **slurm(0, size=1)},
        {"WORLD_SIZE": 1, "RANK": 0, **slurm(5, size=8)},
        {"FLEETPS_ALONE": 1, **open_mpi(1)},
        {"FLEETPS_ALONE": 1, "TORCHELASTIC_RUN_ID": "job", **env(1)},
    ],
)
def test_a_lone_script_is_a_job_of_one(monkeypatch, variables):
    set_variables(monkeypatch, variables)
    weight = torch.nn.Parameter(torch.zeros(1))
    fleet.distributed_optimizer(torch.optim.SGD([weight], lr=1)).minimize(weight.sum())
    assert (fleet.worker_index(), fleet.worker_num()) == (0, 1)
    fleet.stop_worker()
    assert weight.item() == -1


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 2, "RANK": 1},
        {"PMI_SIZE": 2, "PMI_RANK": 1},
        open_mpi(1) | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1},
    ],
)
def test_ranks_that_cannot_meet_are_told_what_to_set(monkeypatch, variables):
    set_variables(monkeypatch, variables)
    with pytest.raises(ConfigurationError, match=r"rank 1 of 2.*MASTER_ADDR.*FLEETPS_ENDPOINTS"):
        fleet.init()


def test_a_rank_whose_peer_never_comes_gives_up(monkeypatch):
    set_variables(monkeypatch, slurm(0) | {"MASTER_PORT": free_port(), "FLEETPS_TIMEOUT_S": 0.5})
    with pytest.raises(ServerUnavailableError, match=r"2 ranks of srun did not call fleet\.init"):
        fleet.init()


def test_a_taken_port_is_named(monkeypatch, processes):
    (endpoint,) = processes.serve()
    set_variables(monkeypatch, slurm(0) | {"MASTER_PORT": endpoint.rpartition(":")[2]})
    with pytest.raises(ConfigurationError, match=f"store at {endpoint} .*Set MASTER_PORT"):
        fleet.init()


def test_a_role_maker_overrules_the_launchers_variables(monkeypatch, processes):
    set_variables(monkeypatch, {"WORLD_SIZE": 2})
    place = {"current_id": 0, "role": fleet.Role.WORKER, "worker_num": 1}
    fleet.init(fleet.UserDefinedRoleMaker(**place, server_endpoints=processes.serve()))
    assert fleet.metrics.sum(3) == 3
