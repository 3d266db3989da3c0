"""Drops the rows that have gone stale, or were seldom trained."""

import numbers
from collections.abc import Iterable

from torch import nn

from fleetps import _native
from fleetps.embedding.named import table_modules
from fleetps.errors import ConfigurationError
from fleetps.protocol.messages import Shrink
from fleetps.training import named_tables
from fleetps.training.job import Job

Tables = str | nn.Module | Iterable[str | nn.Module]

_NO_LIMIT = 2**62


def shrink(
    job: Job | None, max_age: int | None, min_count: int | None, tables: Tables | None
) -> int:
    if max_age is None and min_count is None:
        raise ConfigurationError("shrink was not told which rows. Pass max_age, min_count or both.")
    limits = _limit("max_age", max_age, _NO_LIMIT), _limit("min_count", min_count, 0)
    if job is None:
        return 0
    keys, router, dropped = _keys(job, tables), job.router(job.timeout_s), 0
    for part in range(_native.TABLE_PARTS):  # It goes in parts, so that other workers get a turn.
        dropped += sum(reply.value for reply in router.broadcast(Shrink(keys, part, *limits)))
    job.reads.min_seq = job.client.seq
    return dropped


def _limit(name: str, value: object, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ConfigurationError(f"shrink has {name}={value!r}. Pass a number of steps, from 0.")
    return min(int(value), _NO_LIMIT)


def _keys(job: Job, tables: Tables | None) -> list[str]:
    known = {table.source.spec.name: table.key for table in named_tables.of_job(job.reads)}
    if tables is None:
        return list(known.values())
    given = [tables] if isinstance(tables, str | nn.Module) else list(tables)
    keys = set()
    for table in given:
        names = [m.name for m in table_modules(table)] if isinstance(table, nn.Module) else [table]
        if not (names and all(isinstance(name, str) and name in known for name in names)):
            raise ConfigurationError(
                f"shrink was given {table!r:.80}. Pass SparseEmbedding modules or their names: "
                f"this worker has {sorted(known)!r:.300}."
            )
        keys |= {known[name] for name in names}
    return sorted(keys)
