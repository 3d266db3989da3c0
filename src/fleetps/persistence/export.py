"""Writes a model's weights alone. The first worker does, with rows streamed from the servers."""

import logging
import time
from collections.abc import Iterator

from torch import Tensor, nn

from fleetps.embedding.named import table_modules
from fleetps.embedding.table import Table
from fleetps.errors import ConfigurationError
from fleetps.formats import folder
from fleetps.formats.export import EXPORT, WEIGHTS, ExportedTable, ExportManifest, write_table
from fleetps.protocol.specs import Floats, Ids
from fleetps.serving.keys import weights_of
from fleetps.training import discovery
from fleetps.training.job import Job
from fleetps.util import signals, tensor_files
from fleetps.util.locations import Location, staged

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 5.0


def save(job: Job, root: Location, model: nn.Module | None) -> None:
    if job.rank.index != 0:
        return
    job.check_training()
    with job.operation_lock.for_saving():
        for machine in job.machines:
            machine.before_save()
        weights = tensor_files.to_bytes(_weights(job, model := _find_model(job, model)))
        with signals.interruptible:  # This may take minutes, and it changes nothing in the job.
            _write(root, model, weights)
    log.info("exported the model to %s", root)


def _write(root: Location, model: nn.Module, weights: bytes) -> None:
    data, is_begun = folder.data_folder(root, save_id := folder.new_id()), False
    try:
        EXPORT.prepare(root, save_id)
        is_begun = True
        with staged(data / WEIGHTS) as path:
            path.write_bytes(weights)
            files = [_describe(path)]
        tables: dict[str, ExportedTable] = {}
        for name, table in {m.name: m._table for m in table_modules(model)}.items():
            file = f"table-{len(tables)}.safetensors"  # A table's name never becomes a path.
            with staged(data / file) as path:
                rows = write_table(path, table.dim, _pieces(table))
                files.append(_describe(path))
            tables[name] = ExportedTable(file, table.dim, rows)
        manifest = ExportManifest(id=save_id, saved_at=time.time(), tables=tables, files=files)
        EXPORT.commit(root, manifest)
    except OSError as error:
        error.filename = error.filename or str(data)
        raise folder.os_error(error) from None
    finally:
        if is_begun:
            EXPORT.tidy(root)


def _describe(path: Location) -> folder.File:
    return folder.File(name=path.name, bytes=path.stat().st_size, crc32=folder.crc32_of(path))


def _find_model(job: Job, given: nn.Module | None) -> nn.Module:
    if given is not None:
        if not isinstance(given, nn.Module):
            raise ConfigurationError(f"model is a {type(given).__name__}. Pass a module.")
        return given
    trained = {id(p) for plan in job.plans for p in plan.parameters()}
    found = list(discovery.models) or [
        root
        for root in discovery.Survey().roots
        if trained and trained <= set(map(id, root.parameters()))
    ]
    if len(found) != 1:
        names = ", ".join(type(each).__name__ for each in found)
        cause = f"there are several ({names})" if found else "no module holds all that is trained"
        raise ConfigurationError(
            f"save_inference_model cannot tell which model to save: {cause}. Pass model=."
        )
    return found[0]


def _weights(job: Job, model: nn.Module) -> dict[str, Tensor]:
    """The worker's own dense values may lag behind the servers', or look ahead of them."""
    on_servers = {
        id(parameter): values.to(parameter.dtype)
        for plan in job.plans
        for group in plan.dense
        for parameter, values in zip(group.parameters, group.unflatten(group.read(0)), strict=True)
    }
    return {key: on_servers.get(id(value), value) for key, (_, value) in weights_of(model).items()}


def _pieces(table: Table) -> Iterator[tuple[Ids, Floats]]:
    total, done, log_at = table.source.num_rows(), 0, time.monotonic() + _LOG_INTERVAL_S
    for ids, rows in table.source.scan(table.source.piece_rows):
        yield ids.numpy(), rows.numpy()
        done += len(ids)
        if time.monotonic() >= log_at:
            log.warning("exporting %s: %d of %d rows", table.label, done, total)
            log_at = time.monotonic() + _LOG_INTERVAL_S
