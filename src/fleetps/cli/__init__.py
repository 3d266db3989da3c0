"""The `fleetps` command."""

import argparse
import logging
import signal
import socket
import sys

import fleetps
from fleetps.cli import drain, inspection, status
from fleetps.errors import ConfigurationError
from fleetps.protocol.limits import MAX_SHARDS
from fleetps.server.node import Node
from fleetps.server.options import (
    MAX_REPLICAS,
    MAX_THREADS,
    Options,
    parse_bytes,
    refuse_replicas,
    spill_folder,
)
from fleetps.server.process import Server
from fleetps.transport.endpoint import Endpoint, parse_endpoints
from fleetps.transport.etcd import ClusterUrl, EtcdRegister
from fleetps.transport.secret import Secret
from fleetps.util import env
from fleetps.util.locations import Location, locate


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(format="fleetps: %(message)s")
    try:
        sys.exit(arguments.run(arguments))
    except (fleetps.FleetError, OSError) as error:
        sys.exit(f"fleetps: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fleetps", description="Parameter servers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fleetps {fleetps.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    serve = command("serve", _serve, "run a standalone server until SIGINT or SIGTERM")
    serve.epilog = "The job's secret comes from FLEETPS_SECRET. FLEETPS_ENCRYPT=1 encrypts."
    flag = serve.add_argument
    flag(
        "--bind",
        metavar="HOST:PORT",
        default="127.0.0.1:6174",
        help="where to listen; port 0 takes a free one (default: %(default)s)",
    )
    flag(
        "--insecure",
        action="store_true",
        default=None,
        help="listen beyond loopback with no secret",
    )
    flag("--device", help="where the tables lie: cpu, or such as cuda:0 (default: cpu)")
    flag(
        "--max-memory",
        metavar="SIZE",
        help="for tables, such as 8G (default: 80%% of the machine's or the container's)",
    )
    flag("--spill-dir", metavar="DIR", help="rows beyond --max-memory go to a file in this folder")
    flag("--max-spill", metavar="SIZE", help="for that file (default: 80%% of the free space)")
    flag(
        "--threads",
        type=int,
        metavar="N",
        help="how many share the work on its tables (default: a container's CPU quota, or 1)",
    )
    flag(
        "--checkpoint-dir",
        type=_location,
        metavar="DIR",
        help="the folder or URL under which it may save and load",
    )
    flag("--restore", type=_location, metavar="DIR", help="start from this checkpoint")
    flag(
        "--save-every",
        type=float,
        metavar="SECONDS",
        help="save its own shard that often and when it stops, and start from the last such save",
    )
    flag("--keep", type=int, metavar="N", help="how many of those saves to keep (default: 3)")
    flag("--metrics", metavar="HOST:PORT", help="offer its status to Prometheus there")
    flag("--cluster", metavar="URL", help="join the servers at etcd://HOST:PORT/NAME")
    flag(
        "--replicas", type=int, metavar="N", help="the cluster's copies of each shard (default: 1)"
    )
    flag(
        "--shards",
        type=int,
        metavar="N",
        help="a new cluster's shards: the most servers it can use (default: 2 a server, or 4)",
    )

    leave = command("drain", _drain, "have a cluster's server hand its shards on, and end")
    leave.epilog = "It needs the job's FLEETPS_SECRET, if there is one."
    leave.add_argument("endpoint", metavar="ENDPOINT", help="its HOST:PORT")

    look = command("status", _status, "show servers' tables, requests and workers")
    look.epilog = "It needs the job's FLEETPS_SECRET, if there is one."
    flag = look.add_argument
    flag(
        "endpoints",
        nargs="+",
        metavar="ENDPOINT",
        help="HOST:PORT, several joined by commas, or a cluster's URL",
    )
    flag("--watch", action="store_true", help="repeat until Ctrl-C")
    flag(
        "--interval", type=_seconds, default=2.0, metavar="SECONDS", help="for --watch (default: 2)"
    )
    flag("--json", action="store_true", help="print one line of JSON each time")
    flag(
        "--timeout",
        type=_seconds,
        default=5.0,
        metavar="SECONDS",
        help="for an answer (default: 5)",
    )

    inspect = command("inspect", _inspect, "list what a checkpoint holds")
    inspect.add_argument("folder", type=_location, metavar="DIR")
    inspect.add_argument("--verify", action="store_true", help="also check every file's checksum")

    command("doctor", _doctor, "show the versions, and check the kernels that can run here")
    return parser


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86_400:
        raise argparse.ArgumentTypeError("give a positive number of seconds, up to a day")
    return float(text)


def _location(text: str) -> Location:
    try:
        return locate(text)
    except ConfigurationError as error:  # argparse's own message would show a password.
        raise argparse.ArgumentTypeError(str(error)) from None


def _options(arguments: argparse.Namespace) -> Options:
    given = {
        "device": arguments.device,
        "max_memory_bytes": arguments.max_memory
        and parse_bytes(arguments.max_memory, "--max-memory"),
        "spill_folder": arguments.spill_dir and spill_folder(arguments.spill_dir),
        "max_spill_bytes": arguments.max_spill and parse_bytes(arguments.max_spill, "--max-spill"),
        "threads": arguments.threads,
        "insecure": arguments.insecure,
        "folder": arguments.checkpoint_dir,
        "restore": arguments.restore,
        "save_every_s": arguments.save_every,
        "keep": arguments.keep,
        "replicas": arguments.replicas,
        "shards": arguments.shards,
        "metrics": arguments.metrics
        and Endpoint.parse(arguments.metrics, "--metrics", any_port=True),
    }
    options = Options(**{name: value for name, value in given.items() if value not in (None, "")})
    env.in_range(options.threads, "--threads", 1, MAX_THREADS)
    env.in_range(1 if options.replicas is None else options.replicas, "--replicas", 1, MAX_REPLICAS)
    env.in_range(1 if options.shards is None else options.shards, "--shards", 1, MAX_SHARDS)
    if options.save_every_s is not None and not (options.save_every_s > 0 and options.folder):
        raise ConfigurationError("--save-every needs a positive number, and --checkpoint-dir.")
    if arguments.keep is not None and not (options.keep > 0 and options.save_every_s):
        raise ConfigurationError("--keep needs a positive number, and --save-every.")
    return options


def _serve(arguments: argparse.Namespace) -> None:
    bind, options = Endpoint.parse(arguments.bind, "--bind", any_port=True), _options(arguments)
    if options.folder:
        options.folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("fleetps").setLevel(logging.INFO)
    register = None
    if url := arguments.cluster or env.text("FLEETPS_CLUSTER"):
        cluster = ClusterUrl.parse(url, "--cluster (FLEETPS_CLUSTER)")
        register = EtcdRegister(cluster, Secret.from_environment())
    elif options.shards:
        raise ConfigurationError(
            "--shards needs --cluster. Without one, each server has one shard."
        )
    else:
        refuse_replicas(options.replicas)
    server = Server(bind, options)
    if register:
        server.join(register, socket.gethostname() if bind.host == "0.0.0.0" else bind.host)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    print(f"listening on {server.endpoint}", flush=True)

    def is_done(node: Node, now: float) -> bool:
        """A cluster's server first hands its shards on, unless a second signal comes."""
        if node.departure is None or len(signals) > 1:
            return bool(signals)
        if signals:
            node.departure.stop(now)
        return node.departure.is_over(now)

    server.run(is_done)


def _drain(arguments: argparse.Namespace) -> None:
    drain.run(Endpoint.parse(arguments.endpoint, "the command"))


def _status(arguments: argparse.Namespace) -> int:
    listed = ",".join(arguments.endpoints)
    if listed.lower().startswith("etcd") and "://" in listed:
        servers: status.Servers = ClusterUrl.parse(listed, "the command")
    else:
        servers = parse_endpoints(listed, "the command")
    watch_s = arguments.interval if arguments.watch else None
    return status.run(servers, watch_s, arguments.json, arguments.timeout)


def _doctor(arguments: argparse.Namespace) -> int:
    from fleetps.cli import doctor  # It imports torch, which a server does without.

    return doctor.run()


def _inspect(arguments: argparse.Namespace) -> None:
    for line in inspection.describe(arguments.folder, arguments.verify):
        print(line)
