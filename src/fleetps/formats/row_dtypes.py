"""How an export stores a row: as float32, as float16, or as bytes with a scale and a bias."""

from typing import Literal, get_args

import numpy as np

from fleetps.errors import CheckpointError
from fleetps.protocol.specs import Floats, Numbers

RowDtype = Literal["float32", "float16", "int8"]
ROW_DTYPES = get_args(RowDtype)

_LEVELS = np.float32(255)
_TAIL_BYTES = 8  # An int8 row ends with its scale and its bias, as float32.


def stored_form(dim: int, row_dtype: RowDtype) -> tuple[str, int]:
    """NumPy's name for the type of a stored row's items, and their number."""
    return ("uint8", dim + _TAIL_BYTES) if row_dtype == "int8" else (row_dtype, dim)


def encode(rows: Floats, row_dtype: RowDtype, label: str) -> Numbers:
    """Each row's result depends on that row alone, so a delta and a full export agree."""
    if row_dtype == "float32":
        return rows
    try:
        with np.errstate(over="raise", under="ignore"):
            return rows.astype(np.float16) if row_dtype == "float16" else _quantized(rows)
    except FloatingPointError:
        raise CheckpointError(
            f"{label} has a value of size {np.abs(rows).max():g}, which is too large for "
            f"row_dtype={row_dtype!r}. Nothing was exported. Use another row_dtype."
        ) from None


def decode(stored: Numbers) -> Floats:
    if stored.dtype != np.uint8:
        return stored.astype(np.float32, copy=False)
    codes, scales, biases = split_int8(stored)
    rows: Floats = codes * scales
    rows += biases
    return rows


def split_int8(stored: Numbers) -> tuple[Numbers, Floats, Floats]:
    """The codes, and a column each of scales and biases."""
    tail = stored[:, -_TAIL_BYTES:].copy().view(np.float32)
    return stored[:, :-_TAIL_BYTES], tail[:, :1], tail[:, 1:]


def _quantized(rows: Floats) -> Numbers:
    biases = rows.min(1, keepdims=True)
    scales = (rows.max(1, keepdims=True) - biases) / _LEVELS
    codes = rows - biases
    codes /= np.where(scales > 0, scales, np.float32(1))
    np.minimum(np.rint(codes, out=codes), _LEVELS, out=codes)  # A subnormal scale is inexact.
    return np.hstack([codes.astype(np.uint8), np.hstack([scales, biases]).view(np.uint8)])
