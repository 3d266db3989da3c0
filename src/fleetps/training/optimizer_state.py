"""Makes `optimizer.state` the servers' state: a read fetches it, and an edit or a reset counts.

The state has torch's own format. That of a `SparseEmbedding` stays on the servers, as its rows do,
so it can only be reset. In geo mode the inner optimizer keeps the dense state as usual.
"""

import copy
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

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
_Dict = TypeVar("_Dict", bound=type)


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


_BY_KEY = "__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault"
_WHOLE = "__iter__", "__len__", "__eq__", "__repr__", "keys", "values", "items", "update", "popitem"


def _fetching_first(kind: _Dict) -> _Dict:
    """Has the methods of a subclass of `dict` call its `fetch`, with their key if they have one."""

    def wrapped(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.fetch(*args[: name in _BY_KEY])
            return getattr(dict, name)(self, *args, **kwargs)

        return method

    for name in (*_BY_KEY, *_WHOLE):
        setattr(kind, name, wrapped(name))
    return kind


@_fetching_first
class _Entry(dict[str, Any]):
    """One parameter's state. A script may keep it across steps, and add names of its own."""

    def __init__(self, owner: "ServerState", parameter: nn.Parameter, named: str | None) -> None:
        self._owner, self._parameter = owner, parameter
        self._named = named  # The label of a `SparseEmbedding`, which shows only its step count.

    def fetch(self, name: str | None = None) -> None:
        self._owner.fetch(self._parameter)

    def clear(self) -> None:
        self.fetch()
        super().clear()

    def copy(self) -> State:
        return dict(self.items())

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __missing__(self, name: str) -> NoReturn:
        raise _out_of_reach(self._named, name) if self._named else KeyError(name)


@_fetching_first
class ServerState(defaultdict[Any, State]):
    """A table's state is fetched at its first use after a step, and compared at the next step."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(dict, plan.optimizer.state)
        self._plan, self.is_live = plan, True
        # This has a copy of each fetched table's state as it came. None stands for any.
        self._fetched: dict[object, list[State] | None] = {}
        self.was_edited = False  # Whether a script has changed values that it read, and no reset.

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def clear(self) -> None:
        self.replace({})

    def replace(self, entries: dict[Any, State], keeps_named: bool = False) -> None:
        entries = {key: dict(entry.items()) for key, entry in entries.items()}
        super().clear()
        super().update(entries)
        for holder in self._holders():
            if holder.is_named and (keeps_named or entries.get(holder.parameters[0])):
                self._drop(holder)
            else:
                self._fetched[holder.table] = None

    def fetch(self, parameter: object = None) -> None:
        """Fetches the state of that parameter's table, or of all tables."""
        for holder in self._holders():
            is_wanted = parameter is None or any(p is parameter for p in holder.parameters)
            if not is_wanted or holder.table in self._fetched:
                continue
            states = _download(self._plan, holder)
            self._fetched[holder.table] = copy.deepcopy(states)
            named = holder.table.label if holder.is_named else None
            for each, state in zip(holder.parameters, states, strict=True):
                entry = super().setdefault(each, _Entry(self, each, named))  # type: ignore[arg-type]
                dict.update(entry, state)
                if not dict.__len__(entry):
                    super().pop(each)

    def send_edits(self) -> None:
        """Sets on the servers what the script has changed, and forgets what was fetched."""
        optimizer = self._plan.optimizer
        if optimizer.state is not self:
            entries, optimizer.state = optimizer.state, self
            self.replace(entries)
        for holder in self._holders() if self._fetched else ():
            if holder.table in self._fetched:
                if not _are_equal(states := self._held(holder), self._fetched[holder.table]):
                    _upload(self._plan, holder, states)
                    self.was_edited |= _is_edit(states, self._fetched[holder.table])
                self._drop(holder)

    def upload_trained(self, new: Plan) -> None:
        """Takes the state that new groups had before wrapping to the servers."""
        for holder in _holders(new):
            states = self._held(holder)
            start = functools.partial(new.rule.initial_state, holder.group, "sum")
            is_set = any(_steps(s) or ("sum" in s and (s["sum"] != start()).any()) for s in states)
            if is_set and not holder.is_named:
                _upload(new, holder, states)

    def forget(self, plan: Plan | None = None) -> None:
        for holder in _holders(plan or self._plan):
            self._drop(holder)

    def _holders(self) -> Iterator[_Holder]:
        return _holders(self._plan) if self.is_live else iter(())

    def _names(self) -> set[str]:
        return {"step", *(name for name, _ in self._plan.rule.state)}

    def _held(self, holder: _Holder) -> list[State]:
        """The rule's own part of each entry, as it stands."""
        entries, names = (dict.get(self, p, {}) for p in holder.parameters), self._names()
        return [{n: v for n, v in dict.items(entry) if n in names} for entry in entries]

    def _drop(self, holder: _Holder) -> None:
        self._fetched.pop(holder.table, None)
        for parameter in holder.parameters:
            if (entry := dict.get(self, parameter)) is not None:
                for name in self._names():
                    dict.pop(entry, name, None)
                if type(entry) is dict and not entry:
                    super().pop(parameter)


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
        named = {id(dict.get(state, h.parameters[0])) for h in _holders(plan) if h.is_named}
        saved["state"] = {k: v.copy() for k, v in saved["state"].items() if id(v) not in named}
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
        return [{"step": steps[0]} if steps[0] and names else {}]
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


def _is_edit(states: list[State], fetched: list[State] | None) -> bool:
    """Whether a value has changed to other than zeros, which any number of workers may set."""
    return any(
        now.get(name) is not None
        and bool(torch.as_tensor(now[name]).any())
        and not torch.equal(torch.as_tensor(now[name]), torch.as_tensor(value))
        for now, before in zip(states, fetched or (), strict=False)
        for name, value in before.items()
    )


def _out_of_reach(label: str, name: str) -> FleetError:
    return FleetError(
        f"the {name!r} state of {label} stays on the servers, and cannot be read or set. Deleting "
        "its entry in optimizer.state resets it, and fleet.save_persistables() saves it."
    )


def _steps(state: State) -> int:
    return int(state.get("step", state.get("momentum_buffer") is not None))
