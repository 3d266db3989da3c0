"""Where a module's rows come from: the servers, a geo worker's own copy, or an exported file."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fleetps import ops
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.ops.ids import Span
from fleetps.protocol.messages import TableVersion

Versions = list[TableVersion]  # One for each shard.

_PIECE_FLOATS = 1 << 22  # A bulk transfer goes in requests of this size, so others get a turn.


class RoutedIds(NamedTuple):
    """Distinct ids in the order of their shards, and how many each shard owns."""

    ids: Tensor
    counts: list[int]


class RowBatch(Protocol):
    """The distinct ids that one table has in a batch, and a row for each."""

    @property
    def routed(self) -> RoutedIds: ...
    def rows_on(self, device: torch.device) -> Tensor: ...


class _ReadRows(NamedTuple):
    source: "RowSource"
    routed: RoutedIds

    def rows_on(self, device: torch.device) -> Tensor:
        rows = self.source.new_rows(len(self.routed.ids))
        self.source.read(self.routed.ids, 0, rows)
        return transfer.to_device(rows, device)


class Found(NamedTuple):
    """Where a lookup's ids lie in a batch of rows."""

    batch: RowBatch
    positions: Tensor
    covers_batch: bool  # The lookup has every id of the batch, so its gradient is routed already.

    def alone(self, ids: Tensor) -> "Found":
        return self

    def without(self, is_padding: Tensor) -> "Found":
        return Found(self.batch, self.positions.masked_fill(is_padding, -1), False)


class Findable(Protocol):
    """It is a `Found`, or a lookup that may share its work with others."""

    def alone(self, ids: Tensor) -> Found: ...


class RowSource(abc.ABC):
    """Ids are int64 on the host. Column 0 is the weights, and the others are optimizer state."""

    is_exported = False  # Whether the rows lie in a file, with no servers behind them.
    # This refers weakly to the source's table, if its last lookup had no bags and no padding.
    plain_table: Callable[[], Any] | None = None

    def __init__(self, dim: int) -> None:
        self.dim, self.piece_rows = dim, max(1, _PIECE_FLOATS // dim)

    @property
    def span(self) -> Span:
        """Batches and gradients have their ids routed for these shards."""
        return 0, 1, 1

    def new_rows(self, count: int) -> Tensor:
        """Makes room for rows as float32 on the host, whatever the module's dtype and device."""
        return torch.empty(count, self.dim, dtype=torch.float32, device="cpu")

    def fetch(self, ids: Tensor, unknown_as_zeros: bool) -> Findable:
        """Finds the rows for a lookup. It need not wait for them until they are read."""
        unique = ops.Unique(ids, self.span)
        return Found(_ReadRows(self, RoutedIds(unique.ids, unique.counts)), unique.positions, True)

    @abc.abstractmethod
    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        """Fills `out` with one column of the rows. An unknown id reads as zeros."""

    @abc.abstractmethod
    def write(self, ids: Tensor, column: int, values: Tensor) -> None:
        """Sets one column of the rows of `ids`, which are distinct."""

    @abc.abstractmethod
    def num_rows(self) -> int: ...

    def contains(self, ids: Tensor) -> Tensor:
        """Which of the ids, along one axis, have stored rows. Only a named table is asked."""
        raise NotImplementedError

    def describe_use(self) -> str:
        """What a module's `repr` adds."""
        return ""

    @abc.abstractmethod
    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields every stored id with its weights, in pieces of at most `max_rows`."""


class TrainedRows(RowSource):
    """Rows that an optimizer updates, and that therefore have a step count."""

    def adopt(self, ids: Tensor) -> None:
        """Takes the servers' rows, if this source keeps a copy of them."""

    @abc.abstractmethod
    def read_changed(self, versions: Versions) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the ids and weights that changed after `versions`, which it then moves on.

        With an empty list it yields every row.
        """

    @abc.abstractmethod
    def edit(self, ids: Tensor, rows: Tensor, is_deferred: bool) -> None:
        """Takes the weights that a script has changed. `WriteRows` says why one is deferred."""

    @abc.abstractmethod
    def renorm(self, ids: Tensor, max_norm: float, norm_type: float) -> None:
        """Scales down each of those rows whose norm is over `max_norm`. Ids may repeat."""

    @abc.abstractmethod
    def reset_state(self) -> None:
        """Has the optimizer start over on every row."""

    @abc.abstractmethod
    def steps(self) -> list[int]: ...

    @abc.abstractmethod
    def set_steps(self, steps: list[int]) -> None: ...


def exported_error(label: str) -> ConfigurationError:
    return ConfigurationError(
        f"{label} is from load_inference_model, and cannot change. To train on, build the model "
        "again, and load a checkpoint or assign() this table's export_pieces()."
    )
