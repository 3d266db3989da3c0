"""`fleetps drain`: has a server hand its shards on, and waits until it has."""

import time

from fleetps.client.status import ask
from fleetps.errors import FleetError
from fleetps.protocol.messages import AskStatus
from fleetps.transport.endpoint import Endpoint
from fleetps.util.text import name_bytes

_POLL_S, _REPORT_S, _ANSWER_S = 0.1, 5.0, 10.0


def run(endpoint: Endpoint) -> None:
    """The server gives up by itself if nothing moves, so this wait ends."""
    question, report_at = AskStatus(drains=True), 0.0
    while True:
        (server,), question = ask([endpoint], _ANSWER_S, question=question), AskStatus()
        if "error" in server:
            raise FleetError(f"{endpoint} is not known to be drained: {server['error']}")
        if (cluster := server["cluster"]) is None:
            raise FleetError(
                f"{endpoint} is in no cluster, so no other server can take its shards. Start "
                "servers with --cluster, or with --save-every to let them come back from a save."
            )
        if cluster["state"] == "drained":
            return print(f"{endpoint} has handed its shards on, and ends")
        if cluster["state"] == "serving":
            raise FleetError(f"{endpoint} is not drained, and goes on: {cluster['drain_refusal']}.")
        if time.monotonic() >= report_at:
            report_at, shards = time.monotonic() + _REPORT_S, server["shards"]
            left = name_bytes(sum(shard["bytes"] for shard in shards))
            print(f"{endpoint} still has {len(shards)} shards, of {left}", flush=True)
        time.sleep(_POLL_S)
