"""Pulls the rows of the coming batches while the worker computes on the current one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from fleetps.embedding.named import TableModule
from fleetps.embedding.rewrite import Rewritten, Stock
from fleetps.embedding.table import Table, as_ids
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.training import resumable
from fleetps.training.job import if_worker
from fleetps.training.prefetch_window import PrefetchWindow
from fleetps.training.pulls import PulledRows, PullKey, Pulls

Batch = TypeVar("Batch")
Lookups = Mapping[Any, Tensor | Sequence[Tensor]]  # By embedding module.

_PULLED = TableModule, Rewritten


def prefetch(
    batches: Iterable[Batch], lookups: Callable[[Batch], Lookups] | None
) -> Iterator[Batch]:
    if (job := if_worker()) is None:
        yield from batches
        return
    window, failure = PrefetchWindow(learns=lookups is None), None
    reached: deque[resumable.Reached] = deque()
    coming = (
        (batch, _plan(lookups(batch)) if lookups else _guess(window, batch))
        for batch in resumable.read_ahead(batches, reached)
    )
    job.reads.windows.append(window)
    try:
        while True:
            pending = max((m.mode.strategy.max_pending for m in job.machines), default=1)
            try:
                # It holds the batch to yield, and as many more as a step's reply can reach.
                for entry in itertools.islice(coming, max(0, pending + 2 - len(window.queue))):
                    window.queue.append(entry)
            except Exception as error:  # The batches before it come first, as in a plain loop.
                failure = error
            if failure and not window.queue:
                break
            resumable.catch_up(job, reached.popleft())
            if not window.queue:
                break
            yield window.advance()
    finally:
        job.reads.windows.remove(window)
    if failure:
        raise failure


def _guess(window: PrefetchWindow, batch: object) -> Pulls:
    return Pulls(window.guesser.guess(batch) if window.guesser else {})


def _plan(lookups: Lookups) -> Pulls:
    if not isinstance(lookups, Mapping):
        raise ConfigurationError(
            f"prefetch's lookups returned a {type(lookups).__name__}. Return {{embedding: ids}}."
        )
    wanted: dict[tuple[Table, bool], list[Tensor]] = {}
    is_on_host = True
    for module, ids in lookups.items():
        if isinstance(module, _PULLED):
            parts = [ids] if type(ids) is Tensor or not isinstance(ids, Sequence) else ids
            wanted.setdefault(module._source(), []).extend(parts)
            is_on_host = is_on_host and not any(map(_is_on_gpu, parts))
        elif not isinstance(module, Stock):  # Its rows are local, so there is nothing to pull.
            kind = type(module).__name__ if isinstance(module, nn.Module) else repr(module)
            raise ConfigurationError(f"prefetch's lookups has {kind} as a key. Use the embedding.")
    if not is_on_host:
        with transfer.Download() as download:
            for held in wanted.values():
                held[:] = [download(part) if _is_on_gpu(part) else part for part in held]
    pulled: dict[PullKey, list[Tensor]] = {}
    for (table, as_zeros), held in wanted.items():
        checked = [as_ids(part, table.label) for part in held]
        if checked and isinstance(source := table.source, PulledRows):
            pulled[source, as_zeros] = checked
    return Pulls(pulled)


def _is_on_gpu(ids: object) -> bool:
    """It is also False for anything that `as_ids` refuses before it copies."""
    if not isinstance(ids, Tensor) or ids.is_cpu:
        return False
    return ids.device.type == transfer.GPU and not ids.is_nested
