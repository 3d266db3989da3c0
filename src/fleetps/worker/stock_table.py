"""The table behind a stock sparse embedding, and the local copy that its `.weight` becomes."""

import zlib

import torch
from torch import Tensor, nn

from fleetps.errors import FleetError
from fleetps.worker.dense import require_finite
from fleetps.worker.named_tables import make_spec
from fleetps.worker.table import Table


class StockTable(Table):
    """Ids are row numbers. The weight is the placeholder, and holds the rows as last copied."""

    def __init__(self, key: str, label: str, weight: nn.Parameter) -> None:
        super().__init__(key, make_spec(key, weight.shape[1], "uniform", 0, 0), weight)
        self.label = label
        self.size = len(weight)
        self._checksum: int | None = None
        self._stamp: tuple[int, int] | None = None

    def upload(self, column: int = 0, values: Tensor | None = None) -> None:
        """Sends a whole column to the servers; by default, the weight."""
        source = self.placeholder.detach() if values is None else values
        require_finite(source, self.label)
        self.write(torch.arange(self.size), column, source)
        if values is None:
            self._record()

    def download(self) -> bool:
        """Copies the servers' rows into the weight, and returns whether that changed it."""
        self._stamp = None
        self.check_unedited()
        before = self._checksum or self._sum()
        self._checksum = None  # A download that fails half way is not an edit.
        self.read(torch.arange(self.size), 0, self.placeholder.data)
        self._record()
        return self._checksum != before

    def check_unedited(self) -> None:
        """Raises if the weight was changed here: that would never reach the servers.

        A change through `.data` leaves no mark, so only the full check finds it, which runs at the
        first lookup after a copy and before the next copy.
        """
        weight = self.placeholder
        stamp = weight._version, weight.data_ptr()
        if stamp == self._stamp:
            return
        is_plain = weight.is_cpu and weight.dtype is torch.float32
        if not is_plain or self._checksum not in (None, self._sum()):
            raise FleetError(
                f"{self.label} was edited, moved or cast after distributed_optimizer, but it is "
                "only a copy of rows that live on the servers. Do that before wrapping, or set "
                "all its rows with load_state_dict()."
            )
        self._stamp = stamp

    def _record(self) -> None:
        self._checksum, self._stamp = self._sum(), None

    def _sum(self) -> int:
        return zlib.crc32(self.placeholder.detach().contiguous().numpy().data)
