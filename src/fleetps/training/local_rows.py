"""In geo mode, a stock sparse embedding's rows and their state, which train on the worker."""

import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fleetps import _native
from fleetps.embedding.source import RoutedIds, TrainedRows, Versions
from fleetps.protocol.messages import TableVersion, TrackChanges
from fleetps.protocol.specs import Floats, Ids
from fleetps.storage import sparse
from fleetps.training.remote_rows import RemoteRows


class LocalRows(TrainedRows):
    """The rows lie in a table of the servers' kind, so they follow the same lazy rules."""

    def __init__(self, remote: RemoteRows, size: int) -> None:
        super().__init__(remote.dim)
        self.remote = remote
        self._rows, self._lock = _native.SparseTable(self.dim), threading.RLock()
        self._epoch = self._edits = 0  # See `TableVersion`.
        self._is_touched = np.zeros(size, np.bool_)
        # The ids that were trained since the last exchange, with their rows as they were then.
        self._bases: list[tuple[Ids, Floats]] = []

    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        with self._lock:
            out.copy_(torch.from_numpy(self._rows.read(ids.numpy(), column, True)))

    def write(self, ids: Tensor, column: int, values: Tensor) -> None:
        """Weights are written whole, and go to the servers too. Optimizer state stays here."""
        if column == 0:
            self._track_changes()
            self.remote.write(ids, column, values)
            self._take_bases()
        self.set_rows(ids.numpy(), values.numpy(), column)

    def read_changed(self, versions: Versions) -> Iterator[tuple[Tensor, Tensor]]:
        now = TableVersion(str(self._epoch).encode(), self._rows.step, self._edits)
        since, first = versions[0] if versions else None, 0
        while True:
            with self._lock:
                piece = sparse.read_changed(self._rows, now, since, first, self.piece_rows)
            if len(piece.ids):
                yield torch.from_numpy(piece.ids), torch.from_numpy(piece.rows)
            if piece.next is None:
                break
            first = piece.next
        versions[:] = [now]

    def edit(self, ids: Tensor, rows: Tensor, is_deferred: bool) -> None:
        """An edit is one more local change, as it is for a dense parameter in geo mode."""
        self._touch(ids.numpy())
        self.set_rows(ids.numpy(), rows.numpy())

    def renorm(self, ids: Tensor, max_norm: float, norm_type: float) -> None:
        distinct = np.unique(ids.numpy())
        with self._lock:
            rows = self._rows.read(distinct, 0, True)
            over, scaled = sparse.renormed(rows, distinct, max_norm, norm_type)
            self._touch(over)
            self.set_rows(over, scaled)

    def reset_state(self) -> None:
        with self._lock:
            self._rows.reset_state()
            self._epoch += 1

    def adopt(self, ids: Tensor) -> None:
        self._track_changes()  # It comes first, so that no change falls between it and the copy.
        for piece in ids.split(self.piece_rows):
            self.remote.read(piece, 0, rows := self.new_rows(len(piece)))
            self.set_rows(piece.numpy(), rows.numpy())

    def num_rows(self) -> int:
        return self.remote.num_rows()

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self.remote.scan(max_rows)

    def steps(self) -> list[int]:
        return [self._rows.step]

    def set_steps(self, steps: list[int]) -> None:
        (self._rows.step,), self._epoch = steps, self._epoch + 1

    def set_rows(self, ids: Ids, rows: Floats, column: int = 0) -> None:
        with self._lock:
            self._rows.write(ids, column, rows)
            self._edits += 1

    def train(self, settings: _native.Settings, ids: Tensor, gradients: Tensor) -> int | None:
        """Returns an id whose update would have overflowed, if there is one."""
        self._touch(ids.numpy())
        with self._lock:
            return self._rows.push(settings, ids.numpy(), gradients.numpy())[0]

    def take_changes(self) -> tuple[RoutedIds, Tensor]:
        """How far the touched rows have moved. They go back, until the servers send new ones."""
        ids, bases = self._take_bases()
        with self._lock:
            changes = torch.from_numpy(self._rows.read(ids, 0, True)) - torch.from_numpy(bases)
            self.set_rows(ids, bases)
        return self.remote.route(torch.from_numpy(ids), changes)

    def _touch(self, ids: Ids) -> None:
        new = ids[~self._is_touched[ids]]
        self._is_touched[new] = True
        with self._lock:
            self._bases.append((new, self._rows.read(new, 0, True)))

    def _track_changes(self) -> None:
        self.remote.access.router.broadcast(TrackChanges(self.remote.key))

    def _take_bases(self) -> tuple[Ids, Floats]:
        nothing = np.empty(0, np.int64), np.empty((0, self.dim), np.float32)
        ids, bases = map(np.concatenate, zip(nothing, *self._bases, strict=True))
        self._is_touched[ids], self._bases = False, []
        return ids, bases
