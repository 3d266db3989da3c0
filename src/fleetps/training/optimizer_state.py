"""Moves optimizer state between the servers and `optimizer.state`, in torch's own format.

A `SparseEmbedding`'s state is left out, as its rows are left out of the model's `state_dict()`.
In geo mode the inner optimizer keeps the dense state, and each worker its stock tables'.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fleetps.dense.flat import flatten, require_finite
from fleetps.dense.group import DenseGroup
from fleetps.embedding.source import TrainedRows
from fleetps.embedding.stock import StockTable
from fleetps.training.plan import Plan
from fleetps.training.rules import Group

log = logging.getLogger(__name__)

_Holder = DenseGroup | StockTable


def keep_on_servers(plan: Plan) -> None:
    """Hooks the inner optimizer, so that its own `state_dict` calls work as the wrapper's do."""
    optimizer = plan.optimizer

    def after_load(_: object) -> None:
        _upload(plan)
        forget(plan)
        for table in plan.tables:
            if not isinstance(table, StockTable) and table.source.num_rows() == 0:
                log.warning(
                    "%s is empty, and no state_dict holds its rows. To resume, save with "
                    "fleet.save_persistables() and load with fleet.load_model().", table.label,
                )  # fmt: skip

    optimizer.register_state_dict_pre_hook(lambda _: _download(plan), prepend=True)
    optimizer.register_state_dict_post_hook(lambda *_: forget(plan))
    optimizer.register_load_state_dict_post_hook(after_load)


def forget(plan: Plan) -> None:
    """Drops the inner optimizer's state of what it does not step itself."""
    held = [p for *_, parameters in _holders(plan) for p in parameters]
    for parameter in (*held, *(table.placeholder for table in plan.tables)):
        plan.optimizer.state.pop(parameter, None)


def upload_if_trained(plan: Plan) -> None:
    if any(map(_steps, plan.optimizer.state.values())):
        _upload(plan)


def _upload(plan: Plan) -> None:
    for holder, group, parameters in _holders(plan):
        states = [plan.optimizer.state.get(parameter, {}) for parameter in parameters]
        for column, name in enumerate(plan.rule.state_names(group), 1):
            values = [
                torch.zeros_like(parameter)
                if state.get(name) is None
                else state[name].to_dense().float() - _base(group, name)
                for parameter, state in zip(parameters, states, strict=True)
            ]
            for value in values:
                require_finite(value, f"the {name!r} state of {holder.key}")
            if isinstance(holder, DenseGroup):
                holder.write(column, holder.all, flatten(values))
            else:
                holder.upload(column, values[0][:, : plan.rule.state_width(holder.dim)])
        _counter(holder).set_steps([_steps(state) for state in states])


def _download(plan: Plan) -> None:
    rule = plan.rule
    for holder, group, parameters in _holders(plan):
        steps = _counter(holder).steps()
        for column, name in enumerate(rule.state_names(group), 1):
            values = _read(holder, column)
            if isinstance(holder, StockTable):
                values = [values[0][:, : rule.state_width(holder.dim)]]
            for parameter, step, value in zip(parameters, steps, values, strict=True):
                if step == 0 and rule.name != "Adagrad":  # Adagrad alone has state from the start.
                    continue
                state = plan.optimizer.state[parameter]
                state[name] = value + _base(group, name)
                if rule.name != "SGD":
                    state["step"] = step if rule.name == "SparseAdam" else torch.tensor(float(step))
    if left_out := [t.label for t in plan.tables if not isinstance(t, StockTable)]:
        log.warning(
            "state_dict() leaves out the optimizer state of %s, which stays on the servers. "
            "fleet.save_persistables() saves everything.",
            ", ".join(left_out),
        )


def _holders(plan: Plan) -> Iterator[tuple[_Holder, Group, list[nn.Parameter]]]:
    """Yields each table that keeps state for the optimizer, with its group and its parameters."""
    groups = plan.optimizer.param_groups
    for dense in [] if plan.steps_locally else plan.dense:
        yield dense, groups[dense.group], dense.parameters
    for table, number in plan.tables.items():
        if isinstance(table, StockTable):
            yield table, groups[number], [table.placeholder]


def _read(holder: _Holder, column: int) -> list[Tensor]:
    if isinstance(holder, DenseGroup):
        return holder.unflatten(holder.read(column))
    return [holder.read_column(column, holder.placeholder.device)]


def _counter(holder: _Holder) -> DenseGroup | TrainedRows:
    return holder if isinstance(holder, DenseGroup) else holder.source


def _steps(state: dict[str, Any]) -> int:
    return int(state.get("step", state.get("momentum_buffer") is not None))


def _base(group: Group, name: str) -> float:
    """What torch's state starts from. On the servers all state starts from zero."""
    return float(group["initial_accumulator_value"]) if name == "sum" else 0.0
