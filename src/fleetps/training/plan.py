"""Sorts an optimizer's parameters into dense and sparse tables. Planning changes nothing."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
from torch import nn
from torch.optim import Optimizer

from fleetps import ops
from fleetps.client.router import Router
from fleetps.dense.flat import require_finite
from fleetps.dense.group import DenseGroup
from fleetps.embedding import rewrite
from fleetps.embedding.source import exported_error
from fleetps.embedding.stock import StockTable
from fleetps.embedding.table import Table
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.protocol.messages import Consistency, Declaration
from fleetps.protocol.specs import ParameterSpec, RuleSettings
from fleetps.training import discovery, named_tables
from fleetps.training.local_rows import LocalRows
from fleetps.training.remote_rows import Access, Reads, RemoteRows
from fleetps.training.rules import SERVER_RULES, Rule


class PlannedParameter(NamedTuple):
    spec: ParameterSpec
    parameter: nn.Parameter
    table: Table | None


@dataclass(eq=False)
class Plan:
    """The tables of a whole optimizer, or of the parameter groups that are being added to it."""

    key: str
    optimizer: Optimizer
    rule: Rule
    router: Router
    steps_locally: bool  # In geo mode, dense parameters and stock tables step on the worker.
    has_outdated_gradient: bool = False  # It is from before the servers' weights were adopted.
    entries: list[PlannedParameter] = field(default_factory=list, init=False)
    dense: list[DenseGroup] = field(default_factory=list, init=False)
    tables: dict[Table, int] = field(default_factory=dict, init=False)  # With each one's group.
    # This has the servers' side of each table, also of one that geo mode trains on the worker.
    remote_rows: dict[RemoteRows, Table] = field(default_factory=dict, init=False)
    rewrites: list[tuple[rewrite.Stock, StockTable]] = field(default_factory=list, init=False)
    modules: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet, init=False)

    @property
    def stock_tables(self) -> list[StockTable]:
        return [table for table in self.tables if isinstance(table, StockTable)]

    def parameters(self) -> Iterator[nn.Parameter]:
        return (entry.parameter for entry in self.entries)

    def is_on_host(self) -> bool:
        dense, tables = self.dense, self.tables
        return all(g.is_on_host for g in dense) and all(t.placeholder.is_cpu for t in tables)

    def settings(self) -> list[RuleSettings]:
        groups = enumerate(self.optimizer.param_groups)
        return [self.rule.settings(group, f"{self.key}, group {n}") for n, group in groups]

    def clear_gradients(self, tables_too: bool) -> None:
        for _, parameter, table in self.entries:
            if tables_too or table is None:
                parameter.grad = None

    def extend(self, new: "Plan") -> None:
        self.entries += new.entries
        self.dense += new.dense
        self.tables |= new.tables
        self.remote_rows |= new.remote_rows
        self.rewrites += new.rewrites
        self.modules |= new.modules

    def declaration(self, optimizer: str, consistency: Consistency) -> Declaration:
        groups, rule, sparse = self.optimizer.param_groups, self.rule, {}
        for remote, table in self.remote_rows.items():
            group = groups[self.tables[table]]
            state_floats = rule.state_floats(group, table.dim) if table.source is remote else 0
            spec = msgspec.structs.replace(remote.spec, rule=rule.describe(group))
            sparse[table.key] = spec, state_floats
        dense = {each.key: len(rule.state_names(groups[each.group])) for each in self.dense}
        return Declaration(optimizer, consistency, [e.spec for e in self.entries], dense, sparse)


def plan_groups(
    whole: Plan, first: int, others: list[Plan], reads: Reads
) -> tuple[Plan, dict[int, list[nn.Module]]]:
    """Plans the groups from `first` on. Also returns the modules of each parameter, by its `id`.

    A parameter's identity is its optimizer, its group and its position there.
    """
    survey, named, rule = discovery.Survey(), named_tables.by_placeholder(), whole.rule
    plan = replace(whole, key=whole.key + (f", from group {first}" if first else ""))
    taken = {id(parameter) for other in others for parameter in other.parameters()}
    for number, group in enumerate(whole.optimizer.param_groups[first:], first):
        key, seen = f"{whole.key}, group {number}", set()
        dense: list[nn.Parameter] = []
        labels: list[str] = []
        for position, parameter in enumerate(group["params"]):
            if id(parameter) in seen:  # A shared table is listed once for each of its modules.
                continue
            seen.add(id(parameter))
            place = f"{key}, parameter {position}"
            name = survey.names.get(id(parameter))
            name = group["param_names"][position] if "param_names" in group else name
            table: Table | None = named.get(id(parameter))
            label = table.label if table else repr(name) if name else place
            _check(parameter, label, id(parameter) in taken)
            _check_owners(parameter, label, survey)
            if modules := [module for module in survey.embeddings(parameter) if module.sparse]:
                table = _plan_stock_table(plan, place, label, parameter, modules, reads)
            elif isinstance(table, named_tables.NamedTable):
                plan.remote_rows[table.source] = table
            if table:
                _check_table(table, rule, survey.embeddings(parameter))
                plan.tables[table] = number
            elif dense and parameter.device != dense[0].device:
                raise ConfigurationError(
                    f"{label} is on {parameter.device}, but {labels[0]}, in the same parameter "
                    f"group, is on {dense[0].device}. Give each device a group of its own."
                )
            else:
                dense.append(parameter)
                labels.append(label)
            is_named = table is not None and not modules
            spec = ParameterSpec(
                place,
                table.key if table else key,
                "named" if is_named else "stock" if table else "dense",
                list(parameter.shape[is_named:]),
                rule.describe(group),
                local=not is_named and (plan.steps_locally or rule.runs_on_worker),
                name=None if is_named else name,
            )
            plan.entries.append(PlannedParameter(spec, parameter, table))
            plan.modules.update(survey.owners[id(parameter)])
        if dense:
            label_of = functools.partial(_label, dense, labels)
            plan.dense.append(DenseGroup(key, number, dense, label_of, plan.router))
    return plan, survey.owners


def _plan_stock_table(
    plan: Plan,
    key: str,
    label: str,
    weight: nn.Parameter,
    modules: list[rewrite.Stock],
    reads: Reads,
) -> StockTable:
    for module in modules:
        rewrite.check_rewritable(module, label)
    spec = named_tables.make_spec(key, weight.shape[1])
    remote = RemoteRows(key, spec, functools.partial(Access, plan.router, reads))
    source = LocalRows(remote, len(weight)) if plan.steps_locally else remote
    plan.remote_rows[remote] = table = StockTable(key, label, source, weight)
    plan.rewrites += [(module, table) for module in modules]
    return table


def _label(parameters: list[nn.Parameter], labels: list[str], position: int) -> str:
    """`distributed_model` may have given the parameter a better name since it was planned."""
    name = discovery.declared_names().get(id(parameters[position]))
    return repr(name) if name else labels[position]


def _check_owners(parameter: nn.Parameter, label: str, survey: discovery.Survey) -> None:
    if id(parameter) in survey.under_ddp:
        raise ConfigurationError(
            f"{label} is in a DistributedDataParallel module, which would average its gradient "
            "before every worker pushed it. Leave the model unwrapped: the servers keep the "
            "workers together."
        )
    for owner in survey.owners[id(parameter)]:
        if isinstance(held := vars(owner).get("_table"), Table) and held.source.is_exported:
            raise exported_error(held.label)


def _check(parameter: nn.Parameter, label: str, is_taken: bool) -> None:
    if is_taken:
        raise ConfigurationError(
            f"{label} already belongs to another distributed optimizer, and the servers keep one "
            "rule and one state for it. Wrap an optimizer once and reuse it; to start over, "
            "begin a new job."
        )
    if nn.parameter.is_lazy(parameter):
        raise ConfigurationError(f"{label} has no shape yet. Run one batch before wrapping.")
    if parameter.dtype not in ops.FLOATS or parameter.device.type not in ("cpu", transfer.GPU):
        raise ConfigurationError(
            f"{label} is {parameter.dtype} on {parameter.device}, but fleetps trains float32, "
            "float16 and bfloat16 parameters, on the CPU or CUDA. Convert the model."
        )
    require_finite(parameter.detach(), label)


def _check_table(table: Table, rule: Rule, modules: list[rewrite.Stock]) -> None:
    if rule.runs_on_worker:
        raise ConfigurationError(
            f"{table.label} is a sparse table, and the servers have no rule for {rule.name}. Give "
            f"it a second optimizer of one of these exact types: {SERVER_RULES}."
        )
    gradient = table.placeholder.grad
    has_dense_gradient = bool(modules) and gradient is not None and not gradient.is_sparse
    if has_dense_gradient or not all(module.sparse for module in modules):
        raise ConfigurationError(
            f"{table.label} belongs to an embedding with sparse=True, but is also used densely. "
            "Make every module that shares it sparse, or none. The model is unchanged."
        )
