"""A job that starts its own servers, with two copies of each shard and nothing installed."""

import pytest
from clusters import Summing
from resuming import Resuming
from support import free_port, wait_until
from test_elastic import CAN_GROW, elastic, power_off

TWO_COPIES = {"FLEETPS_REPLICAS": 2, "FLEETPS_FAILOVER_S": 2}


def server_process(processes, index):
    found = [
        p
        for p in processes.alive()
        if "fleetps.launch.replica" in (words := p.cmdline()) and words[4] == str(index)
    ]
    return found[0] if found else None


def has_spares(processes, endpoints):
    status = processes.python("-m", "fleetps", "status", *endpoints, FLEETPS_SECRET="s")
    return (
        status.wait() == 0
        and status.output.count(" backup ") == 2
        and "no spare" not in status.output
    )


@pytest.mark.parametrize("launcher", ["torchrun", "variables"])
def test_each_server_is_killed_in_turn_and_a_new_one_takes_its_place(processes, launcher):
    script, variables = (Summing.SCRIPT, "async", 3), TWO_COPIES | {"FLEETPS_SECRET": "s"}
    if launcher == "torchrun":
        workers = [processes.torchrun(2, *script, **variables)]
    else:
        variables |= {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        workers = [processes.python(*script, RANK=rank, **variables) for rank in range(2)]
    job, servers = Summing(processes, workers, 2), [server_process(processes, i) for i in range(2)]
    endpoints = [
        "{}:{}".format(*c.laddr)
        for s in servers
        for c in s.net_connections()
        if c.status == "LISTEN"
    ]
    for server in servers:
        wait_until(lambda: has_spares(processes, endpoints), "each shard has a backup")
        server.kill()
        job.train()
    job.finish()
    assert "server 0 ended with status -9. A new one takes its place." in job.output
    assert "Traceback" not in job.output
    wait_until(lambda: not processes.alive(), "the servers end")


def test_the_tables_outlive_a_node_that_had_a_server(processes):
    job = Resuming(processes)
    start_node = elastic(processes, "async", "never loads", **CAN_GROW, **TWO_COPIES)
    first, second = start_node(is_host=True), start_node()
    both = job.wait_for("trains", 2)
    assert [start["workers"] for start in job.notes("start")] == [2, 2]
    power_off(second)
    job.tell("note")
    (survivor,) = job.wait_for("goes on", 1)
    job.tell(f"die{survivor['rank']}")  # torchrun counts its nodes again only at a restart.
    job.wait_for("trains", 3)
    (start,) = job.notes("start")[2:]
    assert start["least"] >= max(note["most"] for note in both) > 0
    assert len(start["servers"]) == 2
    job.tell("enough")
    first.finish()
    wait_until(lambda: not processes.alive(), "the servers end")


def test_fewer_servers_than_copies_are_refused(processes):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0}
    worker = processes.python(
        Summing.SCRIPT, "async", 1, FLEETPS_SERVERS=1, **variables, **TWO_COPIES
    )
    assert "raise FLEETPS_SERVERS" in worker.finish(succeeds=False)
