"""Turns what a primary has applied into the changes of its log, and applies those on a backup."""

import numpy as np
from msgspec.structs import astuple, replace

from fleetps.errors import FleetError
from fleetps.protocol import messages as m
from fleetps.protocol import replication as r
from fleetps.protocol.specs import Ids
from fleetps.storage import mutations
from fleetps.storage.observers import Applied
from fleetps.storage.shard import Shard


def to_log(applied: Applied, shard: Shard) -> r.Change | None:
    """What found no room is left out, since a backup may have more memory.

    Evictions need no word: every copy of a table evicts the same ids.
    """
    mutation, refused = applied.mutation, applied.refused
    match mutation:
        case mutations.ApplyPush(push=push, positions=positions):
            push = _accepted_push(push, refused, shard) if refused else push
            return r.ApplyPush(push, list(positions)) if push or positions else None
        case mutations.SetPosition():
            return r.SetPosition(*mutation)
        case mutations.AddDense():
            return r.AddDense(mutation.key, mutation.sizes, mutation.columns, mutation.span)
        case mutations.AddSparse():
            return r.AddSparse(*mutation)
        case mutations.DropTable():
            return r.DropTable(*mutation)
        case mutations.MakeDeferredWrite(write=write):
            return r.MakeDeferredWrite(_accepted_write(write, refused.get(write.key)))
        case m.WriteRows():
            return _accepted_write(mutation, refused.get(mutation.key))
        case mutations.FinishLoad():
            return r.LoadCheckpoint(mutation.root, mutation.counts.loaded, mutation.plan)
        case mutations.ReplaceSparse() | mutations.LoadDense():
            return None
    return mutation


def apply(change: r.Change, shard: Shard) -> None:
    """Raises if the backup cannot make the whole change. A load is not made here."""
    match change:
        case r.ApplyPush():
            if full := shard.apply(mutations.ApplyPush(change.push, (), 0, change.positions)).full:
                raise FleetError(full)
        case r.SetPosition():
            shard.apply(mutations.SetPosition(change.worker, change.position))
        case r.AddDense():
            shard.apply(mutations.AddDense(*astuple(change)))
        case r.AddSparse():
            shard.apply(mutations.AddSparse(*astuple(change)))
        case r.DropTable():
            shard.apply(mutations.DropTable(change.key, change.is_named))
        case r.MakeDeferredWrite():
            shard.apply(mutations.MakeDeferredWrite(change.write))
        case _:
            assert not isinstance(change, r.LoadCheckpoint)
            shard.apply(change)


def count_rows(shard: Shard) -> int:
    return sum(map(len, shard.sparse.values()))


def _accepted_push(push: m.Push, refused: dict[str, Ids | None], shard: Shard) -> m.Push:
    rows = []
    for part in push.rows:
        for key, ids, values in shard.by_table(part):
            if (left_out := refused.get(key, ids[:0])) is not None:
                is_kept = ~np.isin(ids, left_out)
                kept = values.reshape(-1, shard.sparse[key].dim)[is_kept].ravel()
                count = int(is_kept.sum())
                rows.append(
                    replace(part, keys=[key], counts=[count], ids=ids[is_kept], values=kept)
                )
    return m.Push(push.settings, [part for part in push.dense if part.key not in refused], rows)


def _accepted_write(write: m.WriteRows, refused: Ids | None) -> m.WriteRows:
    if refused is None:
        return write
    is_kept = ~np.isin(write.ids, refused)
    values = write.values.reshape(len(write.ids), -1)[is_kept].ravel()
    return replace(write, ids=write.ids[is_kept], values=values)
