"""Two torchrun agents in two network namespaces of this machine, joined by one cable."""

import time

from machines import ADDRESSES
from support import JOBS, wait_until


def test_a_job_on_two_machines_outlasts_a_partition_and_loses_nothing(machines, processes):
    options = ["--nnodes=2", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    script = JOBS / "traced.py", "sync", 40, "20=mark(f'half{rank}'); wait_for('cut')"
    save = "end=fleet.barrier_worker(); fleet.save_persistables('saved'); mark('done')"
    agents = []
    for node in range(2):
        machines.enter(node)
        arguments = f"--node-rank={node}", f"--local-addr={ADDRESSES[node]}", *script, save
        agents.append(processes.torchrun(1, *options, *arguments, FLEETPS_SHARED_MEMORY=0))
    wait_until(lambda: len(list(processes.folder.glob("half*"))) == 2, "both workers train")
    servers = processes.own_servers()
    assert sorted(server.cmdline()[-2] for server in servers) == list(ADDRESSES)

    machines.do(1, "ip", "link", "set", "cable", "down")
    (processes.folder / "cut").touch()
    time.sleep(3)
    assert not (processes.folder / "done").exists()
    machines.do(1, "ip", "link", "set", "cable", "up")
    for agent in agents:
        agent.finish()
    for result in processes.results(2):
        assert result == {"dense": [[20], [20]], "rows": [[20], [20]], "global_step": 40}
    assert len(list(processes.folder.glob("saved/*/server1-*"))) == 2
