"""The table behind a stock embedding. Its weight is a copy of the rows, fetched when it is read."""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor, nn

from fleetps import _native, ops
from fleetps.dense.flat import require_finite
from fleetps.embedding import lookup
from fleetps.embedding.gradient import RowGradient
from fleetps.embedding.source import RowSource, TrainedRows, Versions
from fleetps.embedding.table import Table, as_ids
from fleetps.errors import FleetError
from fleetps.ops import transfer
from fleetps.ops.ids import Span
from fleetps.util import signals
from fleetps.util.torch_compat import version_of, without_subclasses

log = logging.getLogger(__name__)

_NO_IDS = torch.empty(0, dtype=torch.int64, device="cpu")


class StockTable(Table):
    """Ids are row numbers, and the weight is the placeholder.

    A step makes the copy stale, and `fleetps.embedding.weight` has it refreshed before any read. A
    hash of each row shows which ones a script has edited. Those go to the servers with the next
    step, and until then lookups read the copy.
    """

    source: TrainedRows

    def __init__(
        self, key: str, label: str, source: TrainedRows, weight: nn.Parameter, is_sparse: bool
    ) -> None:
        super().__init__(key, label, source, weight)
        self.size, self.is_sparse = len(weight), is_sparse
        self.gradient = RowGradient(weight, label, source, self.size, is_sparse)
        self._form = weight.dtype, weight.device, weight.shape
        self._hashes = _NO_IDS  # Of each row, as it was last fetched or sent.
        self._versions: Versions | None = None  # The source's, when the copy was last refreshed.
        self._steps_behind = 0  # A barrier or a load counts as several.
        self.is_shared = False  # Whether other workers change the rows that lookups get.
        self.defers_loads = False  # In sync mode, others may still read the rows from before one.
        self._evaluations = -1  # `Table.evaluations`, when the copy was last refreshed.
        self._reads_in_a_row = 0
        self._was_read = False  # Since the last step, and by a call that fleetps saw.
        self._steps_since_access = 2  # Since the script last took `.weight` from the module.
        self._was_access_hidden = False  # Whether the next lookup or step came before its use.
        self._edited: Tensor | None = _NO_IDS  # None means that the hashes must be compared.
        self._stamp = 0, 0  # The weight's version and address, when it was last accounted for.
        self._lock = threading.RLock()

    @property
    def is_on_host(self) -> bool:
        return self._form[1].type == "cpu"

    def every_id(self) -> Tensor:
        return torch.arange(self.size, device="cpu")

    # Lookups. They take their arguments as `F.embedding` and `F.embedding_bag` do.

    def embed(
        self,
        input: Tensor,
        padding: int | None,
        max_norm: float | None,
        norm_type: float,
        stock: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`stock` is torch's own lookup, which is called only for its error about a bad id."""
        with without_subclasses():
            ids = self._checked_ids(input, stock)
            located = self._source_for(ids, max_norm, norm_type).fetch(ids, False)
            return lookup.embed(self, located, ids, padding, reads_padding=True)

    def embed_bags(
        self,
        input: Tensor,
        bags: lookup.Bags,
        max_norm: float | None,
        norm_type: float,
        stock: Callable[[Tensor], Tensor],
    ) -> Tensor:
        with without_subclasses():
            ids = self._checked_ids(input, stock)
            source = self._source_for(ids, max_norm, norm_type)
            return lookup.embed_bags(self, source, ids, bags, unknown_as_zeros=False)

    # The copy.

    @property
    def has_edits(self) -> bool:
        with self._lock, without_subclasses():
            return len(self._edits()) > 0

    def expire(self, is_step: bool = False) -> None:
        """Notes that the source's rows may have changed."""
        self._steps_behind += 1 if is_step else 2

    def note_read(self) -> None:
        self._was_read, self.is_access_open = True, False
        self.refresh()

    def note_access(self, is_evaluating: bool) -> None:
        """The script has taken `.weight` from the module, perhaps for a call that torch hides.

        `torch.tensor` and TorchScript are such calls. Only a training loop that takes it at each
        step, and was seen to use it the last time, has the refresh left to that use. It most often
        wants the shape or the device, which must cost nothing.
        """
        is_routine = self._steps_since_access <= 1 and not self._was_access_hidden
        self._steps_since_access, self._was_access_hidden, self.is_access_open = 0, False, True
        if is_evaluating or not is_routine:
            self.refresh()

    def after_step(self) -> None:
        """A gradient from a read that torch hid shows that the next step will read it too."""
        is_hidden = self.gradient.is_from_a_read and not self._was_read
        if is_hidden and self._steps_behind > 1:
            log.warning(
                "one step read old rows of %s, through TorchScript or another call that fleetps "
                "cannot see. Pass such a call weight[:], and not the weight itself.", self.label,
            )  # fmt: skip
        self.gradient.is_from_a_read = self._was_read = False
        self._steps_since_access += 1
        self._was_access_hidden |= self.is_access_open
        if is_hidden:
            self.refresh()

    def note_edit(self) -> None:
        """Notes that the copy, which was just refreshed, may have been changed."""
        self._edited, self._stamp = None, self._current_stamp()

    def note_load(self) -> None:
        """Sends every row, or has every row count as edited."""
        if not self.defers_loads:
            self.upload()
            return
        with self._lock, without_subclasses():
            require_finite(self._weight(), self.label)
            self._hashes = ~_hash(self._weight())
            self.note_edit()

    def refresh(self) -> None:
        """Fetches the rows that have changed since the last time. Unsent edits put that off.

        An evaluation's lookups get other workers' updates, and the copy must be no older.
        """
        evaluations = self.evaluations[0]
        is_evaluated = self.is_shared and evaluations != self._evaluations
        is_evaluated = is_evaluated and self._edited is _NO_IDS and not torch.is_grad_enabled()
        if not (self._steps_behind or is_evaluated):
            return
        # A signal handler may read the weight too, so it waits until the counts are right.
        with signals.operation, self._lock, without_subclasses():
            behind = self._steps_behind
            if len(self._edits()):
                return
            self._fetch()
            self._steps_behind, self._evaluations = self._steps_behind - behind, evaluations
            self._reads_in_a_row = self._reads_in_a_row + 1 if behind == 1 else 0
        if self._reads_in_a_row == 3:
            self.gradient.warn_of_cost(
                "its .weight is read after every step, which waits for the step and fetches the "
                "rows that changed",
                "Look rows up through the module, or read the weight less often.",
            )

    def verify(self) -> None:
        """Refreshes, after a search for edits that left no trace, as those through NumPy do."""
        with self._lock, without_subclasses():
            self._stamp = 0, 0
            self.refresh()
            self._edits()

    def send_edits(self, is_deferred: bool = False) -> bool:
        """Returns whether there were any."""
        if self._edited is _NO_IDS:  # One that left no trace is found by the next lookup or read.
            return False
        with self._lock, without_subclasses():
            self._check_form()
            if not len(ids := self._edits()):
                return False
            rows = self._weight().index_select(0, transfer.to_device(ids, self._form[1]))
            if not rows.isfinite().all():
                require_finite(self._weight(), f"after an edit, {self.label}")
            self.source.edit(ids, transfer.to_host(rows.float()), is_deferred)
            self._hashes[ids], self._edited = _hash(rows), _NO_IDS
            return True

    def upload(self, column: int = 0, values: Tensor | None = None) -> None:
        """Sends a whole column to the servers. By default that is the weight."""
        with self._lock, without_subclasses():
            sent = self._weight() if values is None else values
            require_finite(sent, self.label)
            self.source.write(self.every_id(), column, sent.to("cpu", torch.float32))
            if values is None:
                self._hashes, self._edited, self._steps_behind = _hash(sent), _NO_IDS, 0
                self._stamp = self._current_stamp()

    def download(self) -> bool:
        """Copies all of the servers' rows into the weight, and returns whether that changed it."""
        with self._lock, without_subclasses():
            before = _hash(self._weight())
            self.source.adopt(self.every_id())
            self._hashes = before.clone()
            self.discard_edits()
            return not torch.equal(self._hashes, before)

    def discard_edits(self) -> None:
        with self._lock, without_subclasses():
            self._versions = None
            self._fetch()
            self._edited, self._steps_behind, self._stamp = _NO_IDS, 0, self._current_stamp()

    def read_column(self, column: int, device: torch.device | str) -> Tensor:
        values = torch.empty(self.size, self.dim, dtype=torch.float32, device=device)
        self.source.read(self.every_id(), column, values)
        return values

    def _weight(self) -> Tensor:
        """Writes to this leave the weight's version as it is, so that they are no edit."""
        return self.placeholder.data

    def _current_stamp(self) -> tuple[int, int]:
        return version_of(self.placeholder), self.placeholder.data_ptr()

    def _has_its_form(self) -> bool:
        weight = self.placeholder
        return (weight.dtype, weight.device, weight.shape) == self._form

    def _check_form(self) -> None:
        if not self._has_its_form():
            weight, (dtype, device, shape) = self.placeholder, self._form
            raise FleetError(
                f"{self.label} became {weight.dtype} {list(weight.shape)} on {weight.device} after "
                f"distributed_optimizer. Keep it {dtype} {list(shape)} on {device}: move, cast or "
                "resize the model before wrapping."
            )

    def _edits(self) -> Tensor:
        """Returns the ids of the rows that differ from what was last fetched or sent."""
        stamp = self._current_stamp()
        if self._edited is not None and stamp == self._stamp:
            return self._edited
        if not self._has_its_form():
            return _NO_IDS
        is_unseen = self._edited is _NO_IDS
        edited = (_hash(self._weight()) != self._hashes).nonzero()[:, 0]
        if len(edited) and is_unseen and self._steps_behind:
            self._undo_blind_edit()
        self._edited, self._stamp = edited if len(edited) else _NO_IDS, stamp
        return self._edited

    def _undo_blind_edit(self) -> NoReturn:
        self.discard_edits()
        raise FleetError(
            f"{self.label} was edited through a NumPy array, or a tensor from before wrapping, "
            "that did not have the trained rows. It has those again now. Edit the module's .weight "
            "itself."
        )

    def _fetch(self) -> None:
        weight, versions = self._weight(), list(self._versions or ())
        with signals.operation:
            for ids, rows in self.source.read_changed(versions):
                rows = rows.to(weight.dtype)
                with signals.critical:  # A row without its hash would look edited.
                    at = transfer.to_device(ids, weight.device)
                    weight.index_copy_(0, at, transfer.to_device(rows, weight.device))
                    self._hashes[ids] = _hash(rows)
        self._versions = versions

    def _source_for(self, ids: Tensor, max_norm: float | None, norm_type: float) -> RowSource:
        self._was_access_hidden |= self.is_access_open
        if self._edited is not _NO_IDS or self._current_stamp() != self._stamp:
            with self._lock:
                self._check_form()
                if len(self._edits()):
                    if max_norm is not None:
                        at = transfer.to_device(ids, self._form[1])
                        torch.embedding_renorm_(self._weight(), at, max_norm, norm_type)
                        self._edited = None
                    return _EditedRows(self._weight(), self.source)
        if max_norm is not None:
            self.gradient.warn_of_cost(
                "with max_norm, each lookup first waits for the servers to rescale its rows",
                "Normalise the looked-up rows instead.",
            )
            self.source.renorm(ids, max_norm, norm_type)
            self.expire()
        return self.source

    def _checked_ids(self, input: Tensor, stock: Callable[[Tensor], Tensor]) -> Tensor:
        ids = as_ids(input, self.label)
        if not ops.are_below(ids, self.size):
            low, high = map(int, ids.aminmax())
            detail = (
                f"id {low if low < 0 else high} is outside the {self.size} rows of {self.label}"
            )
            try:
                if input.is_cpu and self.placeholder.is_cpu:  # A GPU would assert, and be lost.
                    stock(ids)
            except (IndexError, RuntimeError) as error:  # Which one depends on the module.
                raise type(error)(f"{error}: {detail}") from None
            raise IndexError(detail)
        return ids


class _EditedRows(RowSource):
    """The weight itself, for lookups between an edit and the step that sends it."""

    def __init__(self, weight: Tensor, source: RowSource) -> None:
        super().__init__(source.dim)
        self._weight, self._source = weight, source

    @property
    def span(self) -> Span:
        return self._source.span

    def read(self, ids: Tensor, column: int, out: Tensor) -> None:
        out.copy_(self._weight.index_select(0, transfer.to_device(ids, self._weight.device)))

    def write(self, ids: Tensor, column: int, values: Tensor) -> None:
        self._source.write(ids, column, values)

    def num_rows(self) -> int:
        return len(self._weight)

    def scan(self, max_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self._source.scan(max_rows)


def _hash(rows: Tensor) -> Tensor:
    as_bytes = transfer.to_host(rows.contiguous()).view(torch.uint8)
    return torch.from_numpy(_native.hash_rows(as_bytes.numpy()))
