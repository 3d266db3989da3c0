"""The `fleetps` command."""

import argparse
import logging
import signal
import sys
import threading

import fleetps
from fleetps.server.loop import Server
from fleetps.wire.endpoint import Endpoint


def main() -> None:
    parser = argparse.ArgumentParser(prog="fleetps", description="Parameter servers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fleetps {fleetps.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "run a standalone server until SIGINT or SIGTERM"
    serve = commands.add_parser("serve", help=summary, description=summary)
    serve.add_argument(
        "--bind",
        metavar="HOST:PORT",
        default="127.0.0.1:6174",
        help="where to listen; port 0 takes a free one (default: %(default)s)",
    )
    arguments = parser.parse_args()
    logging.basicConfig(format="fleetps: %(message)s")
    try:
        _serve(Endpoint.parse(arguments.bind, "--bind", any_port=True))
    except fleetps.FleetError as error:
        sys.exit(f"fleetps: {error}")


def _serve(bind: Endpoint) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    server = Server(bind)
    if not server.endpoint.startswith("127."):
        logging.warning("whoever reaches %s can read and change its tables", server.endpoint)
    print(f"listening on {server.endpoint}", flush=True)
    server.run(lambda roster, now: stop.is_set())
