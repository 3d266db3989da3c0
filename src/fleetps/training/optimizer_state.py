"""Makes `optimizer.state` the servers' state: a read fetches it, and an edit or a reset counts.

The state has torch's own format. That of a `SparseEmbedding` stays on the servers, as its rows do,
so it can only be reset. In geo mode the inner optimizer keeps the dense state as usual.
"""

import copy
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from fleetps.dense.flat import flatten, require_finite
from fleetps.dense.group import DenseGroup
from fleetps.embedding.source import TrainedRows
from fleetps.embedding.stock import StockTable
from fleetps.embedding.table import Table
from fleetps.errors import FleetError
from fleetps.training.plan import Plan
from fleetps.training.rules import Group

log = logging.getLogger(__name__)

State = dict[str, Any]  # One parameter's.


class _Holder(NamedTuple):
    """A table that keeps state for the optimizer."""

    table: DenseGroup | Table
    group: Group
    parameters: list[nn.Parameter]

    @property
    def is_named(self) -> bool:
        return not isinstance(self.table, DenseGroup | StockTable)

    @property
    def counter(self) -> DenseGroup | TrainedRows:
        table = self.table
        return table if isinstance(table, DenseGroup) else table.source  # type: ignore[return-value]


class _NamedState(dict[str, Any]):
    """A `SparseEmbedding`'s state as a script sees it. It has the step count alone."""

    label = "a SparseEmbedding"

    def __missing__(self, name: str) -> NoReturn:
        raise _out_of_reach(self.label, name)


def _fetching(method: str, takes_key: bool) -> Callable[..., Any]:
    """Wraps a method of `dict`, so that what it needs has been fetched before it runs."""

    def call(self: "ServerState", *args: Any, **kwargs: Any) -> Any:
        self.fetch(*args[:takes_key])
        return getattr(defaultdict, method)(self, *args, **kwargs)

    return call


class ServerState(defaultdict[Any, State]):
    """A table's entries are fetched at their first use after a step, and compared at the next."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(dict, plan.optimizer.state)
        self._plan, self.is_live = plan, True
        # This has a copy of each fetched table's entries as they came. None stands for any.
        self._fetched: dict[object, list[State] | None] = {}

    __getitem__, __setitem__, __delitem__, __contains__, get, pop, setdefault = (
        _fetching(name, True)
        for name in (
            "__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault",
        )
    )  # fmt: skip
    __iter__, __len__, __eq__, __repr__, keys, values, items, update, popitem = (
        _fetching(name, False)
        for name in (
            "__iter__", "__len__", "__eq__", "__repr__", "keys", "values", "items", "update",
            "popitem",
        )
    )  # fmt: skip

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def clear(self) -> None:
        self.replace({})

    def replace(self, entries: dict[Any, State], keeps_named: bool = False) -> None:
        entries = dict(entries)
        super().clear()
        super().update(entries)
        for holder in self._holders():
            if not (holder.is_named and (keeps_named or entries.get(holder.parameters[0]))):
                self._fetched[holder.table] = None
            else:
                self._drop(holder)

    def fetch(self, parameter: object = None) -> None:
        """Fetches the entries of that parameter's table, or of all tables."""
        for holder in self._holders():
            is_wanted = parameter is None or any(p is parameter for p in holder.parameters)
            if is_wanted and holder.table not in self._fetched:
                states = _download(self._plan, holder)
                self._fetched[holder.table] = copy.deepcopy(states)
                pairs = zip(holder.parameters, states, strict=True)
                super().update((p, state) for p, state in pairs if state)

    def send_edits(self) -> None:
        """Sets on the servers what the script has changed, and forgets what was fetched."""
        optimizer = self._plan.optimizer
        if optimizer.state is not self:
            entries, optimizer.state = optimizer.state, self
            self.replace(entries)
        for holder in self._holders() if self._fetched else ():
            if holder.table in self._fetched:
                states = [dict.get(self, parameter) or {} for parameter in holder.parameters]
                if not _are_equal(states, self._fetched[holder.table]):
                    _upload(self._plan, holder, states)
                self._drop(holder)

    def upload_trained(self, new: Plan) -> None:
        """Takes the state that new groups had before wrapping to the servers."""
        for holder in _holders(new):
            states = [dict.get(self, parameter) or {} for parameter in holder.parameters]
            start = functools.partial(new.rule.initial_state, holder.group, "sum")
            is_set = any(_steps(s) or ("sum" in s and (s["sum"] != start()).any()) for s in states)
            if is_set and not holder.is_named:
                _upload(new, holder, states)

    def forget(self, plan: Plan | None = None) -> None:
        for holder in _holders(plan or self._plan):
            self._drop(holder)

    def _holders(self) -> Iterator[_Holder]:
        return _holders(self._plan) if self.is_live else iter(())

    def _drop(self, holder: _Holder) -> None:
        self._fetched.pop(holder.table, None)
        for parameter in holder.parameters:
            super().pop(parameter, None)


def keep_on_servers(plan: Plan) -> ServerState:
    """Hooks the inner optimizer, so that its own `state` and `state_dict` calls work too."""
    optimizer, state = plan.optimizer, ServerState(plan)
    optimizer.state = state

    def before_save(_: object) -> None:
        if not state.is_live:
            raise FleetError(
                f"the state of {plan.key} went with its servers' tables. Call state_dict() before "
                "fleet.stop_worker(), and before a fresh optimizer takes over."
            )
        state.send_edits()

    def after_save(_: object, saved: dict[str, Any]) -> None:
        named = [key for key, entry in saved["state"].items() if isinstance(entry, _NamedState)]
        for key in named:
            del saved["state"][key]
        state.forget()
        if left_out := [t.label for t in plan.tables if not isinstance(t, StockTable)]:
            log.warning(
                "state_dict() leaves out the optimizer state of %s, which stays on the servers. "
                "fleet.save_persistables() saves everything.",
                ", ".join(left_out),
            )

    def after_load(_: object) -> None:
        plan.router.client.check()
        loaded, optimizer.state = optimizer.state, state
        state.replace(loaded, keeps_named=True)
        state.send_edits()
        for table in plan.tables:
            if not isinstance(table, StockTable) and table.source.num_rows() == 0:
                log.warning(
                    "%s is empty, and no state_dict holds its rows. To resume, save with "
                    "fleet.save_persistables() and load with fleet.load_model().", table.label,
                )  # fmt: skip

    optimizer.register_state_dict_pre_hook(before_save, prepend=True)
    optimizer.register_state_dict_post_hook(after_save, prepend=True)
    optimizer.register_load_state_dict_post_hook(after_load)
    return state


def _holders(plan: Plan) -> Iterator[_Holder]:
    groups = plan.optimizer.param_groups
    for dense in [] if plan.steps_locally else plan.dense:
        yield _Holder(dense, groups[dense.group], dense.parameters)
    for table, number in plan.tables.items():
        yield _Holder(table, groups[number], [table.placeholder])


def _upload(plan: Plan, holder: _Holder, states: list[State]) -> None:
    table, counter = holder.table, holder.counter
    if isinstance(counter, TrainedRows) and not states[0]:
        counter.reset_state()
        return
    if not isinstance(table, DenseGroup | StockTable):
        raise _out_of_reach(table.label, next(iter(states[0])))
    for column, name in enumerate(plan.rule.state_names(holder.group), 1):
        values = [
            torch.zeros_like(parameter)
            if state.get(name) is None
            else state[name].to_dense().float() - plan.rule.initial_state(holder.group, name)
            for parameter, state in zip(holder.parameters, states, strict=True)
        ]
        for value in values:
            require_finite(value, f"the {name!r} state of {table.key}")
        if isinstance(table, DenseGroup):
            table.write(column, table.all, flatten(values))
        else:
            table.upload(column, values[0][:, : plan.rule.state_width(table.dim)])
    counter.set_steps([_steps(state) for state in states])


def _download(plan: Plan, holder: _Holder) -> list[State]:
    rule, table, steps = plan.rule, holder.table, holder.counter.steps()
    names, states = rule.state_names(holder.group), [State() for _ in steps]
    if not isinstance(table, DenseGroup | StockTable):
        named = _NamedState({"step": steps[0]} if steps[0] and names else {})
        named.label = table.label
        return [named]
    for column, name in enumerate(names, 1):
        if isinstance(table, DenseGroup):
            values = table.unflatten(table.read(column))
        else:
            rows = table.read_column(column, table.placeholder.device)
            values = [rows[:, : rule.state_width(table.dim)]]
        for state, step, value in zip(states, steps, values, strict=True):
            if step == 0 and rule.name != "Adagrad":  # Adagrad alone has state from the start.
                continue
            if rule.name != "SGD":
                state["step"] = step if rule.name == "SparseAdam" else torch.tensor(float(step))
            state[name] = value + plan.rule.initial_state(holder.group, name)
    return states


def _are_equal(states: list[State], fetched: list[State] | None) -> bool:
    return fetched is not None and all(
        now.keys() == before.keys()
        and all(
            now[name] is not None
            and torch.equal(torch.as_tensor(now[name]), torch.as_tensor(value))
            for name, value in before.items()
        )
        for now, before in zip(states, fetched, strict=True)
    )


def _out_of_reach(label: str, name: str) -> FleetError:
    return FleetError(
        f"the {name!r} state of {label} stays on the servers, and cannot be read or set. Deleting "
        "its entry in optimizer.state resets it, and fleet.save_persistables() saves it."
    )


def _steps(state: State) -> int:
    return int(state.get("step", state.get("momentum_buffer") is not None))
