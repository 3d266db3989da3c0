"""Asks servers how they are, without joining their job."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from fleetps.errors import FleetError
from fleetps.protocol import messages as m
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.transport.context import make_context
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.secret import Secret
from fleetps.transport.zmq_client import WorkerSockets


def ask(
    endpoints: Sequence[Endpoint],
    timeout_s: float,
    secret: Secret | None = None,
    question: m.AskStatus | None = None,
) -> list[dict[str, Any]]:
    deadline = time.monotonic() + timeout_s
    with _sent(endpoints, secret, question or m.AskStatus()) as each:
        return [{"endpoint": s.endpoints[0]} | _answer(s, deadline) for s in each]


def ask_for_map(
    endpoints: Sequence[Endpoint],
    timeout_s: float,
    secret: Secret,
    telling: ClusterMap | None = None,
) -> ClusterMap | None:
    """The newest map that those servers have, after they have been sent the one in `telling`."""
    deadline, maps = time.monotonic() + timeout_s, []
    news = [m.NewMap(telling)] if telling else []
    with _sent(endpoints, secret, *news, m.AskMap(None, 0)) as each:
        for sockets in each:
            if _await(sockets, deadline) and isinstance(answer := sockets.receive(0), m.NewMap):
                maps.append(answer.map)
    return max(maps, key=lambda known: known.version, default=None)


@contextlib.contextmanager
def _sent(
    endpoints: Sequence[Endpoint], secret: Secret | None, *messages: m.ToServer
) -> Iterator[list[WorkerSockets]]:
    secret = secret or Secret.from_environment()
    with contextlib.ExitStack() as stack:
        stack.callback((context := make_context()).destroy, 0)
        each = [WorkerSockets(context, [str(endpoint)], secret) for endpoint in endpoints]
        for sockets in each:
            stack.callback(sockets.close, 0)
            for message in messages:
                sockets.send(0, sockets.pack(0, message))
        yield each


def _await(sockets: WorkerSockets, deadline: float) -> bool:
    while not sockets.ready():
        if (left_s := deadline - time.monotonic()) <= 0:
            return False
        sockets.sleep(left_s)
    return True


def _answer(sockets: WorkerSockets, deadline: float) -> dict[str, Any]:
    try:
        if not _await(sockets, deadline):
            return {"error": f"it did not answer. {sockets.why_silent(0)}"}
        answer = sockets.receive(0)
    except FleetError as error:
        return {"error": str(error)}
    if not isinstance(answer, m.Status):
        return {"error": getattr(getattr(answer, "reply", None), "message", "it gave no status.")}
    for requests in answer.fields["requests"].values():
        del requests["buckets"]
    return answer.fields
