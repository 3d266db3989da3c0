"""Operations on a native sparse table that a shard and a geo worker's own rows both need."""

import numpy as np
from numpy.typing import NDArray

from fleetps import _native
from fleetps.protocol.messages import Changed, TableVersion
from fleetps.protocol.specs import Floats, Ids

_SCANNED_AT_ONCE = 1 << 22  # So many rows' steps are compared in about ten milliseconds.
_MAX_PARTS = 256
_RECORD_FLOATS = 1 << 20
_ROW_KIND = 2  # A record of this kind, or a higher one, has a row. See csrc/sparse_table.h.


def read_changed(
    table: _native.SparseTable,
    now: TableVersion,
    since: TableVersion | None,
    first: int,
    max_rows: int,
) -> Changed:
    """Each row knows the step of its last change, so the table keeps no list of changes."""
    within_steps = None
    if since and since.epoch == now.epoch:
        # An edit takes no step, so after one the rows of the step at `since` count too.
        within_steps = now.step - since.step + (now.edits != since.edits)
    parts, found, last = [np.empty(0, np.int64)], 0, table.end if within_steps == 0 else first
    stop = min(table.end, first + _SCANNED_AT_ONCE)
    # No row is scanned twice, and no part can take the piece over `max_rows`.
    while last < stop and 2 * found < max_rows and len(parts) <= _MAX_PARTS:
        parts.append(table.scan(last, last := last + max_rows - found, within_steps))
        found += len(parts[-1])
    ids = np.concatenate(parts)
    return Changed(ids, table.read(ids, 0, True), last if last < table.end else None, now)


def contains(table: _native.SparseTable, ids: Ids) -> NDArray[np.bool_]:
    """Which of the ids have rows."""
    size = max(1, _RECORD_FLOATS // table.width)
    parts = (ids[first : first + size] for first in range(0, max(len(ids), 1), size))
    return np.concatenate([table.read_records(part)[0][:, 0] >= _ROW_KIND for part in parts])


def renormed(rows: Floats, ids: Ids, max_norm: float, norm_type: float) -> tuple[Ids, Floats]:
    """Those of the rows whose norm is over `max_norm`, scaled down as torch's embeddings do."""
    norms = np.linalg.norm(rows.astype(np.float64), norm_type, axis=1, keepdims=True)
    is_over = norms[:, 0] > max_norm
    scales = max_norm / (norms[is_over] + 1e-7)
    return ids[is_over], (rows[is_over] * scales).astype(np.float32)
