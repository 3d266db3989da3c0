"""The table behind a stock sparse embedding, and the local copy that its `.weight` becomes."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fleetps.dense.flat import require_finite
from fleetps.embedding.source import TrainedRows
from fleetps.embedding.table import Table
from fleetps.errors import FleetError
from fleetps.util.torch_compat import version_of


class StockTable(Table):
    """Ids are row numbers. The weight is the placeholder, and holds the rows as last copied."""

    source: TrainedRows

    def __init__(self, key: str, label: str, source: TrainedRows, weight: nn.Parameter) -> None:
        super().__init__(key, label, source, weight)
        self.size = len(weight)
        self._form = weight.dtype, weight.device
        self._checksum: int | None = None
        self._stamp: tuple[int, int] | None = None

    def every_id(self) -> Tensor:
        return torch.arange(self.size, device="cpu")

    def upload(self, column: int = 0, values: Tensor | None = None) -> None:
        """Sends a whole column to the servers. By default that is the weight."""
        sent = self.placeholder.detach() if values is None else values
        require_finite(sent, self.label)
        self.source.write(self.every_id(), column, sent.to("cpu", torch.float32))
        if values is None:
            self._record()

    def download(self) -> bool:
        """Copies the servers' rows into the weight, and returns whether that changed it."""
        before = self._sum()
        self.source.adopt(self.every_id())
        self._fetch()
        return self._checksum != before

    def read_column(self, column: int, device: torch.device | str) -> Tensor:
        values = torch.empty(self.size, self.dim, dtype=torch.float32, device=device)
        self.source.read(self.every_id(), column, values)
        return values

    def refresh(self, then: Callable[[], None] = lambda: None) -> None:
        """Copies the servers' rows into the weight and calls `then`. Raises if it undid an edit."""
        was_edited = self._is_edited()
        self._fetch()
        then()
        if was_edited:
            raise FleetError(
                f"{self.label} was edited or cast after distributed_optimizer, and that never "
                "reached the servers. It now holds their trained rows again. To change rows, use "
                "load_state_dict()."
            )

    def check_unedited(self) -> None:
        """Raises if the weight was changed here: that would never reach the servers.

        A change through `.data` leaves no mark, so only the checksum finds it, which is taken at
        the first lookup after a copy and before the next copy.
        """
        weight = self.placeholder
        stamp = version_of(weight), weight.data_ptr()
        if stamp == self._stamp:
            return
        if (weight.dtype, weight.device) != self._form or self._is_edited():
            raise FleetError(
                f"{self.label} was edited, moved or cast after distributed_optimizer, but it is "
                "only a copy of rows that live on the servers. Do that before wrapping, or set "
                "all its rows with load_state_dict()."
            )
        self._stamp = stamp

    def _fetch(self) -> None:
        self._checksum = None  # A copy that fails half way is not an edit.
        self.source.read(self.every_id(), 0, self.placeholder.data)
        self._record()

    def _is_edited(self) -> bool:
        return self._checksum not in (None, self._sum())

    def _record(self) -> None:
        self._checksum, self._stamp = self._sum(), None

    def _sum(self) -> int:
        return zlib.crc32(
            self.placeholder.detach().cpu().contiguous().view(torch.uint8).numpy().data
        )
