"""ZeroMQ's heartbeat hears only whole frames, so a message must come in frames that are small."""

import contextlib

import numpy as np
import pytest
import torch
import zmq
from proxy import Proxy
from support import exact, free_port

from fleetps import fleet
from fleetps.protocol import messages as m
from fleetps.transport import codec
from fleetps.transport.context import HEARTBEATS

QUICK = {int(zmq.HEARTBEAT_IVL): 100, int(zmq.HEARTBEAT_TIMEOUT): 3000}
SERVER = f"""
from fleetps import cli
from fleetps.transport.context import HEARTBEATS

HEARTBEATS.update({QUICK})
cli.main()
"""


def test_a_message_that_takes_longer_than_the_heartbeats_limit_arrives(processes, monkeypatch):
    """The push and its reply each take at least four seconds."""
    for option, value in QUICK.items():
        monkeypatch.setitem(HEARTBEATS, option, value)
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", "0")
    server = processes.python("-c", SERVER, "serve", "--bind", f"127.0.0.1:{free_port()}")
    weights = torch.nn.Parameter(torch.zeros(15 << 20))
    with contextlib.closing(Proxy(server.endpoint, bytes_a_second=15 << 20)) as proxy:
        fleet.init(servers=[proxy.endpoint], strategy=exact(timeout_s=60))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD([weights], lr=1))
        optimizer.minimize(weights.sum())
        assert weights.eq(-1).all()
        assert proxy.connections == 1
        fleet.stop_worker()


@pytest.mark.parametrize("sizes", [[(1 << 20) + 1], [15 << 20], [8000] * 2500, [100_000] * 50])
def test_no_frame_is_much_above_four_mebibytes(sizes):
    arrays = [np.zeros(size, np.float32) for size in sizes]
    for rows in (arrays, [codec.Joined(arrays)]):
        header, *frames = codec.encode(m.Response(0, 1, m.Pulled(rows=rows)))
        assert len(header) < 1.01 * (4 << 20)
        assert max(map(len, frames)) <= 4 << 20
