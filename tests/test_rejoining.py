"""A worker comes back to a job whose other worker keeps making collectives without it."""

from types import SimpleNamespace

import numpy as np
import pytest
from simulator.scenario import LAUNCH
from simulator.world import Process, Server, World

from fleetps import fleet
from fleetps.launch.ranks import Rank, Role
from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.server.options import Options
from fleetps.training.job import Job

SHARED, RETURNS_AT = 4, 6.0


def join(process):
    connection = SimpleNamespace(
        client=process.client, launch=LAUNCH, close=process.close, note_finishing=int
    )
    return Job(Rank(Role.WORKER, process.worker, 2, 2), fleet.DistributedStrategy(), connection)


def count_workers(job):
    one = [], np.ones(1, np.int64)
    return job.collective(m.Meet("all_reduce", m.Pull(), "sum", one)).values[0][1].item()


@pytest.mark.parametrize("pause_s", [0, 1])
@pytest.mark.parametrize("cut_s", [0.02, 0.15, 0.5])
@pytest.mark.parametrize("slow_server", [0, 1])
def test_collectives_that_pass_between_its_joins_go_on_without_it(slow_server, cut_s, pause_s):
    world, counts, stopped_at = World(0), {0: [], 1: []}, {}
    world.placement = Placement.one_shard_each(2)
    world.servers += [Server(world, index, Options()) for index in range(2)]

    def stays(process):
        job = join(process)
        while counts[0].count(2) < SHARED:
            process.compute(0.03)
            counts[0].append(count_workers(job))
        stopped_at[0] = world.now
        job.stop()

    def dies(process):
        join(process).router()

    def returns(process):
        world.cut_until[1, slow_server] = world.now + cut_s
        job = join(process)
        job.router()
        process.compute(pause_s)
        counts[1] += [count_workers(job) for _ in range(SHARED)]
        process.compute(5)  # A shard that is one barrier off would hold the other worker till now.
        stopped_at[1] = world.now
        job.stop()

    Process(world, 0, stays), Process(world, 1, dies)
    world.after(RETURNS_AT, Process, world, 1, returns)
    world.run(lambda: len(stopped_at) == 2, 30)

    assert [process.error for process in world.processes.values()] == [None] * 3
    assert counts[1] == counts[0][-SHARED:] == [2] * SHARED
    assert set(counts[0][:-SHARED]) == {1}
    assert stopped_at[0] < stopped_at[1] - 4
