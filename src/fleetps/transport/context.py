"""The ZeroMQ context and socket options that both sides use."""

import os
from typing import Any

import zmq

from fleetps.protocol.limits import HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS, MAX_SERVERS

NOW, NOW_WITH_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
# A forked child can hold a dead process's connection open, but it answers no heartbeat.
HEARTBEATS: dict[int, int | bytes] = {
    zmq.HEARTBEAT_IVL: HEARTBEAT_MS,
    zmq.HEARTBEAT_TIMEOUT: HEARTBEAT_TIMEOUT_MS,
}


def make_context() -> "zmq.Context[Any]":
    # The first zero-copy frame starts a thread of pyzmq's. At exit, or under a limit on
    # descriptors or address space, that could fail, so it is made now.
    zmq.Frame(b"start", copy=False)
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 8 * MAX_SERVERS)  # Three for each server, even one that has ended.
    return context


def receive_frames(socket: "zmq.Socket[bytes]") -> list[bytes | memoryview]:
    """The next message, which must have come."""
    frames = [socket.recv(NOW, copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [frame.buffer for frame in frames]


def watch(
    context: "zmq.Context[Any]", socket: "zmq.Socket[bytes]", events: int
) -> "zmq.Socket[bytes]":
    """Returns a socket that receives those events of `socket`."""
    socket.monitor(address := f"inproc://events-{os.urandom(8).hex()}", events)
    monitor: zmq.Socket[bytes] = context.socket(zmq.PAIR)
    monitor.set(zmq.RCVHWM, 0)  # A full queue would stop ZeroMQ's own thread.
    monitor.connect(address)
    return monitor
