"""The parameter that optimizers hold in a table's stead. Its `.grad` is the table's gradient."""

import copy
import weakref
from typing import Any, NoReturn

from torch import Tensor, nn

from fleetps.embedding.table import Table
from fleetps.errors import FleetError
from fleetps.util.torch_compat import (
    alias_grad,
    is_called_to_make_a_parameter,
    is_read_for_a_fake_tensor,
    without_subclasses,
)


class TableParameter(nn.Parameter):
    """A parameter takes this class in place, so the model and its optimizer keep their object."""

    # The table holds the parameter's autograd node, and a cycle through that is never collected.
    _fleetps_table: "weakref.ref[Table]"

    @property
    def grad(self) -> Tensor | None:
        if (table := self._fleetps_table()) is None or table.placeholder is not self:
            return super().grad
        table.is_access_open = False
        is_shown = table.gradient.is_shown and not is_read_for_a_fake_tensor()
        return table.gradient.get() if is_shown else None

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if (table := self._fleetps_table()) is None or table.placeholder is not self:
            Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]
        else:
            table.gradient.set(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def detach(self) -> Tensor:
        """`nn.Parameter(weight)` makes another parameter, with a gradient of its own."""
        detached = super().detach()
        if is_called_to_make_a_parameter():
            vars(detached)["_fleetps_table"], detached.__class__ = self._fleetps_table, type(self)
        return detached

    def _ordinary(self) -> nn.Parameter:
        """Returns a stock parameter over the same memory. Copies and pickles are made of that."""
        with without_subclasses():
            parameter = nn.Parameter(Tensor.detach(self), self.requires_grad)
        vars(parameter).update(vars(self))
        del vars(parameter)["_fleetps_table"]
        return parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._ordinary(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())


alias_grad(TableParameter)


class EmptyParameter(TableParameter):
    """That of a `SparseEmbedding`, whose rows are on the servers alone."""

    @property
    def data(self) -> Tensor:
        """Unlike torch's, it shares the version counter, by which the table notices an edit."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def register_hook(self, hook: Any) -> NoReturn:
        table = self._fleetps_table()
        raise FleetError(
            f"a hook cannot be given the gradient of {table and table.label}, which is no tensor "
            "of its parameter's shape. Register it on the looked-up rows, or use "
            "register_post_accumulate_grad_hook and read .grad."
        )


def attach(table: Table, kind: type[TableParameter]) -> None:
    """The table takes over the gradient that the parameter has so far."""
    parameter = table.placeholder
    gradient, parameter.grad = parameter.grad, None
    table.gradient.adopt(gradient)
    vars(parameter)["_fleetps_table"] = weakref.ref(table)
    parameter.__class__ = kind


def detach(table: Table) -> None:
    parameter = table.placeholder
    parameter.__class__ = nn.Parameter
    del vars(parameter)["_fleetps_table"]
    if (gradient := table.gradient.release()) is not None:
        parameter.grad = gradient.to(parameter)
