"""Offers a server's status to Prometheus, from a thread of its client library."""

import itertools
from collections.abc import Iterator
from typing import Any

from fleetps.errors import ConfigurationError
from fleetps.server.status import BOUNDS_S, Fields
from fleetps.transport.endpoint import Endpoint

# Each gauge's name, its field of the status, and what it means.
_OF_SERVER = [
    ("tables_bytes", "tables_bytes", "Memory that counts towards the limit."),
    ("limit_bytes", "limit_bytes", "The limit of the tables' memory."),
    ("resident_bytes", "resident_bytes", "The process's resident memory."),
    ("updates", "updates", "Pushes applied. It falls when the server is restored."),
]
_OF_SPILL = [
    ("spill_bytes", "bytes", "What the spill file takes of its disk."),
    ("spill_limit_bytes", "limit_bytes", "The limit of the spill file."),
    ("spill_hits", "hits", "Rows that lookups have found in memory since the first spill."),
    ("spill_misses", "misses", "Rows that lookups have read from disk."),
    ("spill_hit_ratio", "hit_rate", "The hits' share of both."),
]
_OF_TABLE = [
    ("table_rows", "rows", "Rows of a sparse table."),
    ("table_bytes", "bytes", "A table's memory."),
    ("table_disk_rows", "disk_rows", "Those of its rows that are on disk alone."),
    ("table_disk_bytes", "disk_bytes", "Its part of the spill file."),
    ("table_steps", "steps", "A table's step count."),
    ("table_waiting_ids", "waiting", "Ids that are counted, and have no row yet."),
    ("table_evicted_rows", "evicted", "Rows that max_rows has dropped."),
]
_OF_SHARD = [
    ("shard_epoch", "epoch", "It rises whenever the shard gets another primary."),
    ("shard_has_spare", "has_spare", "1 if the shard has a backup."),
    (
        "shard_lag_entries",
        "lag",
        "Changes that the primary has, and some backup has yet to confirm.",
    ),
    ("shard_bytes", "bytes", "The size of this server's copy."),
]
_OF_WORKER = [
    ("worker_step", "step", "A worker's count of its steps."),
    ("worker_staleness", "staleness", "The staleness of its last push."),
    ("worker_last_contact_seconds", "last_contact_s", "The time since it was heard."),
]
_OF_STEP = [
    ("worker_step_seconds", "step_s", "The mean time from one of its steps to the next."),
    ("worker_step_messages", "messages", "The requests that it sends in a step."),
    ("worker_step_sent_bytes", "sent_bytes", "What it sends in a step."),
    ("worker_step_received_bytes", "received_bytes", "What it receives in a step."),
    ("worker_step_pull_wait_seconds", "pull_wait_s", "How long it waits for pulls in a step."),
    ("worker_step_push_wait_seconds", "push_wait_s", "How long it waits for pushes in a step."),
    ("worker_fetched_ahead_ratio", "fetched_ahead", "Its lookups that need no request."),
]


class Exporter:
    """The server's thread replaces `status`, and never changes one in place."""

    def __init__(self, bind: Endpoint, status: Fields) -> None:
        try:
            import prometheus_client
        except ImportError:
            raise ConfigurationError(
                "metrics need Prometheus's client library. Run `pip install prometheus-client`, or "
                "install fleetps with its `prometheus` extra."
            ) from None
        self.status, registry = status, prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            self._http, _ = prometheus_client.start_http_server(bind.port, bind.resolve(), registry)
        except OSError as error:
            raise ConfigurationError(
                f"cannot offer metrics on {bind}: {error.strerror}. Choose another port."
            ) from None
        self.endpoint = Endpoint(bind.host, self._http.server_port)

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily

        status = self.status
        for gauges, label, key, items in (
            (_OF_SERVER, [], "", [status]),
            (_OF_SPILL, [], "", [status["spill"] or {}]),
            (_OF_TABLE, ["table"], "name", status["tables"]),
            (_OF_SHARD, ["shard"], "shard", status["shards"]),
            (_OF_WORKER, ["worker"], "worker", status["workers"]),
            (_OF_STEP, ["worker"], "worker", [w | (w["stats"] or {}) for w in status["workers"]]),
        ):
            for name, field, meaning in gauges:
                gauge = GaugeMetricFamily(f"fleetps_{name}", meaning, labels=label)
                for item in items:
                    if item.get(field) is not None:
                        gauge.add_metric([str(item[key])] if key else [], item[field])
                yield gauge
        states = GaugeMetricFamily(
            "fleetps_worker_state", "1 for its state.", labels=["worker", "state"]
        )
        for worker in status["workers"]:
            states.add_metric([str(worker["worker"]), worker["state"]], 1)
        yield states
        labels = ["shard", "endpoint", "role"]
        owners = GaugeMetricFamily(
            "fleetps_shard_owner", "1 for each of its servers.", labels=labels
        )
        for shard in status["shards"]:
            roles = {shard["primary"]: "primary", shard["incoming"]: "incoming"}
            for endpoint, role in (roles | dict.fromkeys(shard["backups"], "backup")).items():
                if endpoint:
                    owners.add_metric([str(shard["shard"]), endpoint, role], 1)
        yield owners
        if cluster := status["cluster"]:
            is_up = cluster["register_error"] is None
            yield GaugeMetricFamily("fleetps_register_up", "1 if failover can happen.", is_up)
        meaning = "The server's own time for a request."
        times = HistogramMetricFamily("fleetps_request_seconds", meaning, labels=["op"])
        bounds = [*(f"{bound:.3g}" for bound in BOUNDS_S), "+Inf"]
        for op, requests in status["requests"].items():
            buckets = zip(bounds, itertools.accumulate(requests["buckets"]), strict=True)
            times.add_metric([op], list(buckets)[::2], requests["total_s"])
        yield times
