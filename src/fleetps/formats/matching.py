"""Pairs a model's parameters and tables with a checkpoint's."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetps.protocol.messages import LoadPlan
from fleetps.protocol.specs import ParameterSpec

_MAX_LISTED = 8


class _Lists(NamedTuple):
    missing: list[str]  # In the model, and not in the checkpoint.
    unexpected: list[str]  # In the checkpoint, and not in the model.
    mismatched: list[str]  # In both, with another shape or another optimizer. Each says how.


class Unmatched(_Lists):
    """What `load_model` did not load, by name. It unpacks and compares as its three lists."""

    @functools.cached_property
    def by_order(self) -> dict[str, str]:
        """Maps each parameter that was matched by its order to its name in the checkpoint."""
        return {}

    def __repr__(self) -> str:
        lists = super().__repr__()
        return f"{lists[:-1]}, by_order={self.by_order})" if self.by_order else lists

    def __str__(self) -> str:
        titles = "only in the model", "only in the checkpoint", "different"
        lines = []
        for title, names in zip(titles, self, strict=True):
            more = f"; and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
            if names:
                lines.append(f"  {title}: {'; '.join(names[:_MAX_LISTED])}{more}")
        if self.by_order:
            lines.append(f"  matched by order: {name_pairs(self.by_order)}")
        return "\n".join(lines) or "  nothing is unmatched"


Unmatched.__module__ = "fleetps.worker.matching"  # Users' pickles name it by this path.


@dataclass
class Matching:
    plan: LoadPlan = field(default_factory=LoadPlan)
    # For each parameter whose optimizer state is loaded, this maps its place to its saved place.
    places: dict[str, str] = field(default_factory=dict)
    unmatched: Unmatched = field(default_factory=lambda: Unmatched([], [], []))


def name_pairs(by_order: dict[str, str]) -> str:
    """Leaves none out, since one wrong pair may stand among many right ones."""
    return "; ".join(f"{new!r} from {old!r}" for new, old in by_order.items())


def named_table(key: str, dim: int, rule: str | None) -> ParameterSpec:
    """Describes a named table that is in no optimizer, as if it were a declaration's parameter."""
    return ParameterSpec(place=key, table=key, kind="named", shape=[dim], rule=rule or "")


def match(mine: list[ParameterSpec], saved: list[ParameterSpec], strict: bool) -> Matching:
    """Pairs by name, since a new feature moves the others' places. Renamed ones go by order."""
    matching, ours, theirs = Matching(), _by_name(mine), _by_name(saved)
    renames = _find_renames(ours, theirs, strict)
    theirs = {renames.get(name, name): parameter for name, parameter in theirs.items()}
    old_names, shifted = {new: old for old, new in renames.items()}, _shifted(mine, saved)
    my_positions, saved_positions = _positions(mine), _positions(saved)
    missing, unexpected, mismatched = matching.unmatched
    missing += [name for name in ours if name not in theirs]
    unexpected += [name for name in theirs if name not in ours]
    for name, new in ours.items():
        if (old := theirs.get(name)) is None:
            continue
        if _form(new) != _form(old):
            mismatched.append(f"{name}: {_form(new)} here, {_form(old)} in the checkpoint")
            continue
        if name in old_names or (new.kind != "named" and new.name in shifted):
            matching.unmatched.by_order[name] = old_names.get(name, name)
        # A table in no optimizer keeps its state, for the optimizer that may yet take it.
        with_state = not (new.rule and old.rule) or _stepping(new) == _stepping(old)
        if with_state:
            matching.places[new.place] = old.place
        else:
            mismatched.append(
                f"{name}: its optimizer state, {_stepping(new)} here, {_stepping(old)} in the "
                "checkpoint"
            )
        if new.kind == "dense":
            pair = old.table, saved_positions[old.place], new.table, my_positions[new.place]
            matching.plan.dense.append((*pair, with_state))
        else:
            matching.plan.sparse.append((old.table, new.table, with_state))
    return matching


def _positions(parameters: list[ParameterSpec]) -> dict[str, int]:
    """Each parameter's position in its table, by its place."""
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return {parameter.place: next(counters[parameter.table]) for parameter in parameters}


def _by_name(parameters: list[ParameterSpec]) -> dict[str, ParameterSpec]:
    """Separate models may each have a 'weight', so a repeated name gets a number."""
    named, namesakes = {}, Counter[str]()
    for parameter in parameters:
        name = parameter.table if parameter.kind == "named" else parameter.name or parameter.place
        namesakes[name] += 1
        named[name + (f" ({namesakes[name]})" if namesakes[name] > 1 else "")] = parameter
    return named


def _shifted(mine: list[ParameterSpec], saved: list[ParameterSpec]) -> set[str | None]:
    """Finds the names, None among them, that the two sides give to different numbers of parameters.

    Only their order tells such parameters apart, and nothing says which one came or went.
    """
    ours, theirs = (Counter(p.name for p in side if p.kind != "named") for side in (mine, saved))
    return {name for name in ours if ours[name] != theirs[name]}


def _find_renames(
    ours: dict[str, ParameterSpec], theirs: dict[str, ParameterSpec], strict: bool
) -> dict[str, str]:
    """Maps their names to ours, if the parameters that only one side has are alike, one by one."""
    only_ours = [name for name, p in ours.items() if p.kind != "named" and name not in theirs]
    only_theirs = [name for name, p in theirs.items() if p.kind != "named" and name not in ours]
    is_alike = [_form(ours[n]) for n in only_ours] == [_form(theirs[n]) for n in only_theirs]
    shares_a_name = any(p.kind != "named" and name in theirs for name, p in ours.items())
    if not is_alike or (shares_a_name and not strict):
        return {}
    return dict(zip(only_theirs, only_ours, strict=True))


def _form(parameter: ParameterSpec) -> str:
    kind = {"dense": "dense", "stock": "sparse", "named": "rows of"}[parameter.kind]
    return f"{kind} {parameter.shape}"


def _stepping(parameter: ParameterSpec) -> str:
    return f"{parameter.rule}{' on the worker' if parameter.local else ''}"
