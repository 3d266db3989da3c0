"""The optimizer that `fleet.distributed_optimizer` returns."""

import copy
import threading
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from fleetps.dense.precision import Closure
from fleetps.errors import ConfigurationError, FleetError
from fleetps.strategy import DistributedStrategy, check_strategy
from fleetps.training import optimizer_state
from fleetps.training.job import Job, if_worker
from fleetps.training.progress import Staleness
from fleetps.training.step import StepMachine
from fleetps.util import torch_compat


def wrap(optimizer: Optimizer, strategy: DistributedStrategy | None) -> "DistributedOptimizer":
    if not isinstance(optimizer, Optimizer):
        raise ConfigurationError(
            f"distributed_optimizer got a {type(optimizer).__name__}. Pass a torch optimizer."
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
        self._minimizing: set[int] = set()  # The threads whose step is to clear the gradients.
        self.__setstate__({})  # This sets the hooks up. `Optimizer.__init__` would copy the groups.
        if job is None:  # A server runs the same lines as a worker, and there they do nothing.
            return
        with job.operation_lock:
            strategy = copy.copy(strategy or job.strategy)
            self._machine = StepMachine(job, optimizer, strategy, job.machines)
        plan, shared_hooks = self._machine.plan, ["state_dict", "load_state_dict"]
        if not plan.rule.runs_on_worker:
            optimizer_state.keep_on_servers(plan)
        if not (plan.rule.runs_on_worker or plan.steps_locally):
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

    def minimize(self, loss: Tensor) -> None:
        """`loss.backward()`, `step()` and `zero_grad()`; the last even if the others raise."""
        is_cleared = False
        try:
            if self._machine:
                loss.backward()
                # A step clears what it takes at once, or what another thread's backward adds while
                # it waits would be lost. But hooks expect to see the gradients after the step.
                if not torch_compat.has_step_hooks(self):
                    self._minimizing.add(threading.get_ident())
            self.step()
            is_cleared = threading.get_ident() in self._minimizing
        finally:
            self._minimizing.discard(threading.get_ident())
            if not is_cleared:
                self._inner.zero_grad()

    def step(self, closure: Closure | None = None) -> Any:
        """Pushes the gradients and pulls fresh values. Returns what `closure` does."""
        if torch_compat.has_step_hooks(self) or torch_compat.is_profiling():
            return self._observed_step(closure)
        return self._step(closure)

    # torch's wrapper, with its hooks and profiler range, costs 2% of a fast step even when nobody
    # looks. This mark keeps it off `step`, which calls it only when someone does.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Closure | None) -> Any:
        torch_compat.mark_stepped(self._inner)  # A scheduler may have been built on the inner one.
        if self._machine is None:
            return None
        # GradScaler sets these two around its call.
        found_inf, scale = getattr(self, "found_inf", False), getattr(self, "grad_scale", None)
        clears = threading.get_ident() in self._minimizing
        with self._machine.worker.operation_lock:
            return self._machine.step(closure, found_inf, scale, clears)

    _observed_step = Optimizer.profile_hook_step(_step)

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

    def __getstate__(self) -> NoReturn:
        raise TypeError("a distributed optimizer cannot be pickled. Save its state_dict().")
