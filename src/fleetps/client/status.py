"""Asks servers how they are, without joining their job."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from fleetps.errors import FleetError
from fleetps.protocol import messages as m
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
    secret, deadline = secret or Secret.from_environment(), time.monotonic() + timeout_s
    with contextlib.ExitStack() as stack:
        stack.callback((context := make_context()).destroy, 0)
        each = [WorkerSockets(context, [str(endpoint)], secret) for endpoint in endpoints]
        for sockets in each:
            stack.callback(sockets.close, 0)
            sockets.send(0, sockets.pack(0, question or m.AskStatus()))
        return [{"endpoint": s.endpoints[0]} | _answer(s, deadline) for s in each]


def _answer(sockets: WorkerSockets, deadline: float) -> dict[str, Any]:
    try:
        while not sockets.ready():
            if (left_s := deadline - time.monotonic()) <= 0:
                return {"error": f"it did not answer. {sockets.why_silent(0)}"}
            sockets.sleep(left_s)
        answer = sockets.receive(0)
    except FleetError as error:
        return {"error": str(error)}
    if not isinstance(answer, m.Status):
        return {"error": getattr(getattr(answer, "reply", None), "message", "it gave no status.")}
    for requests in answer.fields["requests"].values():
        del requests["buckets"]
    return answer.fields
