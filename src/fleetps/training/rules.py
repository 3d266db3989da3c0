"""Which of torch's optimizers the servers run, and how a parameter group describes itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import optim

from fleetps.errors import ConfigurationError
from fleetps.optim import FTRL, RowwiseAdagrad
from fleetps.protocol.specs import RuleSettings

Group = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    name: str  # The optimizer's class name.
    kernel: str  # A member of `_native.Rule`.
    fields: tuple[str, ...]
    # torch's name for each column of state, in order, and the option that it depends on, if any.
    state: tuple[tuple[str, str | None], ...]
    initial_sum: float | None = None  # It is given where the groups' own values do not count.

    @property
    def runs_on_worker(self) -> bool:
        return self.kernel == "add"

    def settings(self, group: Group, key: str) -> RuleSettings:
        """The group's hyper-parameters as they stand now, for `_native.Settings`."""
        values = {field: group[field] for field in self.fields if field in group}
        if "initial_accumulator_value" in self.fields:
            values["initial_accumulator_value"] = self.initial_state(group, "sum")
        if "betas" in values:
            values["beta1"], values["beta2"] = values.pop("betas")
        for field, value in values.items():
            values[field] = value = value if isinstance(value, bool) else float(value)
            if not math.isfinite(value):
                raise ConfigurationError(
                    f"{key} has {field}={value}. Nothing was pushed. Check its scheduler."
                )
        return self.kernel, values

    def initial_state(self, group: Group, name: str) -> float:
        """What torch's state starts from. On the servers all state starts from zero."""
        if name != "sum":
            return 0.0
        start = group["initial_accumulator_value"] if self.initial_sum is None else self.initial_sum
        return float(start)

    def state_names(self, group: Group) -> list[str]:
        return [name for name, option in self.state if option is None or group[option]]

    def state_floats(self, group: Group, dim: int) -> int:
        """How many floats of state one row has."""
        return len(self.state_names(group)) * self.state_width(dim)

    def state_width(self, dim: int) -> int:
        """How many floats each column of a row's state has."""
        return 1 if self.kernel == "rowwise_adagrad" else dim

    def describe(self, group: Group) -> str:
        """What workers must agree on. Learning rates and the like may differ."""
        options = [
            flag for flag in ("amsgrad", "centered", "nesterov", "maximize") if group.get(flag)
        ]
        return f"{self.name}({', '.join(options)})" if options else self.name


_COMMON = ("lr", "weight_decay", "maximize")
_ADAM = (*_COMMON, "betas", "eps", "amsgrad", "decoupled_weight_decay")
_ADAGRAD = (*_COMMON, "lr_decay", "eps", "initial_accumulator_value")
_FTRL = ("lr", "maximize", "l1", "l2", "beta", "initial_accumulator_value")
_MOMENTS = (("exp_avg", None), ("exp_avg_sq", None))
_AMSGRAD = (*_MOMENTS, ("max_exp_avg_sq", "amsgrad"))
_MOMENTUM = ("momentum_buffer", "momentum")

_RULES: dict[type, Rule] = {
    optim.SGD: Rule("SGD", "sgd", (*_COMMON, "momentum", "dampening", "nesterov"), (_MOMENTUM,)),
    optim.Adagrad: Rule("Adagrad", "adagrad", _ADAGRAD, (("sum", None),)),
    optim.RMSprop: Rule(
        "RMSprop",
        "rmsprop",
        (*_COMMON, "alpha", "eps", "momentum", "centered"),
        (("square_avg", None), ("grad_avg", "centered"), _MOMENTUM),
    ),
    optim.Adam: Rule("Adam", "adam", _ADAM, _AMSGRAD),
    optim.AdamW: Rule("AdamW", "adam", _ADAM, _AMSGRAD),
    optim.SparseAdam: Rule("SparseAdam", "adam", ("lr", "maximize", "betas", "eps"), _MOMENTS),
    RowwiseAdagrad: Rule("RowwiseAdagrad", "rowwise_adagrad", _ADAGRAD, (("sum", None),)),
    FTRL: Rule("FTRL", "ftrl", _FTRL, (("sum", None), ("z", None))),
}
SERVER_RULES = ", ".join(rule.name for rule in _RULES.values())


def rule_of(optimizer: optim.Optimizer) -> Rule:
    """Goes by the exact type. A subclass may step in its own way, so it runs on the worker."""
    if type(optimizer) is optim.Adagrad:  # It starts every group from its constructor's value.
        start = optimizer.defaults["initial_accumulator_value"]
        return replace(_RULES[optim.Adagrad], initial_sum=start)
    return _RULES.get(type(optimizer)) or Rule(type(optimizer).__name__, "add", (), ())
