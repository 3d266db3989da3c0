"""Feeds the rows of Parquet files to the native batcher, a run of columns at a time."""

import random
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fleetps import _native
from fleetps.data.files import Piece
from fleetps.data.hashing import hash_ids
from fleetps.data.slots import DenseSlot, Slot, SparseSlot
from fleetps.errors import ConfigurationError, FleetError

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError:
    raise ConfigurationError(
        "format='parquet' needs pyarrow. Install it, or fleetps with its extra: pip install "
        "'.[parquet]'."
    ) from None

_VALUES_AT_ONCE = 1 << 18  # About so many are decoded together, over all columns.
_BUFFER_BYTES = 1 << 16  # For each column.
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_TEXTS = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view"}


def load_each(
    batcher: _native.SlotBatcher,
    file: BinaryIO,
    piece: Piece,
    slots: tuple[Slot, ...],
    shuffle: random.Random | None,
) -> Iterator[None]:
    """Loads some of the piece's rows before each yield. It has the share of them that it has of
    the file's bytes, and only the row groups that hold those are read.
    """
    (path, size), start, end = piece
    try:
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = _check_columns(path, parquet.schema_arrow.names, slots)
        rows = range(*(edge * parquet.metadata.num_rows // size for edge in (start, end)))
        for group, first, count in _groups(parquet.metadata, rows, shuffle):
            for run in parquet.iter_batches(count, [group], names, use_threads=False):
                skipped = max(rows.start - first, 0)
                if skipped < (stop := min(rows.stop - first, len(run))):
                    _load(batcher, _Rows(path, first + skipped, run[skipped:stop]), slots)
                    yield
                if (first := first + len(run)) >= rows.stop:
                    break
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise FleetError(
            f"{path} is not a whole Parquet file ({str(error).strip():.300}). Copy or write it "
            "again, or pass another format=."
        ) from None


def _check_columns(path: str, columns: list[str], slots: tuple[Slot, ...]) -> list[str]:
    once, twice = set[str](), set[str]()
    for column in columns:
        (twice if column in once else once).add(column)
    for name in (slot.name for slot in slots):
        if name in twice:
            raise FleetError(f"{path} has several columns named {name!r}. Rename them.")
        if name not in once:
            alike = [column for column in columns if column.strip().lower() == name.lower()]
            raise FleetError(
                f"{path} has no column {name!r}, but has {alike or columns[:20]}. Give each slot "
                "the exact name of a column."
            )
    return [slot.name for slot in slots]


def _groups(
    metadata: Any, rows: range, shuffle: random.Random | None
) -> list[tuple[int, int, int]]:
    """The row groups that have any of the rows, each with its first row and a length for runs."""
    groups, first = [], 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if max(first, rows.start) < min(first + group.num_rows, rows.stop):
            values = sum(group.column(n).num_values for n in range(group.num_columns))
            count = _VALUES_AT_ONCE * group.num_rows // max(values, 1)
            groups.append((number, first, max(count, 1)))
        first += group.num_rows
    if shuffle:
        shuffle.shuffle(groups)
    return groups


class _Rows:
    def __init__(self, path: str, first: int, columns: Any) -> None:
        self._path, self._first, self._columns, self.count = path, first, columns, len(columns)

    def sparse(self, slot: SparseSlot) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the ids end to end, and the row of each. A null is no id."""
        values, owners = self._flat(slot)
        if str(values.type) in _TEXTS:
            values = values.cast(pa.large_binary())
        if values.null_count:
            values, owners = values.drop_null(), owners[_numpy(values.is_valid())]
        if not len(values):
            return np.empty(0, np.int64), owners
        if pa.types.is_integer(values.type):
            return _numpy(values).astype(np.int64, copy=False), owners
        if str(values.type) not in _TEXTS:
            raise FleetError(
                f"{self._path}, slot {slot.name!r}: the column holds {values.type}, and ids are "
                "integers or strings. Declare fractions as a DenseSlot. pandas makes floats of "
                "integers with a gap, unless their dtype is 'Int64'."
            )
        coded = values.dictionary_encode()
        return hash_ids(_numpy(coded.dictionary), slot.name).numpy()[_numpy(coded.indices)], owners

    def dense(self, slot: DenseSlot) -> NDArray[np.float32]:
        values, owners = self._flat(slot)
        kinds = (
            pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean,
            pa.types.is_null,
        )  # fmt: skip
        if not any(is_kind(values.type) for is_kind in kinds):
            raise FleetError(
                f"{self._path}, slot {slot.name!r}: the column holds {values.type}, and a "
                "DenseSlot takes numbers. Convert it, or declare a SparseSlot."
            )
        counts, values = (
            np.bincount(owners, minlength=self.count),
            values.cast("double", safe=False),
        )
        is_whole, has_default = counts == slot.width, slot.default is not None
        if len(bad := np.flatnonzero(~is_whole & ((counts > 0) | (not has_default)))):
            cause = f"it has {counts[bad[0]]} values, but its width is {slot.width}"
            cure = "Mend the row or the declaration." if counts[bad[0]] else _GIVE_A_DEFAULT
            raise self._fault(slot, bad[0], f"{cause}. {cure}")
        if values.null_count and not has_default:
            row = owners[_numpy(values.is_null()).argmax()]
            raise self._fault(slot, row, f"it is null. {_GIVE_A_DEFAULT}")
        wide = _numpy(values.fill_null(float(slot.default or 0)))
        with np.errstate(over="ignore"):
            numbers = wide.astype(np.float32)
        if len(bad := np.flatnonzero(~np.isfinite(numbers))):
            cause = f"{wide[bad[0]]} is not a finite float32. Write a number or a null there."
            raise self._fault(slot, owners[bad[0]], cause)
        matrix = np.full((self.count, slot.width), slot.default or 0, np.float32)
        matrix[is_whole] = numbers.reshape(-1, slot.width)
        return matrix

    def _flat(self, slot: Slot) -> tuple[Any, NDArray[np.int64]]:
        """Returns the column's values end to end, and the row of each."""
        values, owners = self._columns.column(slot.name), np.arange(self.count)
        if isinstance(values.type, _LISTS):
            lengths = _numpy(pc.list_value_length(values).fill_null(0))
            values, owners = values.flatten(), owners.repeat(lengths)
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values, owners

    def _fault(self, slot: Slot, row: Any, cause: str) -> FleetError:
        return FleetError(f"{self._path}, row {self._first + row}, slot {slot.name!r}: {cause}")


_GIVE_A_DEFAULT = "For rows that lack it, give the DenseSlot a default=."


def _numpy(array: Any) -> NDArray[Any]:
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return values


def _load(batcher: _native.SlotBatcher, rows: _Rows, slots: tuple[Slot, ...]) -> None:
    sparse = [rows.sparse(slot) for slot in slots if isinstance(slot, SparseSlot)]
    dense = [rows.dense(slot) for slot in slots if isinstance(slot, DenseSlot)]
    counts = [np.bincount(owners, minlength=rows.count) for _, owners in sparse]
    batcher.load_columns(
        np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in sparse)]),
        np.array(counts, np.int64).reshape(len(sparse), rows.count),
        np.concatenate([np.empty((rows.count, 0), np.float32), *dense], 1),
    )
