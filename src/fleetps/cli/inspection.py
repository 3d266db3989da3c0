"""What `fleetps inspect` prints."""

from collections.abc import Iterator

from fleetps.formats import delta
from fleetps.formats.checkpoint import CHECKPOINT, Checkpoint
from fleetps.formats.export import EXPORT, ExportManifest
from fleetps.formats.folder import MANIFEST, check_files, name_save, name_time, os_error
from fleetps.server.checkpoints import folders
from fleetps.util.locations import Location
from fleetps.util.text import name_bytes, shown


def describe(folder: Location, verify: bool) -> Iterator[str]:
    for each in _saves_in(folder):
        saved = EXPORT.read(each) if EXPORT.is_in(each) else CHECKPOINT.read(each)
        yield name_save(each, saved)
        yield from (
            _checkpoint_lines(saved) if isinstance(saved, Checkpoint) else _export_lines(saved)
        )
        check_files(each, saved.id, saved.files, verify)
        size = name_bytes(sum(file.bytes for file in saved.files))
        checked = "checksums" if verify else "sizes"
        yield f"  {len(saved.files):,} files, {size}; their {checked} are right"
        if isinstance(saved, ExportManifest):
            yield from _delta_lines(each, saved)


def _saves_in(folder: Location) -> list[Location]:
    """The folder itself, or else the latest own save of each server under it."""
    if (folder / MANIFEST).exists():
        return [folder]
    of_servers = map(folders.own_saves, folders.own_folders(folder) or [folder])
    return [saves[-1] for saves in of_servers if saves] or [folder]


def _export_lines(saved: ExportManifest) -> Iterator[str]:
    rows = "" if saved.row_dtype == "float32" else f", with {saved.row_dtype} rows"
    yield f"  format {saved.format_version()}, a model for inference{rows}"
    for name, table in saved.tables.items():
        yield f"  sparse table {name!r}: {table.rows:,} rows of {table.dim}"


def _delta_lines(folder: Location, base: ExportManifest) -> Iterator[str]:
    """A delta has no size in a manifest, so each one is read and its checksum is compared."""
    try:
        if count := delta.count(folder, base):
            yield f"  {count:,} deltas, up to version {base.serial + count}:"
        for number in range(1, count + 1):
            read = delta.read(folder, base, number)
            rows = sum(len(change.ids) for change in read.changes)
            removed = sum(len(change.removed) for change in read.changes)
            yield (
                f"    delta {number}, saved at {name_time(read.saved_at)}: {rows:,} rows, "
                f"{removed:,} ids removed, {name_bytes(read.nbytes)}"
            )
    except OSError as error:
        raise os_error(error) from None


def _checkpoint_lines(saved: Checkpoint) -> Iterator[str]:
    part = "" if saved.only is None else f"server {saved.only} of "
    yield f"  format {saved.format_version()}, from {part}{saved.servers} servers"
    for key, step in saved.global_steps.items():
        yield f"  {shown(key)}: global step {step:,.0f}"
    labels, steps = {}, {key: iter(table.steps) for key, table in saved.dense.items()}
    for parameter in saved.parameters():
        key, label = parameter.table, shown(parameter.name or parameter.place)
        if parameter.kind == "stock":
            labels[key] = label
        elif parameter.kind == "dense":
            rule, step = shown(parameter.rule), next(steps[key])
            yield f"  dense {label}: {parameter.shape}, {rule}, {step:,} steps{_where(saved, key)}"
    for key, table in saved.sparse.items():
        waiting = f", {table.waiting:,} ids waiting" if table.waiting else ""
        yield (
            f"  sparse {labels.get(key, shown(key))}: {table.rows:,} rows of {table.spec.dim}, "
            f"{shown(table.spec.rule or 'no optimizer')}, {table.step:,} steps{waiting}"
            f"{_where(saved, key)}"
        )
    for file in saved.files:
        if file.kind == "worker":
            yield f"  the first worker's {shown(file.table)}: {name_bytes(file.bytes)}"


def _where(saved: Checkpoint, key: str) -> str:
    """An own save has nothing of a small table that other servers hold."""
    span = saved.span_of(key)
    if saved.only is None or saved.only in span.shards:
        return ""
    return f" (it lies on other servers, from server {span.first} on)"
