"""Reads a folder's export and its deltas, from the start or from the version that a model has."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from fleetps.errors import CheckpointError
from fleetps.formats import delta
from fleetps.formats.delta import Change, Delta
from fleetps.formats.export import EXPORT, WEIGHTS, ExportManifest, TableFile
from fleetps.formats.folder import check_files, damaged, data_folder, os_error
from fleetps.formats.row_dtypes import decode
from fleetps.serving import local_copy
from fleetps.serving.overlay import ServedRows
from fleetps.util import tensor_files
from fleetps.util.locations import Location

_TRIES = 10
_MERGED_BYTES = 64 << 20  # A merge costs as much as the overlay is large, so deltas share one.


@dataclass(frozen=True)
class Version:
    base: ExportManifest
    deltas: int
    tables: dict[str, ServedRows]
    shapes: dict[str, torch.Size]  # Of the weights, by key.

    @property
    def serial(self) -> int:
        return self.base.serial + self.deltas


@dataclass
class Update:
    """What a model needs to reach `version`."""

    version: Version
    is_base: bool = False  # Whether `weights` has all of them.
    weights: dict[str, Tensor] = field(default_factory=dict)
    # These rows of stock tables change in place, in this order. Each has a key and row numbers.
    rows: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)
    problem: CheckpointError | None = None  # It says why `version` is not the folder's latest.


def read_update(folder: Location, held: Version | None, verify: bool) -> Update:
    """A trainer may write a new base meanwhile, which removes the files of the last one."""
    for _ in range(_TRIES):
        base = EXPORT.read(folder)
        try:
            is_held = held is not None and held.base.id == base.id
            update = Update(held) if held and is_held else _open_base(folder, base, verify)
            _add_deltas(folder, update)
            if not update.problem or EXPORT.read(folder).id == base.id:
                return update
        except CheckpointError:
            if EXPORT.read(folder).id == base.id:
                raise
    raise CheckpointError(
        f"{folder} was replaced {_TRIES} times while it was read. Export less often."
    )


def _open_base(folder: Location, base: ExportManifest, verify: bool) -> Update:
    try:
        if isinstance(folder, Path):
            check_files(folder, base.id, base.files, verify)
            data = data_folder(folder, base.id)
        else:
            data = local_copy.fetch(folder, base, verify)
        weights = tensor_files.from_file(data / WEIGHTS)
        weights |= {key: torch.from_numpy(decode(weights[key].numpy())) for key in base.encoded}
    except (safetensors.SafetensorError, RuntimeError, KeyError) as error:
        raise damaged(data / WEIGHTS, f"cannot be read as safetensors ({error})") from None
    except OSError as error:
        raise os_error(error) from None
    tables = {
        name: ServedRows(TableFile(data / table.file, table.rows, table.dim, base.row_dtype))
        for name, table in base.tables.items()
    }
    shapes = {key: weight.shape for key, weight in weights.items()}
    return Update(Version(base, 0, tables, shapes), True, weights)


def _add_deltas(folder: Location, update: Update) -> None:
    """Takes each delta wholly or not at all, and stops at the first that is damaged."""
    base, taken, nbytes = update.version.base, update.version.deltas, 0
    changes: dict[str, list[Change]] = defaultdict(list)
    try:
        while taken < base.needs_deltas:  # They count even if the head is damaged.
            _take(delta.read(folder, base, taken + 1), update, changes)
            taken += 1
        if (latest := delta.count(folder, base)) < taken:
            cause = f"lists {latest} deltas, where it has listed {taken}"
            raise delta.damaged_delta(data_folder(folder, base.id), cause)
        while taken < latest:
            _take(read := delta.read(folder, base, taken + 1), update, changes)
            taken, nbytes = taken + 1, nbytes + read.nbytes
            if nbytes >= _MERGED_BYTES:
                update.version, nbytes = _merged(update.version, changes, taken), 0
    except (CheckpointError, OSError) as error:
        update.problem = os_error(error) if isinstance(error, OSError) else error
        if taken < base.needs_deltas:
            raise update.problem from None
    update.version = _merged(update.version, changes, taken)


def _take(read: Delta, update: Update, changes: dict[str, list[Change]]) -> None:
    weights = _checked_weights(read, update.version.shapes)
    update.weights |= weights
    for change in read.changes:
        if isinstance(change.table, str):
            changes[change.table].append(change)
            continue
        ids, rows = (torch.from_numpy(a.copy()) for a in (change.ids, decode(change.values)))
        for key in change.table:
            if update.is_base:
                (weight := update.weights[key]).index_copy_(0, ids, rows.to(weight.dtype))
            else:
                update.rows.append((key, ids, rows))


def _checked_weights(read: Delta, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    try:
        weights = tensor_files.from_bytes(bytes(read.weights))
    except (safetensors.SafetensorError, ValueError) as error:
        raise delta.damaged_delta(read.path, f"has unreadable weights ({error})") from None
    unfit = [key for key, weight in weights.items() if shapes.get(key) != weight.shape]
    for change in read.changes:
        for key in () if isinstance(change.table, str) else change.table:
            rows, *width = shapes.get(key) or [0]
            if width != [change.dim] or ((change.ids < 0) | (change.ids >= rows)).any():
                unfit.append(key)
    if unfit:
        raise delta.damaged_delta(read.path, f"does not fit the export's {unfit[0]!r:.80}")
    return weights


def _merged(version: Version, changes: dict[str, list[Change]], deltas: int) -> Version:
    """Empties `changes`."""
    tables = {name: version.tables[name].with_changes(each) for name, each in changes.items()}
    changes.clear()
    return replace(version, deltas=deltas, tables=version.tables | tables)
