"""Writes a model's weights alone. The first worker does, with rows streamed from the servers.

For one consistent cut, the rows are read while the others train on. Writes are then held only
while it reads what has changed meanwhile, and the dense weights.
"""

import contextlib
import logging
import math
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from fleetps.errors import CheckpointError, ConfigurationError, FleetError, TableReplacedError
from fleetps.formats import delta, folder
from fleetps.formats.delta import DeltaWriter
from fleetps.formats.export import EXPORT, WEIGHTS, ExportedTable, ExportManifest, write_table
from fleetps.formats.row_dtypes import ROW_DTYPES, RowDtype, stored_form
from fleetps.persistence.changed_rows import ChangedRows, Cursors
from fleetps.persistence.cut import despite_failovers, hold_at_a_cut, leading
from fleetps.persistence.model_parts import ModelParts, find_model, hash_of
from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.specs import Ids, Numbers
from fleetps.training.job import Job
from fleetps.training.remote_rows import RemoteRows
from fleetps.util import signals, tensor_files
from fleetps.util.locations import Location, real, staged

log = logging.getLogger(__name__)

# A new base is written after so many deltas, or once they take that many times what it would.
MAX_DELTAS, _MAX_GROWTH, _MIN_BASE_BYTES = 1000, 4, 1 << 20
_KEEPS_OLD_BASE_S = 60.0  # Over NFS, a reader that has not moved on yet would lose its files.
_SHORT_ROUND_S = 0.5  # After a round of reading that is this short, writes are held for the next.
_TRIES, _MAX_FOLDERS = 3, 64


@dataclass(frozen=True)
class _Chain:
    """A base with its deltas, as this worker has written them."""

    base: ExportManifest
    form: object  # See `ModelParts.form`.
    cursors: Cursors
    hashes: dict[str, int | None]  # Of the weights, by key.
    deltas: int = 0
    delta_bytes: int = 0
    old_base: str | None = None  # The id of the base before, while its files are kept.
    full_bytes: int = 0  # Those of a full export, as last measured. A table may have grown since.


@dataclass
class _Exports:
    """What a job remembers from one export to the next."""

    chains: dict[Location, _Chain] = field(default_factory=dict)
    model: "weakref.ref[nn.Module] | None" = None  # The one that was found, and not given.
    lock: threading.Lock = field(default_factory=threading.Lock)
    thread: int | None = None  # The one that holds the lock.


_exports: "weakref.WeakKeyDictionary[Job, _Exports]" = weakref.WeakKeyDictionary()


def save(
    job: Job, root: Location, model: nn.Module | None, is_delta: bool, row_dtype: RowDtype
) -> None:
    if row_dtype not in ROW_DTYPES:
        raise ConfigurationError(f"row_dtype is {row_dtype!r:.40}. Use one of {ROW_DTYPES}.")
    if job.rank.index != 0:
        return
    job.check_training()
    exports, lock = _exports.setdefault(job, _Exports()), job.operation_lock.for_saving()
    # Around a delta, this worker's other threads may step. A full export is one operation.
    with _in_turn(exports), contextlib.nullcontext() if is_delta else lock:
        with lock:
            earlier = exports.model() if exports.model and is_delta else None
            found = find_model(job, model, earlier)
            exports.model = weakref.ref(found) if model is None else exports.model
            for table in () if is_delta else (t for p in job.plans for t in p.stock_tables):
                table.verify()
            _send_changes(job)
            writer = _Writer(job, root, ModelParts(job, found, row_dtype), is_delta)
        # If this fails, a reader may have taken the delta all the same. So a new base comes next.
        chain = exports.chains.pop(place := real(root), None)
        try:
            with signals.interruptible:  # This may take minutes, and changes nothing in the job.
                exports.chains[place] = writer.write(chain if is_delta else None)
        except OSError as error:
            error.filename = error.filename or str(root)
            raise folder.os_error(error) from None
        if len(exports.chains) > _MAX_FOLDERS:
            del exports.chains[next(iter(exports.chains))]
    log.info("exported the model to %s", root)


@contextlib.contextmanager
def _in_turn(exports: _Exports) -> Iterator[None]:
    thread = threading.get_ident()
    if exports.thread == thread or not exports.lock.acquire(timeout=PEER_TIMEOUT_S):
        raise CheckpointError(
            "save_inference_model was called while an earlier call is still writing. Export from "
            "one thread, and let a signal handler set a flag for it."
        )
    try:
        exports.thread = thread
        yield
    finally:
        exports.thread = None
        exports.lock.release()


def _send_changes(job: Job) -> None:
    for machine in job.machines:
        machine.before_save()


class _Writer:
    """One call's work. Only with `is_delta` does it take a cut."""

    def __init__(self, job: Job, root: Location, parts: ModelParts, is_delta: bool) -> None:
        self._job, self._root, self._parts, self._is_delta = job, root, parts, is_delta
        self._router = job.router(job.timeout_s)

    def write(self, chain: _Chain | None) -> _Chain:
        if chain and chain.form == self._parts.form and (chain := self._if_short(chain)):
            try:
                return self._extend(chain)
            except TableReplacedError as error:
                log.info("%s gets a new base, since %s", self._root, error)
        for _ in range(_TRIES):
            try:
                return self._write_base()
            except TableReplacedError as error:
                log.warning("the export to %s starts again, since %s.", self._root, cause := error)
        raise CheckpointError(
            f"the export to {self._root} was begun {_TRIES} times, and each time {cause} before it "
            "was through. The last export is unharmed. Export when the job is calmer."
        )

    def _if_short(self, chain: _Chain) -> _Chain | None:
        """Returns the chain if it is still in the folder, and may take another delta."""
        if chain.deltas >= MAX_DELTAS or not self._is_there(chain):
            return None
        if chain.delta_bytes >= _MAX_GROWTH * chain.full_bytes:
            (weights,) = (file.bytes for file in chain.base.files if file.name == WEIGHTS)
            full_bytes = max(weights + self._parts.table_bytes(), _MIN_BASE_BYTES)
            chain = replace(chain, full_bytes=full_bytes)
        return chain if chain.delta_bytes < _MAX_GROWTH * chain.full_bytes else None

    def _is_there(self, chain: _Chain) -> bool:
        """Whether nobody has replaced or cleared the folder's export."""
        with contextlib.suppress(FleetError):
            if EXPORT.read(self._root).id == chain.base.id:
                last = delta.delta_path(self._root, chain.base.id, chain.deltas)
                is_last_there = not chain.deltas or last.exists()
                return is_last_there and delta.count(self._root, chain.base) == chain.deltas
        return False

    def _extend(self, chain: _Chain) -> _Chain:
        rows, number = ChangedRows(self._router, chain.cursors, True), chain.deltas + 1
        with self._delta_file(chain.base.id, number) as out:
            weights = self._read_cut(rows, out)
            hashes = {key: hash_of(weight) for key, weight in weights.items()}
            changed = (k for k, now in hashes.items() if now is None or now != chain.hashes[k])
            out.finish(tensor_files.to_bytes({key: weights[key] for key in changed}))
        delta.commit(self._root, chain.base.id, number)
        if chain.old_base and time.time() > chain.base.saved_at + _KEEPS_OLD_BASE_S:
            EXPORT.tidy(self._root)
            chain = replace(chain, old_base=None)
        nbytes = chain.delta_bytes + out.nbytes
        return replace(
            chain, cursors=rows.cursors, hashes=hashes, deltas=number, delta_bytes=nbytes
        )

    def _write_base(self) -> _Chain:
        root, parts, save_id = self._root, self._parts, folder.new_id()
        old_base, serial = _last_export(root)
        kept = old_base if self._is_delta else None
        base = ExportManifest(
            id=save_id,
            saved_at=0,
            tables={},
            files=[],
            serial=serial + 1,
            row_dtype=parts.row_dtype,
        )
        rows = ChangedRows(self._router, {}, self._is_delta)
        EXPORT.prepare(root, save_id)
        try:
            for name in parts.named:
                self._write_table(base, name, rows)
            stock = {
                k: w for table in parts.stock for k, w in self._read_stock(table, rows).items()
            }
            base.encoded = () if parts.row_dtype == "float32" else tuple(stock)
            weights, nbytes = self._complete_base(base, rows)
            with staged(folder.data_folder(root, save_id) / WEIGHTS) as path:
                path.write_bytes(tensor_files.to_bytes(weights | stock))
                base.files.insert(0, _describe(path))
            base.saved_at = time.time()
            EXPORT.commit(root, base, kept)
        finally:
            EXPORT.tidy(root, kept)
        hashes = {key: hash_of(weight) for key, weight in weights.items()}
        return _Chain(base, parts.form, rows.cursors, hashes, base.needs_deltas, nbytes, kept)

    def _complete_base(
        self, base: ExportManifest, rows: ChangedRows
    ) -> tuple[dict[str, Tensor], int]:
        """Rows that changed while the base was written go to a first delta, which is part of it.

        Returns the weights, and the bytes of that delta.
        """
        if not self._is_delta:
            with self._job.operation_lock.for_saving():
                return self._parts.read_weights(), 0
        with self._delta_file(base.id, 1) as out:
            weights = self._read_cut(rows, out)
            out.finish(tensor_files.to_bytes({}))
        if not out.changes:
            delta.delta_path(self._root, base.id, 1).unlink(missing_ok=True)
            return weights, 0
        base.needs_deltas = 1
        return weights, out.nbytes

    def _write_table(self, base: ExportManifest, name: str, rows: ChangedRows) -> None:
        parts, table = self._parts, self._parts.named[name]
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
        parts, stock = self._parts, self._parts.stock[table]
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
        parts, router = self._parts, self._router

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
            if any(plan.steps_locally for plan in self._job.plans):
                _send_changes(self._job)  # Another thread may have stepped since.
            return despite_failovers(router, read_held)


def _last_export(root: Location) -> tuple[str | None, int]:
    """The id of the folder's base, and the serial number of its last delta."""
    try:
        base = EXPORT.read(root)
    except CheckpointError:
        return None, 0
    try:
        return base.id, base.serial + delta.count(root, base)
    except CheckpointError:
        return base.id, base.serial + MAX_DELTAS


def _describe(path: Location) -> folder.File:
    return folder.File(name=path.name, bytes=path.stat().st_size, crc32=folder.crc32_of(path))
