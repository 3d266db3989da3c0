"""Exports a model's weights from the first worker, and decides between a delta and a new base."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import nn

from fleetps.errors import CheckpointError, ConfigurationError, FleetError, TableReplacedError
from fleetps.formats import delta, folder
from fleetps.formats.export import EXPORT, WEIGHTS
from fleetps.formats.row_dtypes import ROW_DTYPES, RowDtype
from fleetps.persistence.export_writer import Chain, Draft, ExportWriter
from fleetps.persistence.model_parts import ModelParts, find_model
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.training.job import Job
from fleetps.util import signals
from fleetps.util.locations import Location, real, remove_tree

log = logging.getLogger(__name__)

# A new base is due after so many deltas, or once they take that many times what it would.
MAX_DELTAS, _MAX_GROWTH, _MIN_BASE_BYTES = 1000, 4, 1 << 20
# A base of this size is written by a thread while deltas go on, up to twice their usual limits.
_THREADED_BYTES = 64 << 20
_KEEPS_OLD_BASE_S = 60.0  # Over NFS, a reader that has not moved on yet would lose its files.
_TRIES = 20  # A server that is drained hands its shards on one after another.
_MAX_FOLDERS = 64


class _NextBase:
    """A thread writes its tables. If it is dropped, the thread stops and its files are removed."""

    def __init__(self, writer: ExportWriter, root: Location) -> None:
        self.draft, stop, base_id = Future[Draft](), threading.Event(), writer.prepare()
        data = folder.data_folder(root, base_id)
        self.discard = weakref.finalize(self, _discard, stop, data, os.getpid())
        arguments = writer, base_id, stop, self.draft
        threading.Thread(None, _write_draft, "fleetps base", arguments, daemon=True).start()


@dataclass
class _Folder:
    """What this worker has written to one folder."""

    chain: Chain
    full_bytes: int = 0  # Those of a full export, as last measured. A table may have grown since.
    next_base: _NextBase | None = None


@dataclass
class _Exports:
    """What a job remembers from one export to the next."""

    folders: dict[Location, _Folder] = field(default_factory=dict)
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
            for machine in job.machines:
                machine.before_save()
            writer = ExportWriter(job, root, ModelParts(job, found, row_dtype), is_delta)
        # If this fails, a reader may have taken the delta all the same. So a new base comes next.
        known = exports.folders.pop(place := real(root), None)
        try:
            with signals.interruptible:  # This may take minutes, and changes nothing in the job.
                exports.folders[place] = _write(writer, root, known)
        except OSError as error:
            error.filename = error.filename or str(root)
            raise folder.os_error(error) from None
        if len(exports.folders) > _MAX_FOLDERS:
            del exports.folders[next(iter(exports.folders))]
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


def _write(writer: ExportWriter, root: Location, known: _Folder | None) -> _Folder:
    if known and writer.can_extend(known.chain) and _is_there(root, known.chain):
        try:
            if written := _go_on(writer, root, known):
                return written
        except TableReplacedError as error:
            log.info("%s gets a new base, since %s", root, error)
    if known and known.next_base:
        known.next_base.discard()
    for _ in range(_TRIES):
        try:
            return _Folder(writer.finish_base(writer.write_draft(writer.prepare())))
        except TableReplacedError as error:
            log.warning("the export to %s starts again, since %s.", root, cause := error)
    raise CheckpointError(
        f"the export to {root} was begun {_TRIES} times, and each time {cause} before it was "
        "through. The last export is unharmed. Export when the job is calmer."
    )


def _go_on(writer: ExportWriter, root: Location, known: _Folder) -> _Folder | None:
    """Adds a delta, or finishes the next base. Returns None if a base must be written at once."""
    length = _length(writer, known)
    if (begun := known.next_base) and (begun.draft.done() or length >= 2):
        with contextlib.suppress(Exception):  # Writing a base at once then reports the cause.
            begun.draft.result(PEER_TIMEOUT_S)
        if not begun.draft.done() or begun.draft.exception():
            return None
        begun.discard.detach()
        return _Folder(writer.finish_base(begun.draft.result()))
    if length >= 1 and not begun and known.full_bytes < _THREADED_BYTES:
        return None
    known.chain = chain = writer.extend(known.chain)
    if length >= 1 and not begun:
        known.next_base = _NextBase(writer, root)
    elif chain.old_base and time.time() > chain.base.saved_at + _KEEPS_OLD_BASE_S:
        old, chain.old_base = folder.data_folder(root, chain.old_base), None
        threading.Thread(None, remove_tree, "fleetps old base", (old,)).start()
    return known


def _length(writer: ExportWriter, known: _Folder) -> float:
    """The chain's length, as a share of that at which a new base is due."""
    chain = known.chain
    if chain.deltas >= MAX_DELTAS or chain.delta_bytes >= _MAX_GROWTH * known.full_bytes:
        (weights,) = (file.bytes for file in chain.base.files if file.name == WEIGHTS)
        known.full_bytes = max(weights + writer.parts.table_bytes(), _MIN_BASE_BYTES)
    return max(chain.deltas / MAX_DELTAS, chain.delta_bytes / (_MAX_GROWTH * known.full_bytes))


def _is_there(root: Location, chain: Chain) -> bool:
    """Whether nobody has replaced or cleared the folder's export."""
    with contextlib.suppress(FleetError):
        if EXPORT.read(root).id == chain.base.id:
            last = delta.delta_path(root, chain.base.id, chain.deltas)
            is_last_there = not chain.deltas or last.exists()
            return is_last_there and delta.count(root, chain.base) == chain.deltas
    return False


def _write_draft(
    writer: ExportWriter, base_id: str, stop: threading.Event, draft: Future[Draft]
) -> None:
    try:
        draft.set_result(writer.write_draft(base_id, stop))
    except BaseException as error:  # At the script's exit, the client raises SystemExit here.
        draft.set_exception(CheckpointError(repr(error)))


def _discard(stop: threading.Event, data: Location, pid: int) -> None:
    if os.getpid() == pid:
        stop.set()
        remove_tree(data)
