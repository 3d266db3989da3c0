"""The base of the modules whose tables have a name, wherever their rows come from."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fleetps import ops
from fleetps.dense import loads
from fleetps.embedding.table import Table, as_ids, name_id
from fleetps.errors import ConfigurationError, FleetError, TableReplacedError
from fleetps.util.torch_compat import is_transforming, own_parameters, version_of

log = logging.getLogger(__name__)

_STEP = "fleetps_step"  # A `state_dict()` has it in its metadata, to say when it was taken.
_SCAN_TRIES = 20


class TableModule(nn.Module):
    name: str
    embedding_dim: int
    padding_idx: int | None

    # A copy of a module has the table's step at the time of copying, unless it is trained itself.
    _copied_at: int | None = None

    def _use(self, table: Table) -> None:
        self._table, self.placeholder = table, table.placeholder

    def note_trained(self) -> None:
        self._copied_at = None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        loads.refresh_for(destination, [self._table])
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})[_STEP] = self._table.step()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        table, (state, prefix, metadata) = self._table, args[:3]
        super()._load_from_state_dict(*args, **kwargs)
        self.placeholder = table.placeholder  # `assign=True` would have replaced it.
        table.version = version_of(table.placeholder)
        if prefix + "placeholder" not in state:
            return
        table.expects_rows |= metadata.get(_STEP) != 0
        if table.step() not in (0, metadata.get(_STEP)):
            self._warn_of_mix("load_state_dict() brought back")
        elif self._copied_at is not None:
            self._copied_at = table.step()

    def _warn_of_mix(self, cause: str) -> None:
        if not self._table.has_warned_of_mix:
            self._table.has_warned_of_mix = True
            log.warning(
                "%s dense weights of another time, but %s has only its latest rows, which no copy "
                "of a model holds. To keep a whole model and return to it, use "
                "fleet.save_persistables() and fleet.load_model().", cause, self._table.label,
            )  # fmt: skip

    def _warn_if_empty(self) -> None:
        """This waits for the first lookup, since a script may load the rows after the weights."""
        table = self._table
        table.expects_rows = False
        if not (table.step() or table.has_warned_of_mix or table.source.num_rows()):
            table.has_warned_of_mix = True
            log.warning(
                "the model was given saved weights, but %s is empty: no state_dict() or pickle of "
                "a model holds its rows. Save with fleet.save_persistables(), and load with "
                "fleet.load_model().", table.label,
            )  # fmt: skip

    def __prepare_scriptable__(self) -> NoReturn:
        raise self._transform_error()

    def _transform_error(self) -> FleetError:
        return FleetError(
            f"{self._table.label} has its rows on the servers, so it cannot run under torch.func, "
            "torch.fx, torch.export or TorchScript. Look the rows up first, and transform the rest "
            "of the model. torch.export takes all of a model from fleetps.load_inference_model()."
        )

    def _refuse_proxy(self, input: object) -> None:
        if isinstance(input, Proxy):
            raise self._transform_error()

    def _source(self) -> tuple[Table, bool]:
        """Returns the table, and whether an unknown id reads as zeros."""
        table, placeholder = self._table, self._table.placeholder
        if (held := own_parameters(self)["placeholder"]) is not placeholder and held is not None:
            if (held.dtype, held.device) == (placeholder.dtype, placeholder.device):
                raise self._transform_error()  # Only a cast or a move replaces it otherwise.
        elif is_transforming() or torch.jit.is_tracing():
            raise self._transform_error()
        if table.expects_rows:
            self._warn_if_empty()
        if table.version != (version := version_of(placeholder)):
            table.version = version
            if table.step():
                self._warn_of_mix("averaging or overwriting the parameters gave")
        if self._copied_at is not None and self._copied_at != table.step():
            self._warn_of_mix("a copy of the model has")
        if held is not placeholder or placeholder.dtype not in ops.FLOATS:
            raise ConfigurationError(
                f"the module of {self._table.label} was moved or cast to {self.placeholder.dtype} "
                f"on {self.placeholder.device}. Keep it float32, float16 or bfloat16, on the CPU "
                "or CUDA."
            )
        return table, not self.training

    @property
    def _padding(self) -> int | None:
        return None if self.padding_idx is None else (int(self.padding_idx) + 2**63) % 2**64 - 2**63

    def num_rows(self) -> int:
        """How many rows the servers store: one for each id that was pushed or assigned."""
        return self._table.source.num_rows()

    def contains(self, ids: Tensor) -> Tensor:
        """Which ids have a stored row, as a bool tensor of their shape and on their device."""
        on_host = as_ids(ids, self._table.label)
        return self._table.source.contains(on_host.reshape(-1)).view(ids.shape).to(ids.device)

    def export(self) -> tuple[Tensor, Tensor]:
        """Every stored id, as int64 in rising order, and its row as float32, on the CPU."""
        nothing = torch.empty(0, dtype=torch.int64, device="cpu"), self._table.source.new_rows(0)
        ids, rows = zip(nothing, *self._all_pieces(), strict=True)
        ordered, order = torch.cat(ids).sort(stable=True)
        # An id comes twice if its row has moved on the server meanwhile.
        distinct, counts = ordered.unique_consecutive(return_counts=True)
        return distinct, torch.cat(rows)[order[counts.cumsum(0) - 1]]

    def _all_pieces(self) -> list[tuple[Tensor, Tensor]]:
        """A failover or a move gives the rows other numbers, so then it starts again."""
        for _ in range(_SCAN_TRIES - 1):
            with contextlib.suppress(TableReplacedError):
                return list(self.export_pieces())
        return list(self.export_pieces())

    def export_pieces(self, max_rows: int = 100_000) -> Iterator[tuple[Tensor, Tensor]]:
        """As `export`, in no order and at most `max_rows` at a time, for a large table."""
        if max_rows < 1:
            raise ConfigurationError(f"max_rows is {max_rows}. Ask for at least 1.")
        return self._table.source.scan(max_rows)

    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Sets the rows of distinct `ids`, creating them if need be. Optimizer state stays."""
        table = self._table
        ids, rows = (
            as_ids(ids, table.label),
            torch.as_tensor(rows).detach().to("cpu", torch.float32),
        )
        if rows.shape != (*ids.shape, table.dim):
            raise ConfigurationError(
                f"{table.label} is assigned rows of shape {list(rows.shape)}, but these ids need "
                f"{[*ids.shape, table.dim]}."
            )
        ids, rows = ids.reshape(-1), rows.reshape(-1, table.dim)
        if (bad := ops.first_nonfinite(rows)) is not None:
            raise FleetError(
                f"the row for {name_id(int(ids[bad // table.dim]))} of {table.label} is not "
                "finite. Nothing was assigned. Mend that row or leave it out."
            )
        if len((unique := ops.Unique(ids)).ids) < len(ids):
            twice = int(unique.ids[unique.positions.bincount().argmax()])
            raise ConfigurationError(
                f"{name_id(twice)} of {table.label} is given more than once. Nothing was "
                "assigned. Pass each id once."
            )
        table.source.write(ids, 0, rows)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, {self.embedding_dim}{padding}{self._table.source.describe_use()}"


def table_modules(model: nn.Module) -> list[TableModule]:
    return [module for module in model.modules() if isinstance(module, TableModule)]
