"""`fleetps status`: asks servers how they are, and prints it. It joins no job."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence

from fleetps.client.status import ask
from fleetps.errors import FleetError
from fleetps.server.status import Fields
from fleetps.transport.endpoint import Endpoint, parse_endpoints
from fleetps.transport.etcd import ClusterUrl, EtcdRegister
from fleetps.transport.secret import Secret
from fleetps.util.text import name_bytes, shown

_CLEAR = "\033[H\033[J"

Servers = ClusterUrl | Sequence[Endpoint]


def run(asked: Servers, watch_s: float | None, as_json: bool, timeout_s: float) -> int:
    """Returns the exit status: 1 if a server did not answer."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            servers = ask(_endpoints(asked), timeout_s)
            if as_json:
                print(json.dumps({"servers": servers}), flush=True)
            elif watch_s is None:
                print(_text(servers), flush=True)
            else:
                print(f"{_CLEAR if sys.stdout.isatty() else ''}{_text(servers)}\n", flush=True)
            if watch_s is None:
                return int(any("error" in server for server in servers))
            time.sleep(watch_s)
    return 0


def _endpoints(asked: Servers) -> Sequence[Endpoint]:
    if not isinstance(asked, ClusterUrl):
        return asked
    if not ((known := EtcdRegister(asked, Secret.from_environment()).read()) and known.endpoints):
        raise FleetError(f"{asked} has no servers. Check its name, and that they run.")
    return parse_endpoints(known.endpoints, "the cluster")


def _text(servers: list[Fields]) -> str:
    return "\n\n".join("\n".join(_lines(server)) for server in servers)


def _lines(server: Fields) -> Iterator[str]:
    if "error" in server:
        yield f"{server['endpoint']}: {server['error']}"
        return
    has_place = server["workers"] or server["cluster"]
    place = f"server {server['index']} of {server['servers']}" if has_place else "no job yet"
    yield (
        f"{server['endpoint']}: {place}, on {server['device']}, up {server['uptime_s']:,.0f} s; "
        f"tables take {name_bytes(server['tables_bytes'])} of {name_bytes(server['limit_bytes'])}, "
        f"the process {name_bytes(server['resident_bytes'])}"
    )
    if spill := server["spill"]:
        rate = "" if spill["hit_rate"] is None else f"; hit rate {spill['hit_rate']:.1%}"
        sizes = f"{name_bytes(spill['bytes'])} of {name_bytes(spill['limit_bytes'])}"
        yield f"  spill file in {shown(spill['folder'])}: {sizes}{rate}"
    if server["activity"]:
        yield f"  now: {shown(server['activity'])}"
    if (cluster := server["cluster"]) and cluster["state"] != "serving":
        yield "  it hands its shards on"
    if cluster and cluster["register_error"]:
        yield f"  failover waits: {shown(cluster['register_error'])}"
    yield from _table([_shard_row(shard) for shard in server["shards"]])
    requests = server["requests"].items()
    yield from _table([_table_row(table, bool(spill)) for table in server["tables"]])
    yield from _table([_request_row(op, r) for op, r in requests if r["per_s"] or op == "exchange"])
    yield from _table([_worker_row(worker) for worker in server["workers"]])
    yield from _table([_stats_row(worker) for worker in server["workers"] if worker["stats"]])
    for reason in dict.fromkeys(w["waiting"] for w in server["workers"] if w["waiting"]):
        yield f"  {shown(reason)}"


def _shard_row(shard: Fields) -> Fields:
    incoming, copied = shard["incoming"], shard["copied_bytes"]
    if incoming and copied and shard["bytes"]:
        incoming += f" ({min(copied / shard['bytes'], 1):.0%})"
    return {
        "shard": shard["shard"],
        "here": shard["role"],
        "memory": name_bytes(shard["bytes"]),
        "primary": shard["primary"],
        "backups": ",".join(shard["backups"]) or "no spare",
        "being copied to": incoming,
        "lag": shard["lag"],
        "epoch": shard["epoch"],
    }


def _table_row(table: Fields, spills: bool) -> Fields:
    on_disk = {
        "rows on disk": table.get("disk_rows"),
        "disk": name_bytes(table["disk_bytes"]) if "disk_bytes" in table else None,
    }
    return {
        "table": table["name"],
        "rows": table.get("rows", "dense"),
        "dim": table.get("dim"),
        "memory": name_bytes(table["bytes"]),
        **(on_disk if spills else {}),
        "steps": table["steps"],
        "waiting ids": table.get("waiting"),
        "evicted": table.get("evicted"),
    }


def _request_row(op: str, requests: Fields) -> Fields:
    median, tail = (requests[q] and f"{1000 * requests[q]:.2f}" for q in ("p50_s", "p99_s"))
    counts = {"count": requests["count"], "a second": requests["per_s"]}
    return {"request": op, **counts, "median ms": median, "99% ms": tail}


def _worker_row(worker: Fields) -> Fields:
    row = {field: worker[field] for field in ("worker", "state", "step", "staleness")}
    return row | {"heard, s ago": worker["last_contact_s"]}


def _stats_row(worker: Fields) -> Fields:
    stats, ahead = worker["stats"], worker["stats"]["fetched_ahead"]
    return {
        "a step of worker": worker["worker"],
        "ms": 1000 * stats["step_s"],
        "ms for pulls": 1000 * stats["pull_wait_s"],
        "ms for pushes": 1000 * stats["push_wait_s"],
        "messages": stats["messages"],
        "sent": name_bytes(stats["sent_bytes"]),
        "received": name_bytes(stats["received_bytes"]),
        "fetched ahead": None if ahead is None else f"{ahead:.0%}",
    }


def _table(rows: list[Fields]) -> Iterator[str]:
    """The rows' keys head the columns."""
    if not rows:
        return
    cells = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *others in cells:
        yield "  " + "  ".join([name.ljust(first), *map(str.rjust, others, widths)]).rstrip()


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
    return "" if value is None else shown(str(value))
