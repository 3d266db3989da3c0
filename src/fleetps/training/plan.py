"""Sorts an optimizer's parameters into dense and sparse tables. Planning changes nothing."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from fleetps import _native, ops
from fleetps.client.router import Router
from fleetps.dense.flat import require_finite
from fleetps.dense.group import DenseGroup
from fleetps.embedding import rewrite
from fleetps.embedding.source import exported_error
from fleetps.embedding.stock import StockTable
from fleetps.embedding.table import Table
from fleetps.embedding.weight import TableWeight, WeightView
from fleetps.errors import ConfigurationError
from fleetps.ops import transfer
from fleetps.protocol.messages import Consistency, Declaration
from fleetps.protocol.placement import COORDINATOR, Span, Spans
from fleetps.protocol.specs import ParameterSpec, RuleSettings
from fleetps.training import discovery, named_tables
from fleetps.training.local_rows import LocalRows
from fleetps.training.pulls import Access, Reads
from fleetps.training.remote_rows import RemoteRows
from fleetps.training.rules import SERVER_RULES, Rule
from fleetps.util.text import name_bytes

log = logging.getLogger(__name__)

_FEW_WEIGHTS = 1 << 14  # Sending so many costs less than a lookup on the servers does.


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
    moves_dense_embeddings: bool = False
    has_outdated_gradient: bool = False  # It is from before the servers' weights were adopted.
    entries: list[PlannedParameter] = field(default_factory=list, init=False)
    dense: list[DenseGroup] = field(default_factory=list, init=False)
    tables: dict[Table, int] = field(default_factory=dict, init=False)  # With each one's group.
    stock_tables: list[StockTable] = field(default_factory=list, init=False)
    # This has the servers' side of each table, also of one that geo mode trains on the worker.
    remote_rows: dict[RemoteRows, Table] = field(default_factory=dict, init=False)
    rewrites: list[tuple[rewrite.Stock, StockTable]] = field(default_factory=list, init=False)
    modules: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet, init=False)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (entry.parameter for entry in self.entries)

    def is_on_host(self) -> bool:
        dense, tables = self.dense, self.tables
        return all(g.is_on_host for g in dense) and all(t.is_on_host for t in tables)

    def settings(self) -> list[RuleSettings]:
        groups = enumerate(self.optimizer.param_groups)
        return [self.rule.settings(group, f"{self.key}, group {n}") for n, group in groups]

    def clear_gradients(self, tables_too: bool) -> None:
        for _, parameter, table in self.entries:
            if tables_too or table is None:
                parameter.grad = None

    @contextlib.contextmanager
    def showing(self, gradients: list[Tensor | None]) -> Iterator[None]:
        """Has gradients that were pushed and cleared appear as `.grad` again, within the block."""
        for (_, parameter, table), gradient in zip(self.entries, gradients, strict=False):
            if table:
                table.gradient.pushed = gradient
            elif parameter.grad is None:
                parameter.grad = gradient
        try:
            yield
        finally:
            self.clear_gradients(tables_too=False)
            for table in self.tables:
                table.gradient.pushed = None

    def extend(self, new: "Plan") -> None:
        self.entries += new.entries
        self.dense += new.dense
        self.tables |= new.tables
        self.stock_tables += new.stock_tables
        self.remote_rows |= new.remote_rows
        self.rewrites += new.rewrites
        self.modules |= new.modules

    def place(self, spans: Spans) -> None:
        """Notes which shards the coordinator has given each table."""
        whole = Span.whole(self.router.shard_count)
        for group in self.dense:
            group.place(spans.get(group.key, whole))
        for remote in self.remote_rows:
            remote.declared_span = spans.get(remote.key)

    def shards(self) -> set[int]:
        """The coordinator, and those that have a part of any of its tables."""
        spans = {group.span for group in self.dense} | {rows.span for rows in self.remote_rows}
        return {COORDINATOR}.union(*(span.shards for span in spans))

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
) -> tuple[Plan, discovery.Survey]:
    """Plans the groups from `first` on. Also returns what it found of the models.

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
            is_named = table is not None
            if isinstance(table, named_tables.NamedTable):
                plan.remote_rows[table.source] = table
            elif _is_stock_table(plan, parameter, survey):
                table = _plan_stock_table(plan, place, label, parameter, survey, reads)
            if table:
                _check_table(table, rule)
                plan.tables[table] = number
            elif dense and parameter.device != dense[0].device:
                raise ConfigurationError(
                    f"{label} is on {parameter.device}, but {labels[0]}, in the same parameter "
                    f"group, is on {dense[0].device}. Give each device a group of its own."
                )
            else:
                dense.append(parameter)
                labels.append(label)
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
    return plan, survey


def warn_of_dense_embeddings(plan: Plan, survey: discovery.Survey) -> None:
    """Warns if most of what each step sends could stay on the servers."""
    trained = [(g, n, p) for g in plan.dense for n, p in enumerate(g.parameters) if p.requires_grad]
    movable = [(p.numel(), g.label(n)) for g, n, p in trained if _can_move(plan, p, survey)]
    weights, total = sum(size for size, _ in movable), sum(p.numel() for *_, p in trained)
    if weights >= _FEW_WEIGHTS and 2 * weights > total:
        log.warning(
            "embeddings with sparse=False, such as %s, are %.0f%% of the %s that each step sends "
            'and receives. DistributedStrategy(remote_embeddings="all") moves them to the servers, '
            "so that only a batch's rows travel and are updated.",
            max(movable)[1], 100 * weights / total, name_bytes(4 * total),
        )  # fmt: skip


def _is_stock_table(plan: Plan, parameter: nn.Parameter, survey: discovery.Survey) -> bool:
    if any(isinstance(owner, ScriptModule) for owner in survey.owners[id(parameter)]):
        return False  # TorchScript reads a weight's memory unseen, so it must always be current.
    if modules := survey.embeddings(parameter):
        is_sparse = any(module.sparse for module in modules)
        return is_sparse or (plan.moves_dense_embeddings and _can_move(plan, parameter, survey))
    # SparseAdam takes no dense gradient, so a matrix of its must be read by `F.embedding`.
    is_matrix = parameter.dim() == 2 and parameter.requires_grad
    in_linear = any(isinstance(owner, nn.Linear) for owner in survey.owners[id(parameter)])
    return plan.rule.name == "SparseAdam" and is_matrix and not in_linear


def _can_move(plan: Plan, parameter: nn.Parameter, survey: discovery.Survey) -> bool:
    """Whether only lookups use it. A tied output layer has a dense gradient anyway."""
    modules, owners = survey.embeddings(parameter), survey.owners[id(parameter)]
    is_plain = len(modules) == len(owners) > 0 and not any(map(rewrite.unsupported_option, modules))
    fits = (
        is_plain
        and type(parameter) in (nn.Parameter, TableWeight)
        and 0 < parameter.shape[1] <= _native.MAX_DIM
    )
    return fits and not plan.rule.runs_on_worker


def _plan_stock_table(
    plan: Plan,
    key: str,
    label: str,
    weight: nn.Parameter,
    survey: discovery.Survey,
    reads: Reads,
) -> StockTable:
    modules = survey.embeddings(weight)
    # A module with sparse=False that shares a sparse table reads the weight, as in torch.
    is_sparse = not modules or any(module.sparse for module in modules)
    modules = [module for module in modules if module.sparse == is_sparse]
    for option, advice in filter(None, map(rewrite.unsupported_option, modules)):
        raise ConfigurationError(
            f"the sparse embedding of {label} has {option}, which the servers cannot apply. "
            f"{advice}, or build it with sparse=False. The model is unchanged."
        )
    if isinstance(weight, WeightView):
        raise ConfigurationError(
            f"{label} shares its memory with the weight of another table. Build its embedding from "
            "a clone() of that weight. The model is unchanged."
        )
    if type(weight) not in (nn.Parameter, TableWeight):
        raise ConfigurationError(
            f"{label} is a {type(weight).__name__}, and only a plain nn.Parameter can become a "
            "table. Build its embedding with sparse=False. The model is unchanged."
        )
    spec = named_tables.make_spec(key, weight.shape[1])
    remote = RemoteRows(key, spec, functools.partial(Access, plan.router, reads))
    source = LocalRows(remote, len(weight)) if plan.steps_locally else remote
    plan.remote_rows[remote] = table = StockTable(key, label, source, weight, is_sparse)
    plan.stock_tables.append(table)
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
            f"{label} already belongs to a distributed optimizer, and the servers keep one rule "
            "and one state for it. To change those, wrap a fresh optimizer, which takes over."
        )
    if nn.parameter.is_lazy(parameter):
        raise ConfigurationError(f"{label} has no shape yet. Run one batch before wrapping.")
    if parameter.dtype not in ops.FLOATS or parameter.device.type not in ("cpu", transfer.GPU):
        raise ConfigurationError(
            f"{label} is {parameter.dtype} on {parameter.device}, but fleetps trains float32, "
            "float16 and bfloat16 parameters, on the CPU or CUDA. Convert the model."
        )
    require_finite(parameter.detach(), label)


def _check_table(table: Table, rule: Rule) -> None:
    if rule.runs_on_worker:
        raise ConfigurationError(
            f"{table.label} is a sparse table, and the servers have no rule for {rule.name}. Give "
            f"it a second optimizer of one of these exact types: {SERVER_RULES}."
        )
