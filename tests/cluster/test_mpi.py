"""Open MPI's `mpirun`, on one node and on two."""

import shlex
import sys

import pytest
from support import JOBS, wait_until

MPIRUN = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2
SCRIPT = sys.executable, JOBS / "traced.py", "async", 10
ONE_MODEL = [{"dense": [[10], [10]], "rows": [[10], [10]], "global_step": 20}] * 2


@pytest.fixture
def on_two_nodes(machines, processes):
    """mpirun's flags. It reaches the other node through a script that stands in for ssh."""
    shell = processes.folder / "to-node1"
    shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(machines.prefix(1))} sh -c "$*"\n')
    shell.chmod(0o755)
    machines.enter(0)
    return "--host", "node0,node1", "--mca", "plm_rsh_agent", shell


def test_ranks_on_one_node_need_no_variable(machines, processes):
    machines.enter(0)
    processes.run(*MPIRUN, *SCRIPT).finish()
    assert processes.results(2) == ONE_MODEL
    wait_until(lambda: not processes.alive(), "the server ends")


def test_ranks_on_two_nodes_meet_at_master_addr(processes, on_two_nodes):
    processes.run(*MPIRUN, *on_two_nodes, "-x", "MASTER_ADDR=node0", *SCRIPT).finish()
    assert processes.results(2) == ONE_MODEL
    wait_until(lambda: not processes.alive(), "the servers end")


def test_ranks_on_two_nodes_are_refused_without_it(processes, on_two_nodes):
    output = processes.run(*MPIRUN, *on_two_nodes, *SCRIPT).finish(succeeds=False)
    assert "nowhere to meet. Set MASTER_ADDR" in output
