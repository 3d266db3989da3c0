"""The tables of `SparseEmbedding` modules: the same name is the same table."""

import gc
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any, get_args

import torch
from msgspec.structs import asdict
from torch import nn

from fleetps import _native, ops
from fleetps.embedding import placeholder
from fleetps.embedding.table import Table
from fleetps.entries import CountFilterEntry, Entry, ProbabilityEntry
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.protocol.specs import RowDtype, TableSpec
from fleetps.training.pulls import Access, Reads
from fleetps.training.remote_rows import RemoteRows

_MAX_NAME_LENGTH = 256
_MAX_INIT_SCALE, _MAX_FLOAT16_INIT_SCALE = 1e30, 8000
_ROW_DTYPES = get_args(RowDtype)


class NamedTable(Table):
    source: RemoteRows


_tables: "weakref.WeakValueDictionary[str, NamedTable]" = weakref.WeakValueDictionary()


def make_spec(
    name: str,
    dim: int,
    initializer: Any = "uniform",
    init_scale: float = 0,
    seed: int = 0,
    entry: Entry | None = None,
    max_rows: int | None = None,
    row_dtype: Any = "float32",
) -> TableSpec:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ConfigurationError(
            f"a table's name is {name!r:.80}. Pass a string of 1 to {_MAX_NAME_LENGTH} characters "
            "first: a SparseEmbedding takes a name where nn.Embedding takes a number of rows."
        )
    dim, seed = operator.index(dim), operator.index(seed)
    for field, value, is_valid, expected in (
        ("dim", dim, 1 <= dim <= _native.MAX_DIM, f"from 1 to {_native.MAX_DIM}"),
        ("initializer", initializer, initializer in ("uniform", "normal"), "'uniform' or 'normal'"),
        ("init_scale", init_scale, 0 <= init_scale <= _MAX_INIT_SCALE, "a finite number from 0"),
        ("seed", seed, 0 <= seed < 2**64, "from 0 to 2**64 - 1"),
        ("row_dtype", row_dtype, row_dtype in _ROW_DTYPES, "'float32', 'bfloat16' or 'float16'"),
        (
            "init_scale",
            init_scale,
            row_dtype != "float16" or init_scale <= _MAX_FLOAT16_INIT_SCALE,
            f"at most {_MAX_FLOAT16_INIT_SCALE:,}, so that float16 holds every initial value",
        ),
    ):
        if not is_valid:
            raise ConfigurationError(f"table {name!r} has {field}={value!r}. Make it {expected}.")
    if entry is not None and not isinstance(entry, Entry):
        raise ConfigurationError(
            f"table {name!r} has entry={entry!r:.80}. Pass a fleetps.CountFilterEntry or a "
            "fleetps.ProbabilityEntry."
        )
    is_count = isinstance(max_rows, numbers.Integral) and not isinstance(max_rows, bool)
    if max_rows is not None and not (is_count and 0 < max_rows < 2**62):
        raise ConfigurationError(
            f"table {name!r} has max_rows={max_rows!r}. Make it an int from 1."
        )
    return TableSpec(
        name,
        dim,
        initializer,
        float(init_scale),
        seed,
        int(entry.count_filter) if isinstance(entry, CountFilterEntry) else None,
        float(entry.probability) if isinstance(entry, ProbabilityEntry) else None,
        None if max_rows is None else int(max_rows),
        row_dtype=row_dtype,
    )


def table_for(spec: TableSpec, connect: Callable[[], Access | None]) -> NamedTable:
    """Returns the table of that name, which it makes if need be. It contacts nothing."""
    if _conflict(spec):
        gc.collect()  # The other module may be garbage that has not been collected yet.
        if held := _conflict(spec):
            raise ConfigurationError(
                f"table {spec.name!r} is asked for as {asdict(spec)}, but another module has it as "
                f"{asdict(held)}. The same name is the same table: build both alike, or rename "
                "one."
            )
    if (table := _living(spec.name)) is None:
        source = RemoteRows(key := f"table {spec.name!r}", spec, connect)
        table = _tables[spec.name] = NamedTable(key, key, source, _placeholder(spec.dim))
        placeholder.attach(table, placeholder.EmptyParameter)
    return table


def _placeholder(dim: int) -> nn.Parameter:
    """It follows torch's default dtype and device, as other modules do, where a table can."""
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    dtype = dtype if dtype in ops.FLOATS else torch.float32
    device = device if device.type == transfer.GPU else torch.device("cpu")
    with torch.inference_mode(False):
        return nn.Parameter(torch.empty(0, dim, dtype=dtype, device=device))


def by_placeholder() -> dict[int, NamedTable]:
    """The tables, by the `id` of their placeholders."""
    return {id(table.placeholder): table for table in _tables.values()}


def attached_to(reads: Reads) -> list[NamedTable]:
    """The tables that have been used in the job to which `reads` belongs."""
    tables = list(_tables.values())
    return [t for t in tables if t.source.attached and t.source.attached.reads is reads]


def of_job(reads: Reads) -> list[NamedTable]:
    """The tables of all of the job's modules. The servers learn of those that were never used."""
    if any(table.source.attached is None for table in _tables.values()):
        gc.collect()  # Such a table may be garbage that has not been collected yet.
    for table in list(_tables.values()):
        table.source.attach()
    return attached_to(reads)


def _living(name: str) -> NamedTable | None:
    table = _tables.get(name)
    access = table and table.source.attached
    return None if access and access.router.client.is_closed else table


def _conflict(spec: TableSpec) -> TableSpec | None:
    table = _living(spec.name)
    return table.source.spec if table and table.source.spec != spec else None
