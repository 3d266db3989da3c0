"""The optimizer that `fleet.distributed_optimizer` returns."""

import contextlib
import copy
import functools
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fleetps.dense.precision import Closure
from fleetps.errors import ConfigurationError, FleetError
from fleetps.strategy import DistributedStrategy, check_strategy
from fleetps.training.job import Job, if_worker
from fleetps.training.progress import Staleness
from fleetps.training.step import StepMachine
from fleetps.util import torch_compat

log = logging.getLogger(__name__)


def wrap(optimizer: Optimizer, strategy: DistributedStrategy | None) -> "DistributedOptimizer":
    if not isinstance(optimizer, Optimizer):
        raise ConfigurationError(
            f"distributed_optimizer got a {type(optimizer).__name__}. Pass a torch optimizer."
        )
    if not torch_compat.takes_hooks(optimizer):
        raise ConfigurationError(
            f"distributed_optimizer got a {type(optimizer).__name__}, which never ran "
            "Optimizer.__init__ and so seems to wrap another optimizer. Pass that inner one, and "
            "put the wrapper around the result."
        )
    if strategy is not None:
        check_strategy(strategy)
    wrapper = vars(optimizer).get("_fleetps_wrapper", optimizer)
    if not isinstance(wrapper, DistributedOptimizer):
        wrapper = DistributedOptimizer(optimizer, strategy, if_worker(strategy))
        vars(optimizer)["_fleetps_wrapper"] = wrapper
    elif strategy and wrapper._machine and strategy != wrapper._machine.mode.strategy:
        wrapper._machine.use(copy.copy(strategy))
    return wrapper


class DistributedOptimizer(torch_compat.OptimizerBase):
    """A torch optimizer whose steps happen on the parameter servers.

    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
    for batch in loader:
        optimizer.minimize(loss_of(model, batch))
    """

    def __init__(
        self, optimizer: Optimizer, strategy: DistributedStrategy | None, job: Job | None
    ) -> None:
        self._inner = optimizer
        self._machine: StepMachine | None = None
        self._inner_steps = False
        self._minimizing: set[int] = set()  # The threads whose step is to clear the gradients.
        super().__setstate__({})  # It sets the hooks up. `__init__` would copy the groups.
        if job is None:  # A server runs the same lines as a worker, and there they do nothing.
            return
        self._machine = job.add_optimizer(optimizer, copy.copy(strategy or job.strategy))
        plan, shared_hooks = self._machine.plan, ["state_dict", "load_state_dict"]
        self._inner_steps = plan.rule.runs_on_worker or plan.steps_locally
        if not self._inner_steps:
            shared_hooks.append("step")  # The inner optimizer never steps, so its hooks fire here.
        for call in shared_hooks:
            torch_compat.share_hooks(optimizer, self, call)

    # These are properties, because `load_state_dict` replaces the inner optimizer's objects.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._inner.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self._inner.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._inner.defaults

    # A script may use its optimizer's own attributes, such as a schedule-free one's `eval()`.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'DistributedOptimizer' object has no attribute {name!r}")
        found = getattr(self._inner, name)
        return self._guarded(found) if inspect.ismethod(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name != "step" and name in vars(self._inner):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Scripts reset an optimizer by passing this an empty `state`."""
        self._inner.__setstate__(state)

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Refuses a method that steps a base optimizer, as SAM's `second_step` does."""

        def refuse(stepped: Optimizer, *_: Any) -> None:
            own = {id(p) for group in self.param_groups for p in group["params"]}
            theirs = {id(p) for group in stepped.param_groups for p in group["params"]}
            if own & theirs and stepped is not self:
                raise FleetError(
                    f"{method.__name__}() steps a {type(stepped).__name__} that is not wrapped, "
                    "and would bypass the servers. Call step(), or wrap that inner optimizer."
                )

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with register_optimizer_step_pre_hook(refuse):
                return method(*args, **kwargs)

        return guarded

    @property
    def skipped_steps(self) -> int:
        """How many steps this worker has dropped under `on_nonfinite="skip"`."""
        return self._machine.skipped if self._machine else 0

    @property
    def global_step(self) -> int:
        """The job's updates as far as this worker knows, for schedules. It never falls.

        It counts every worker's pushes in async mode, rounds in sync, and local steps in geo.
        """
        return self._machine.progress.global_step if self._machine else 0

    @property
    def staleness(self) -> Staleness:
        """The `last`, `mean` and `max` staleness of this worker's answered pushes."""
        return self._machine.progress.staleness if self._machine else Staleness()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def minimize(self, loss: Tensor) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`; the last even if the others raise."""
        self._minimizing.add(threading.get_ident())
        try:
            if self._machine:
                loss.backward()
            self.step()
        except BaseException:
            self._inner.zero_grad()
            raise
        finally:
            self._minimizing.discard(threading.get_ident())
        if self._machine is None:
            self._inner.zero_grad()

    def _step(self, closure: Closure | None = None) -> Any:
        """Pushes the gradients and pulls fresh values. Returns what `closure` does."""
        torch_compat.mark_stepped(self._inner)  # A scheduler may have been built on the inner one.
        if self._machine is None:
            return None
        # GradScaler sets these two around its call.
        found_inf, scale = vars(self).get("found_inf", False), vars(self).get("grad_scale")
        # Under `minimize` a step clears the gradients as it takes them, or what another thread's
        # backward adds while it waits would be lost.
        clears = threading.get_ident() in self._minimizing
        with self._machine.worker.operation_lock:
            return self._machine.step(closure, found_inf, scale, clears)

    def _observed_step(self, args: Any, kwargs: Any) -> Any:
        """Under `minimize` the step clears the gradients, but the hooks after it expect them."""
        with contextlib.ExitStack() as shown:

            def step(_: object, *args: Any, **kwargs: Any) -> Any:
                if self._machine is None or threading.get_ident() not in self._minimizing:
                    return self._step(*args, **kwargs)
                gradients = [parameter.grad for parameter in self._machine.plan.parameters()]
                loss = self._step(*args, **kwargs)
                shown.enter_context(self._machine.plan.showing(gradients))
                return loss

            return torch_compat.run_step(self, step, self._inner_steps, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(_step, assigned=["__doc__"])
    def step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if not (torch_compat.has_step_hooks(self) or torch_compat.is_profiling()):
                return self._step(*args, **kwargs)
            return self._observed_step(args, kwargs)
        except BaseException:
            # GradScaler would leave its scale here, and multiply the next one by it.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    # torch's wrapper, with its hooks and profiler range, costs 2% of a fast step even when nobody
    # looks. This mark keeps it off `step`, which does the same only when someone does.
    step.hooked = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        try:
            if self._machine:
                with self._machine.worker.operation_lock:
                    self._machine.declare_new_groups()
        except FleetError:
            self._inner.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The groups and the servers' state, as the plain optimizer would have them."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the groups' settings here, and the state on the servers, for every worker."""
        self._inner.load_state_dict(state_dict)

    def __copy__(self) -> "DistributedOptimizer":
        """torch's shallow copy shares the groups and the state, and so acts as the original."""
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy, by deepcopy or pickle, is the plain optimizer with the servers' state."""
        if self._machine:
            plan, state = self._machine.plan, self._machine.mode.state
            if named := [table for table in plan.tables if table not in plan.stock_tables]:
                raise FleetError(
                    f"{plan.key} cannot be copied or pickled, since the state of {named[0].label} "
                    "stays on the servers. Save with fleet.save_persistables(), or keep the "
                    "optimizer out of the object that is copied."
                )
            if state is not None and not state.is_live:
                log.warning(
                    "a copy of %s lacks the state that went with its servers' tables. To train on "
                    "from a copy, make it before fleet.stop_worker().", plan.key,
                )  # fmt: skip
        return torch_compat.reduce_as(type(self._inner), self._inner.__getstate__())
