"""Writes a checkpoint: each shard writes its pieces, and then the coordinator the manifest."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Executor

from fleetps.coordinator.registry import ModelRegistry
from fleetps.errors import CheckpointError
from fleetps.formats import checkpoint, folder
from fleetps.formats.checkpoint import Checkpoint, PieceFile
from fleetps.protocol.messages import WorkerState
from fleetps.server.checkpoints import tasks
from fleetps.server.checkpoints.snapshot import ShardSnapshot
from fleetps.storage.shard import Shard
from fleetps.util.locations import Location, is_shared, sync


def describe(shard: Shard, registry: ModelRegistry, save_id: str) -> Checkpoint:
    """The shard's part of the manifest, as yet without files, workers and loads.

    A declaration whose initial values are still on their way is left out, with its tables.
    """
    unready = (entry for entry in registry.entries.values() if not entry.is_ready)
    unset = {p.table for entry in unready for p in entry.parameters if p.kind != "named"}
    return Checkpoint(
        id=save_id,
        saved_at=0,
        run=registry.membership.run,
        servers=shard.id.total,
        updates=shard.counts.updates,
        edits=shard.counts.edits,
        era=shard.counts.loads,
        loaded=shard.counts.loaded,
        global_steps=dict(registry.global_steps),
        declarations={key: e.parameters for key, e in registry.entries.items() if e.is_ready},
        dense={
            key: checkpoint.SavedDense(table.steps.tolist(), table.columns)
            for key, table in shard.dense.items()
            if key not in unset
        },
        sparse={
            key: checkpoint.SavedSparse(shard.specs[key], t.step, t.width, len(t), t.waiting)
            for key, t in shard.sparse.items()
            if key not in unset
        },
        files=[],
        workers=[],
        loads=[],
        positions=dict(shard.positions),
        spans={key: span for key, span in shard.spans.items() if key not in unset},
    )


def write_pieces(
    shard: Shard,
    part: Checkpoint,
    root: Location,
    files: Executor,
    progress: tasks.TransferProgress,
    let_writes_go_on: Callable[[Callable[[], bool]], None] | None,
) -> tasks.Task[None]:
    """Writes the tables of `part` as they are now, and lists their files in it.

    They must stay frozen, until it calls `let_writes_go_on` with a test of whether writes must
    wait for the save to catch up.
    """
    snapshot, data = ShardSnapshot(shard, part), folder.data_folder(root, part.id)
    entry = functools.partial(checkpoint.piece_file, shard.id.number)
    progress.total_bytes = snapshot.nbytes

    def take(file: PieceFile) -> None:
        part.files.append(file)
        progress.done_bytes += file.bytes

    with snapshot.taken():
        thaw = let_writes_go_on and functools.partial(let_writes_go_on, snapshot.is_behind)
        pieces = snapshot.pieces(thaw)
        if not (yield from tasks.call(files, is_shared, data)):
            raise CheckpointError(
                f"server {shard.memory.server} does not see {data}, which server 0 has just made. "
                "Servers on several machines need a shared folder, at the same path on each."
            )
        writes = (
            functools.partial(checkpoint.write_piece, data, entry(number, *piece[:4]), piece[4])
            for number, piece in enumerate(pieces)
        )
        yield from tasks.each(files, writes, take)
    yield from tasks.call(files, sync, data)


def commit(root: Location, parts: list[Checkpoint], worker_state: WorkerState) -> None:
    """Writes the first worker's state, and then one manifest for all the shards' `parts`."""
    whole = _merge(parts)
    whole.saved_at, data = time.time(), folder.data_folder(root, whole.id)
    written = {path.name for path in data.iterdir()}
    for file in whole.files:
        if file.name not in written:
            raise CheckpointError(
                f"{data / file.name}, which server {file.server} wrote, is not there for "
                "server 0. Servers on several machines need a shared folder."
            )
    for key, content in worker_state.items():
        file = checkpoint.piece_file(0, len(whole.files), "worker", key)
        whole.files.append(checkpoint.write_piece(data, file, content.data))
    checkpoint.CHECKPOINT.commit(root, whole)


def _merge(parts: list[Checkpoint]) -> Checkpoint:
    """Keeps each table's highest step count.

    The shards' counts differ outside the table's span, and after a dying worker's last push.
    """
    whole, *others = parts
    for part in others:
        whole.files += [f for f in part.files if f.kind != "dense" or f.table in whole.dense]
        whole.spans |= part.spans
        for key, dense in part.dense.items():
            if merged := whole.dense.get(key):
                merged.steps = list(map(max, merged.steps, dense.steps))
                merged.columns = max(merged.columns, dense.columns)
        for key, table in part.sparse.items():
            if (held := whole.sparse.setdefault(key, table)) is not table:
                held.step, held.width = max(held.step, table.step), max(held.width, table.width)
                held.rows, held.waiting = held.rows + table.rows, held.waiting + table.waiting
    return whole
