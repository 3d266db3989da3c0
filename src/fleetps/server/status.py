"""What a server tells of itself. docs/watching.md lists the fields, whose names are public."""

import bisect
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from fleetps.protocol.cluster_map import ClusterMap
from fleetps.server.dispatcher import Dispatcher
from fleetps.server.node import Node
from fleetps.server.replication.backup import Backup
from fleetps.server.replication.primary import Primary

Fields = dict[str, Any]

BOUNDS_S = [25e-6 * 2 ** (n / 2) for n in range(40)]  # The buckets' upper bounds, up to 18 s.
_WINDOW_S = 10
# These are added up over a server's shards.
_ADDED_UP = ("weights", "rows", "bytes", "waiting", "evicted", "disk_rows", "disk_bytes")


def describe(node: Node, now: float) -> Fields:
    shards = list(node.shards.values())
    tables: dict[str, Fields] = {}
    for key, table in (pair for shard in shards for pair in _tables(shard)):
        held = tables.get(key, {})
        tables[key] = table | {f: table[f] + held[f] for f in _ADDED_UP if f in held}
    return {
        "index": node.memory.server,
        "servers": node.placement.server_count if node.placement else 1,
        "tables_bytes": node.memory.nbytes,
        "limit_bytes": node.memory.max_bytes,
        "spill": node.memory.spill and node.memory.spill.status(),
        "updates": max((each.shard.counts.updates for each in shards), default=0),
        "activity": next((s.checkpoints.activity for s in shards if s.checkpoints.is_busy), None),
        "tables": list(tables.values()),
        "workers": list(_workers(shards[0], now)) if shards else [],
        "device": node.options.device,
    } | _cluster(node)


def _cluster(node: Node) -> Fields:
    if not ((cluster := node.cluster) and node.departure):
        return {"cluster": None, "shards": []}
    known = cluster.known
    about = {
        "version": known.version,
        "replicas": known.replicas,
        "shards": len(known.shards),
        "endpoints": known.endpoints,
        "register_error": cluster.register_error,
        "state": node.departure.state,
        "drain_refusal": node.departure.refusal,
    }
    shards = [_shard(known, *pair) for pair in sorted(cluster.copies.all.items())]
    return {"servers": len(known.endpoints), "cluster": about, "shards": shards}


def _shard(known: ClusterMap, number: int, copy: Primary | Backup) -> Fields:
    owners = known.shards[number]
    return {
        "shard": number,
        "role": "primary"
        if isinstance(copy, Primary)
        else "backup"
        if copy.is_whole
        else "incoming",
        "epoch": owners.epoch,
        "primary": known.servers[owners.primary].endpoint,
        "backups": [known.servers[name].endpoint for name in owners.backups],
        "incoming": known.servers[owners.incoming].endpoint if owners.incoming else None,
        "has_spare": bool(owners.backups),
        "lag": len(copy.tail) if isinstance(copy, Primary) else None,
        "bytes": copy.shard.nbytes,
        "updates": copy.shard.counts.updates,
        "copied_bytes": copy.copied_bytes if isinstance(copy, Primary) else None,
    }


def _tables(dispatcher: Dispatcher) -> Iterator[tuple[str, Fields]]:
    shard = dispatcher.shard
    for key, dense in shard.dense.items():
        sizes = {"weights": dense.size, "bytes": dense.nbytes}
        yield key, {"name": key, "kind": "dense", **sizes, "steps": int(dense.steps.max(initial=0))}
    parameters = (p for entry in dispatcher.registry.entries.values() for p in entry.parameters)
    stock = {p.table: p.name for p in parameters if p.kind == "stock" and p.name}
    for key, table in shard.sparse.items():
        name = f"{stock[key]} ({key})" if key in stock else shard.specs[key].name
        sizes = {"rows": len(table), "dim": table.dim, "bytes": table.ram_bytes}
        sizes |= {"disk_rows": table.disk_rows, "disk_bytes": table.disk_bytes}
        counts = {"steps": table.step, "waiting": table.waiting, "evicted": table.evicted}
        yield key, {"name": name, "kind": "sparse", **sizes, **counts}


def _workers(dispatcher: Dispatcher, now: float) -> Iterator[Fields]:
    for worker, member in enumerate(dispatcher.membership.members):
        yield {
            "worker": worker,
            "state": member.state.name.lower(),
            "step": member.clock,
            "staleness": member.staleness,
            "last_contact_s": now - member.contact_at if member.has_joined else None,
            "last_request_s": now - member.requested_at if member.has_joined else None,
            "waiting": dispatcher.why_waiting(worker, now),
            "stats": asdict(member.stats) if member.stats else None,
        }


class RequestTimes:
    """Counts a server's requests, and how long each took it."""

    def __init__(self) -> None:
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(BOUNDS_S) + 1))
        self._total_s: dict[str, float] = defaultdict(float)
        self._past: deque[tuple[float, dict[str, list[int]]]] = deque(maxlen=_WINDOW_S)

    def note(self, op: str, duration_s: float) -> None:
        self._buckets[op][bisect.bisect_left(BOUNDS_S, duration_s)] += 1
        self._total_s[op] += duration_s

    def add_time(self, op: str, duration_s: float) -> None:
        """Adds the time of delayed requests, which were counted when they came."""
        self._total_s[op] += duration_s

    def add_counts(self, op: str, buckets: list[int], total_s: float) -> None:
        self._buckets[op] = list(map(operator.add, self._buckets[op], buckets))
        self._total_s[op] += total_s

    def tick(self, now: float) -> None:
        if not self._past or now >= self._past[-1][0] + 1:
            self._past.append((now, {op: list(counts) for op, counts in self._buckets.items()}))

    def summary(self, now: float) -> Fields:
        """The rate and the quantiles cover the last ten seconds, and the rest covers all time."""
        since, before = self._past[0] if self._past else (now, {})
        summary = {}
        for op, counts in self._buckets.items():
            earlier = before.get(op, [0] * len(counts))
            recent = [count - was for count, was in zip(counts, earlier, strict=True)]
            summary[op] = {
                "count": sum(counts),
                "total_s": self._total_s[op],
                "per_s": sum(recent) / max(now - since, 1e-3),
                "p50_s": _quantile(recent, 0.5),
                "p99_s": _quantile(recent, 0.99),
                "buckets": list(counts),
            }
        return summary


def _quantile(counts: list[int], share: float) -> float | None:
    """Gives the upper bound of the bucket in which the quantile lies."""
    ends = list(itertools.accumulate(counts))
    if not ends[-1]:
        return None
    return BOUNDS_S[min(bisect.bisect_left(ends, share * ends[-1]), len(BOUNDS_S) - 1)]
