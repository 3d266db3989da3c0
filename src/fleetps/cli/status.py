"""`fleetps status`: asks servers how they are, and prints it. It joins no job."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence

from fleetps.client.status import ask
from fleetps.server.status import Fields
from fleetps.transport.endpoint import Endpoint
from fleetps.util.text import name_bytes, shown

_CLEAR = "\033[H\033[J"


def run(
    endpoints: Sequence[Endpoint], watch_s: float | None, as_json: bool, timeout_s: float
) -> int:
    """Returns the exit status: 1 if a server did not answer."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            servers = ask(endpoints, timeout_s)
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


def _text(servers: list[Fields]) -> str:
    return "\n\n".join("\n".join(_lines(server)) for server in servers)


def _lines(server: Fields) -> Iterator[str]:
    if "error" in server:
        yield f"{server['endpoint']}: {server['error']}"
        return
    place = (
        f"server {server['index']} of {server['servers']}" if server["workers"] else "no job yet"
    )
    yield (
        f"{server['endpoint']}: {place}, on {server['device']}, up {server['uptime_s']:,.0f} s; "
        f"tables take {name_bytes(server['tables_bytes'])} of {name_bytes(server['limit_bytes'])}, "
        f"the process {name_bytes(server['resident_bytes'])}"
    )
    if server["activity"]:
        yield f"  now: {shown(server['activity'])}"
    requests = server["requests"].items()
    yield from _table([_table_row(table) for table in server["tables"]])
    yield from _table([_request_row(op, r) for op, r in requests if r["per_s"] or op == "exchange"])
    yield from _table([_worker_row(worker) for worker in server["workers"]])
    yield from _table([_stats_row(worker) for worker in server["workers"] if worker["stats"]])
    for reason in dict.fromkeys(w["waiting"] for w in server["workers"] if w["waiting"]):
        yield f"  {shown(reason)}"


def _table_row(table: Fields) -> Fields:
    return {
        "table": table["name"],
        "rows": table.get("rows", "dense"),
        "dim": table.get("dim"),
        "memory": name_bytes(table["bytes"]),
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
