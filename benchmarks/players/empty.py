"""The least that a step can send: one weight's gradient, and a wait for its new value.

`fleetps` takes such steps. `bare` has as many bytes echoed over ZeroMQ instead.
"""

import os
import sys
from collections.abc import Callable

import seat
import torch
import zmq

from fleetps import fleet

weight = torch.nn.Parameter(torch.zeros(1))
weight.grad = torch.ones(1)


def bare() -> Callable[[], object]:
    socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.connect(f"tcp://{os.environ['ECHO']}")

    def step() -> None:
        socket.send(bytes(150))
        socket.recv()
        weight.data.sub_(weight.grad)

    return step


def ours() -> Callable[[], object]:
    strategy = fleet.DistributedStrategy(max_pending=0)
    return fleet.distributed_optimizer(torch.optim.SGD([weight], 1), strategy).step


def train(steps: int) -> Callable[[], float]:
    for _ in range(steps):
        step()
    return weight.item


step = {"bare": bare, "fleetps": ours}[sys.argv[1]]()
seat.play(lambda batches: len(batches.ids), train)
