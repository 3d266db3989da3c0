"""The recipes of `deploy/` under Slurm, with two nodes."""

import os
import re
import shlex
import sys

import pytest
from machines import ADDRESSES
from resuming import SCRIPT, Resuming
from support import JOBS, ROOT, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=5
NodeName=node[0-1] CPUs=4 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""
RECIPES = {
    "srun python": ["--ntasks-per-node=2", ROOT / "deploy/slurm.sbatch"],
    "srun torchrun": [
        "--cpus-per-task=2", ROOT / "deploy/slurm-torchrun.sbatch", "--nproc-per-node=2",
    ],
}  # fmt: skip


class Slurm:
    def __init__(self, machines, processes):
        self._processes, folder = processes, processes.folder
        self._variables = {"SLURM_CONF": folder / "slurm.conf"}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        processes.run("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munge listens")
        for node in (1, 0):
            machines.enter(node)
            processes.run("slurmd", "-D", **self._variables)
        processes.run("slurmctld", "-D", **self._variables)
        wait_until(lambda: self.do("sinfo", "-ho", "%D %T") == "2 idle", "both nodes are up")

    def do(self, *command):
        return self._processes.run(*command, **self._variables).finish().strip()

    def submit(self, *arguments):
        return self.do("sbatch", "--parsable", "--output=job.log", *arguments)

    def finish(self, job):
        states = []

        def has_ended():
            states[:] = re.findall(r"JobState=(\w+)", self.do("scontrol", "show", "job", job))
            return not {"PENDING", "RUNNING", "COMPLETING"} & set(states)

        wait_until(has_ended, "the job ends")
        assert set(states) == {"COMPLETED"}, (self._processes.folder / "job.log").read_text()


@pytest.fixture
def slurm(machines, processes):
    return Slurm(machines, processes)


@pytest.mark.parametrize("recipe", RECIPES)
def test_four_workers_on_two_nodes_train_one_model(slurm, processes, recipe):
    slurm.finish(slurm.submit("--nodes=2", *RECIPES[recipe], JOBS / "traced.py", "async", 10))
    whole = {"dense": [[10]] * 4, "rows": [[10]] * 4, "global_step": 40}
    assert processes.results(4) == [whole] * 4
    wait_until(lambda: not processes.own_servers(), "the servers end")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_requeued_job_resumes_from_its_checkpoint(slurm, processes, recipe):
    job = Resuming(processes)
    number = slurm.submit("--nodes=2", *RECIPES[recipe], SCRIPT, "async", "loads")
    servers = job.wait_for("trains", 4)[0]["servers"]
    assert sorted(server.partition(":")[0] for server in servers) == list(ADDRESSES)
    least, most = job.save()
    slurm.do("scontrol", "requeue", number)
    job.wait_for("trains", 8)
    job.tell("enough")
    slurm.finish(number)
    assert 0 < least <= min(start["least"] for start in job.notes("start")[4:]) <= most
    wait_until(lambda: not processes.own_servers(), "the servers end")


@pytest.mark.parametrize(
    ("flags", "jobs"),
    [
        (["--ntasks=4", "--wrap=python {} sync"], 1),
        (["--array=0-1", "--wrap=srun python {} sync"], 2),
    ],
)
def test_a_lone_script_and_the_tasks_of_an_array_are_jobs_of_one(slurm, processes, flags, jobs):
    (job := Resuming(processes)).tell("enough")
    slurm.finish(slurm.submit(*(flag.format(SCRIPT) for flag in flags)))
    assert [(end["workers"], end["most"]) for end in job.notes("end")] == [(1, 5)] * jobs


@pytest.mark.parametrize(("command", "workers"), [("python", 1), ("srun --overlap python", 2)])
def test_an_interactive_shell_is_lone_and_its_steps_are_not(slurm, processes, command, workers):
    (job := Resuming(processes)).tell("enough")
    in_shell = f'[ "$SLURM_PROCID" != 0 ] || {command} {SCRIPT} async'
    srun = shlex.join(["srun", "--ntasks=2", "--pty", "sh", "-c", in_shell])
    slurm.do(sys.executable, "-c", "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])", srun)
    assert [end["workers"] for end in job.notes("end")] == [workers] * workers
