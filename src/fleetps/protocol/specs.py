"""Descriptions of tables and parameters. They travel in messages, and are stored in checkpoints.

The field names are therefore part of checkpoint format 1.
"""

import math
import sys
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from fleetps import _native
from fleetps.errors import FleetError

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
StepCount = Annotated[int, Meta(ge=0, lt=2**61)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
GlobalStep = Annotated[float, Meta(ge=0, le=2**53)]  # A geo exchange adds a fraction of a step.

Ids: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Numbers: TypeAlias = np.ndarray[Any, np.dtype[Any]]

RowDtype: TypeAlias = Literal["float32", "bfloat16", "float16"]

# A member of `_native.Rule`, and a parameter group's hyper-parameters under torch's names.
RuleSettings = tuple[str, dict[str, bool | float]]


class TableSpec(Struct, frozen=True):
    """A sparse table's shape, initial values and bounds. `rule` is None until it is trained."""

    name: str
    dim: Count
    initializer: Literal["uniform", "normal"] = "uniform"
    init_scale: Amount = 0.0
    seed: Annotated[int, Meta(ge=0)] = 0
    count_filter: Count | None = None
    probability: Amount | None = None
    max_rows: Count | None = None
    rule: str | None = None
    row_dtype: RowDtype = "float32"  # Of the weights on a server. Checkpoints hold float32.


class ParameterSpec(Struct, frozen=True):
    """One parameter of an optimizer, as workers compare it and checkpoints are matched by it."""

    place: str  # Its optimizer, group and position, such as "optimizer 0, group 1, parameter 2".
    table: str  # The key of the table that holds it.
    kind: Literal["dense", "stock", "named"]
    shape: list[Count]
    rule: str
    local: bool = False  # Whether its optimizer state is on the worker.
    name: str | None = None


def belongs_to(key: str, optimizer: str) -> bool:
    """Whether a key, such as "optimizer 0, group 1", is that of a part of the optimizer."""
    return key.partition(",")[0] == optimizer


def dense_sizes(parameters: list[ParameterSpec]) -> dict[str, list[int]]:
    """The sizes of each dense table's parameters, by the table's key."""
    sizes: dict[str, list[int]] = {}
    for parameter in parameters:
        if parameter.kind == "dense":
            sizes.setdefault(parameter.table, []).append(math.prod(parameter.shape))
    return sizes


def native_settings(settings: RuleSettings, is_dense: bool = False) -> _native.Settings:
    rule, values = settings
    if not all(map(math.isfinite, values.values())):
        raise FleetError(f"the settings {values} are not finite. Nothing was applied.")
    return _native.Settings(_native.Rule.__members__[rule], **values, is_dense=is_dense)
