"""Writes an export's base and its deltas, with rows that stream from the servers.

For one consistent cut, the rows are read while the others train on. Writes are then held only
while it reads what has changed meanwhile, and the dense weights.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fleetps.errors import CheckpointError
from fleetps.formats import delta, folder
from fleetps.formats.delta import DeltaWriter
from fleetps.formats.export import EXPORT, WEIGHTS, ExportedTable, ExportManifest, write_table
from fleetps.formats.row_dtypes import stored_form
from fleetps.persistence.changed_rows import ChangedRows, Cursors
from fleetps.persistence.cut import despite_failovers, hold_at_a_cut, leading
from fleetps.persistence.model_parts import ModelParts, hash_of
from fleetps.protocol import messages as m
from fleetps.protocol.specs import Ids, Numbers
from fleetps.training.job import Job
from fleetps.training.remote_rows import RemoteRows
from fleetps.util import tensor_files
from fleetps.util.locations import Location, remove_tree, staged

_SHORT_ROUND_S = 0.5  # After a round of reading that is this short, writes are held for the next.
_MOST_DELTAS = 10_000  # No chain is longer.


@dataclass
class Chain:
    """A base with its deltas, as this worker has written them."""

    base: ExportManifest
    form: object  # See `ModelParts.form`.
    cursors: Cursors
    hashes: dict[str, int | None]  # Of the weights, by key.
    deltas: int
    delta_bytes: int
    old_base: str | None  # The id of the base before, while its files are kept.


class Draft(NamedTuple):
    """A base whose tables have been read, each over some time, and which has no manifest yet."""

    base: ExportManifest
    cursors: Cursors
    stock: dict[str, Tensor]


class ExportWriter:
    """It takes a cut, and has the servers prepare for deltas, only if it `is_for_deltas`."""

    def __init__(self, job: Job, root: Location, parts: ModelParts, is_for_deltas: bool) -> None:
        self._job, self._root, self.parts, self._is_for_deltas = job, root, parts, is_for_deltas
        self._router = job.router(job.timeout_s)

    def can_extend(self, chain: Chain) -> bool:
        return self._is_for_deltas and chain.form == self.parts.form

    def extend(self, chain: Chain) -> Chain:
        rows, number = ChangedRows(self._router, chain.cursors, True), chain.deltas + 1
        with self._delta_file(chain.base.id, number) as out:
            weights = self._read_cut(rows, out)
            hashes = {key: hash_of(weight) for key, weight in weights.items()}
            changed = (k for k, now in hashes.items() if now is None or now != chain.hashes[k])
            out.finish(tensor_files.to_bytes({key: weights[key] for key in changed}))
        delta.commit(self._root, chain.base.id, number)
        nbytes = chain.delta_bytes + out.nbytes
        return replace(
            chain, cursors=rows.cursors, hashes=hashes, deltas=number, delta_bytes=nbytes
        )

    def prepare(self) -> str:
        """Makes the folder for a new base, and returns its id."""
        EXPORT.prepare(self._root, base_id := folder.new_id())
        return base_id

    def write_draft(self, base_id: str, stop: threading.Event | None = None) -> Draft:
        """With `stop`, it runs beside the script: it logs no progress, and ends if that is set."""
        parts, rows = self.parts, ChangedRows(self._router, {}, self._is_for_deltas, stop)
        base = ExportManifest(
            id=base_id, saved_at=0, tables={}, files=[], row_dtype=parts.row_dtype
        )
        stock: dict[str, Tensor] = {}
        try:
            for name in parts.named:
                self._write_table(base, name, rows)
            for table in parts.stock:
                stock |= self._read_stock(table, rows)
        except BaseException:
            remove_tree(folder.data_folder(self._root, base_id))
            raise
        base.encoded = () if parts.row_dtype == "float32" else tuple(stock)
        return Draft(base, rows.cursors, stock)

    def finish_base(self, draft: Draft) -> Chain:
        root, base, rows = self._root, draft.base, ChangedRows(self._router, draft.cursors, True)
        old_base, serial = _last_export(root)
        kept = old_base if self._is_for_deltas else None
        try:
            weights, nbytes = self._catch_up(base, rows)
            with staged(folder.data_folder(root, base.id) / WEIGHTS) as path:
                path.write_bytes(tensor_files.to_bytes(weights | draft.stock))
                base.files.insert(0, _describe(path))
            base.saved_at, base.serial = time.time(), serial + 1 - base.needs_deltas
            EXPORT.commit(root, base, kept)
        finally:
            EXPORT.tidy(root, kept)
        hashes = {key: hash_of(weight) for key, weight in weights.items()}
        return Chain(base, self.parts.form, rows.cursors, hashes, base.needs_deltas, nbytes, kept)

    def _catch_up(self, base: ExportManifest, rows: ChangedRows) -> tuple[dict[str, Tensor], int]:
        """Rows that changed while the base was written go to a first delta, which is part of it.

        Returns the weights, and the bytes of that delta.
        """
        if not self._is_for_deltas:
            with self._job.operation_lock.for_saving():
                return self.parts.read_weights(), 0
        with self._delta_file(base.id, 1) as out:
            weights = self._read_cut(rows, out)
            out.finish(tensor_files.to_bytes({}))
        if not out.changes:
            delta.delta_path(self._root, base.id, 1).unlink(missing_ok=True)
            return weights, 0
        base.needs_deltas = 1
        return weights, out.nbytes

    def _write_table(self, base: ExportManifest, name: str, rows: ChangedRows) -> None:
        parts, table = self.parts, self.parts.named[name]
        pieces: Iterator[tuple[Ids, Numbers]]
        if isinstance(source := table.source, RemoteRows):
            pieces = (parts.change(*each)[-2:] for each in rows.read([source]))
        else:
            scanned = source.scan(source.piece_rows)
            pieces = ((ids.numpy(), parts.encode(v.numpy(), table.label)) for ids, v in scanned)
        file = f"table-{len(base.tables)}.safetensors"  # A table's name never becomes a path.
        with staged(folder.data_folder(self._root, base.id) / file) as path:
            count = write_table(path, table.dim, parts.row_dtype, pieces)
            base.files.append(_describe(path))
        base.tables[name] = ExportedTable(file, table.dim, count)

    def _read_stock(self, table: RemoteRows, rows: ChangedRows) -> dict[str, Tensor]:
        parts, stock = self.parts, self.parts.stock[table]
        item, width = stored_form(table.dim, parts.row_dtype)
        values = np.zeros((stock.rows, width), item)
        for _, piece in rows.read([table]):
            values[piece.ids] = parts.change(table, piece).values
        weight = torch.from_numpy(values)
        weight = weight.to(stock.dtype) if parts.row_dtype == "float32" else weight
        return dict.fromkeys(stock.keys, weight)

    @contextlib.contextmanager
    def _delta_file(self, base_id: str, number: int) -> Iterator[DeltaWriter]:
        with staged(delta.delta_path(self._root, base_id, number)) as path, path.open("wb") as file:
            yield DeltaWriter(file, base_id, number)

    def _read_cut(self, rows: ChangedRows, out: DeltaWriter) -> dict[str, Tensor]:
        """Writes the rows that have changed up to a cut, and returns the weights at that cut."""
        parts, router = self.parts, self._router

        def read_round() -> float:
            began = time.monotonic()
            for table, piece in rows.read(parts.remote):
                out.add(parts.change(table, piece))
            return time.monotonic() - began

        def read_held() -> dict[str, Tensor]:
            with leading(router):
                router.ask_coordinator(m.ClaimCut())
                hold_at_a_cut(router, is_load=False)
                read_round()
                return parts.read_weights()

        last_s = math.inf
        while _SHORT_ROUND_S < (round_s := read_round()) < 0.7 * last_s:
            last_s = round_s
        with self._job.operation_lock.for_saving():
            for machine in self._job.machines:
                if machine.plan.steps_locally and machine.mode.has_local_changes:
                    machine.before_save()  # Another thread has stepped since.
            return despite_failovers(router, read_held)


def _last_export(root: Location) -> tuple[str | None, int]:
    """The id of the folder's base, and a serial number that none of its versions is above."""
    try:
        base = EXPORT.read(root)
    except CheckpointError:
        return None, 0
    try:
        return base.id, base.serial + delta.count(root, base)
    except CheckpointError:
        return base.id, base.serial + _MOST_DELTAS


def _describe(path: Location) -> folder.File:
    return folder.File(name=path.name, bytes=path.stat().st_size, crc32=folder.crc32_of(path))
