"""The state machine of one optimizer's step, and what it does around barriers and checkpoints."""

import contextlib
import enum
import itertools
import logging
import threading
import types
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fleetps.client.client import Ticket
from fleetps.client.router import Router
from fleetps.dense import loads, precision
from fleetps.dense.precision import Closure
from fleetps.embedding import gpu_ids, placeholder, rewrite
from fleetps.embedding.stock import StockTable
from fleetps.errors import ConfigurationError, FleetError, NonFiniteGradientError
from fleetps.protocol.messages import Refresh
from fleetps.strategy import DistributedStrategy, consistency_of
from fleetps.training import named_tables
from fleetps.training.declare import declare
from fleetps.training.geo import GeoStep
from fleetps.training.modes import ServerStep, StepInput, WorkerStep
from fleetps.training.plan import Plan, plan_groups, warn_of_dense_embeddings
from fleetps.training.push import Gradients
from fleetps.training.rules import SERVER_RULES, rule_of
from fleetps.training.worker import Worker
from fleetps.util import signals, torch_compat
from fleetps.util.text import is_milestone

log = logging.getLogger(__name__)

_AS_THEY_ARE = contextlib.nullcontext()


class Phase(enum.Enum):
    """A step goes through these in order, and is back at IDLE however it ends."""

    IDLE = enum.auto()
    COMPUTING = enum.auto()  # The mode collects the gradients, and checks that they are finite.
    SENDING = enum.auto()
    WAITING = enum.auto()  # A signal handler that runs here may begin another step.
    INSTALLING = enum.auto()


def make_plan(
    worker: Worker, key: str, optimizer: Optimizer, strategy: DistributedStrategy
) -> Plan:
    """Returns the optimizer's plan, with no parameter in it yet."""
    rule = rule_of(optimizer)
    if strategy.mode == "sync" and rule.runs_on_worker:
        raise ConfigurationError(
            f"sync mode steps on the servers, which have no rule for {rule.name}. Use one of "
            f'these exact types: {SERVER_RULES}; or mode="async" or "geo".'
        )
    router, moves_all = (
        Router(worker.client, strategy.timeout_s),
        strategy.remote_embeddings == "all",
    )
    return Plan(key, optimizer, rule, router, strategy.mode == "geo", moves_all)


class StepMachine:
    """The caller of each method holds the worker's `operation_lock`."""

    def __init__(
        self,
        worker: Worker,
        optimizer: Optimizer,
        strategy: DistributedStrategy,
        siblings: "list[StepMachine]",
        is_fresh: bool = False,
    ) -> None:
        """`siblings` has the machines of the worker's other optimizers, and gains this one.

        An optimizer `is_fresh` if it takes over the parameters of another.
        """
        self.worker, self._siblings, self._is_fresh = worker, siblings, is_fresh
        keys = (f"optimizer {number}" for number in itertools.count())
        key = next(key for key in keys if all(key != other.plan.key for other in siblings))
        self.plan: Plan = make_plan(worker, key, optimizer, strategy)
        rule, is_geo = self.plan.rule, self.plan.steps_locally
        # One backward pass may have fed both an optimizer that was wrapped earlier and this one.
        self.plan.has_outdated_gradient = any(
            p.has_outdated_gradient for p in worker.plans
        ) and any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        kind = GeoStep if is_geo else WorkerStep if rule.runs_on_worker else ServerStep
        self.mode = kind(worker, self.plan, strategy, optimizer.step)
        self.pipeline, self.progress = self.mode.pipeline, self.mode.pipeline.progress
        self.phase, self.skipped, self._count = Phase.IDLE, 0, 0
        self._group_sizes: list[int] = []
        self._hooks = contextlib.ExitStack()
        self._thread: int | None = None  # The one that took the last step.
        self.successor: str | None = None  # Describes the optimizer that has taken over.
        self.use(strategy)
        try:
            self.declare_new_groups()
        except BaseException:
            self._release_state()
            raise
        siblings.append(self)
        worker.plans.append(self.plan)
        vars(optimizer)["step"] = types.MethodType(_refuse_direct_step, optimizer)
        precision.load_state_unrounded(optimizer)

    def use(self, strategy: DistributedStrategy) -> None:
        if consistency_of(strategy) != consistency_of(first := self.mode.strategy):
            raise ConfigurationError(
                f"{self.plan.key} was wrapped with mode={first.mode!r} and "
                f"max_staleness={first.max_staleness}. Its mode, and whether it has a bound, "
                "cannot change within a job: give them in the first call."
            )
        if strategy.remote_embeddings != first.remote_embeddings:
            raise ConfigurationError(
                f"{self.plan.key} was wrapped with remote_embeddings={first.remote_embeddings!r}, "
                "which cannot change. Give it in the first call, or wrap a fresh optimizer."
            )
        self.mode.strategy, router = strategy, self.plan.router
        router.timeout_s, router.is_rounded = strategy.timeout_s, strategy.wire_dtype == "bfloat16"

    def step(
        self, closure: Closure | None, found_inf: Tensor | bool, scale: Tensor | None, clears: bool
    ) -> Any:
        """A step that drops its gradient still pulls, and so keeps up with the other workers."""
        if (before := self.phase) not in (Phase.IDLE, Phase.WAITING):
            raise FleetError(
                f"{self.plan.key} was stepped from within its own step. Take that call out of the "
                "closure or hook."
            )
        self.prepare()
        self.worker.check_training()
        gpu_ids.forget()
        self._count, self._thread = self._count + 1, threading.get_ident()
        if self._count == 2:  # Not at the first step, since a second optimizer may yet be wrapped.
            self._warn_of_untrained_tables()
        loss = None
        if closure is not None and not self.plan.rule.runs_on_worker:
            with signals.interruptible, torch.enable_grad():
                loss, closure = closure(), None
        try:
            self.phase = Phase.COMPUTING
            inner_loss, gradients = self._compute(closure, found_inf, scale, clears)
            if clears:
                self.plan.clear_gradients(tables_too=not gradients.is_update)
            self.phase, self.worker.has_trained = Phase.SENDING, True
            self.progress.position = self.worker.position
            if (keep := self.mode.send(gradients)) is not None:
                with signals.critical:
                    self.phase = Phase.WAITING
                    if ticket := self.pipeline.collect(keep):
                        self.phase = Phase.INSTALLING
                        self.mode.install(ticket)
        finally:
            for table in self.plan.stock_tables if self.phase is not Phase.COMPUTING else ():
                table.expire(is_step=True)
            self.phase = before
        for table in self.plan.stock_tables:
            table.after_step()
        self.worker.stats.note_step(self.mode.strategy)
        self.pipeline.raise_if_full()
        return loss if closure is None else inner_loss

    def prepare(self, resumes: bool = True) -> None:
        """Catches up with what the user has done to the optimizer and its parameters."""
        self.worker.client.check()
        if self.successor:
            raise FleetError(
                f"a fresh {self.successor} has taken over parameters of this "
                f"{self.plan.rule.name}, and the servers keep one rule and one state for each. "
                "Step the fresh optimizer, or give each parameter to only one."
            )
        for machine in self._siblings if resumes else ():
            machine.resume()
        self.declare_new_groups()
        for group in self.plan.dense:
            group.check_form()

    def resume(self) -> None:
        """Takes up a wait for other workers that Ctrl-C cut short. A worker has one at a time."""
        if self.pipeline.is_held:
            with signals.critical:
                self.pipeline.collect(0)

    def declare_new_groups(self) -> None:
        known = self._group_sizes
        if (sizes := [len(group["params"]) for group in self.plan.optimizer.param_groups]) == known:
            return
        if sizes[: len(known)] != known:
            raise ConfigurationError(
                f"the groups of {self.plan.key} had {known} parameters and now have {sizes}. Add "
                "parameters with add_param_group(), and remove none."
            )
        new, survey = plan_groups(self.plan, len(known), self.worker.plans, self.worker.reads)
        declare(self.worker, self.plan, new, self.mode, self._is_fresh)
        for hook in loads.watch(new.dense, new.tables, survey.owners, self._refresh_for_state_dict):
            self._hooks.callback(hook.remove)
        warn_of_dense_embeddings(new, survey)
        if any(table.is_copied for table in new.tables):
            for module in survey.trained_beside(set(map(id, self.plan.parameters()))):
                module.note_trained()
        self._group_sizes = sizes
        self.mode.note_new_groups()
        self.worker.stats.restart()

    def flush(self, before_wait: bool = False) -> None:
        """Sends all changes and waits for every push. The caller then installs fresh values."""
        self.prepare()
        self.mode.flush(before_wait)

    def install(self, ticket: Ticket[Any]) -> None:
        """Takes the reply to a request that came after every push of this worker."""
        self.mode.install(ticket)
        for table in self.plan.stock_tables:
            table.expire()

    def refresh(self) -> None:
        self.flush()
        self._refresh()
        self.worker.reads.min_seq = self.worker.client.seq

    def before_collective(self) -> None:
        if consistency_of(self.mode.strategy) in ("sync", "bounded"):
            # Sent later, they would undo the steps that others take.
            self.mode.send_edits(before_wait=True)

    def after_collective(self) -> None:
        """Catches up, if the others stepped on further than the strategy lets weights be stale."""
        progress, strategy = self.progress, self.mode.strategy
        if strategy.mode == "sync":
            is_behind = progress.has_missed_steps()
        else:
            bound = strategy.max_staleness
            is_behind = bound is not None and progress.clock - bound > progress.floor
        if is_behind:
            self.pipeline.collect(0)
            self._refresh()

    def before_save(self) -> None:
        """A save does not wait for a step that the shards hold, so a signal handler can save."""
        self.prepare(resumes=False)
        self.mode.before_save()

    def before_load(self) -> None:
        self.prepare()
        self.pipeline.collect(0)

    def after_load(self) -> None:
        self.mode.discard_changes()
        self.progress.global_step, self.progress.position = 0, None  # Both may fall.
        self._refresh()
        for table in self.plan.stock_tables:
            table.discard_edits()

    def finish(self, successor: str | None = None) -> None:
        """Leaves the model an ordinary one, with the servers' values."""
        self._hooks.close()
        self.mode.buckets.stop()
        with contextlib.ExitStack() as steps:  # One table's error must not strand the others.
            steps.callback(self._release_state)
            for table in self.plan.stock_tables:
                steps.callback(self._undo_rewrite, table)
                steps.callback(table.verify)
                steps.callback(table.expire)
            steps.callback(setattr, self, "successor", successor)
            self.refresh()
        self.pipeline.warn_if_full()

    def _compute(
        self, closure: Closure | None, found_inf: Tensor | bool, scale: Tensor | None, clears: bool
    ) -> tuple[Any, Gradients]:
        """Returns nothing to push if the gradient is outdated, overflowed or to be skipped."""
        unread = None  # GradScaler's verdict on a GPU comes to the host with the gradients.
        if isinstance(found_inf, Tensor) and not found_inf.is_cpu:
            self._refuse_host_gradients(found_inf.device)
            if not self.plan.rule.runs_on_worker:
                unread, found_inf = found_inf, False
        if self._drops_outdated_gradient() or found_inf:
            return None, Gradients()
        try:
            with (
                _AS_THEY_ARE if scale is None else precision.unscaled(self.plan.parameters(), scale)
            ):
                return self.mode.compute(StepInput(self._count, closure, unread, clears))
        except NonFiniteGradientError as error:
            if self.mode.strategy.on_nonfinite == "raise":
                raise
            self.skipped += 1
            if is_milestone(self.skipped):
                cause = str(error).partition("\n")[0]
                log.warning("skipped a step (%d so far): %s", self.skipped, cause)
            return None, Gradients()

    def _refresh(self) -> None:
        router = self.plan.router
        ticket = router.client.submit(router.to_all(Refresh(self.mode.pull(), self.plan.key)))
        router.wait(ticket)
        self.install(ticket)

    def _refresh_for_state_dict(self) -> None:
        """Dense weights never change under a forward pass, a step, or a script's own edit."""
        lock, client = self.worker.operation_lock, self.worker.client
        is_reachable = client.in_own_process and not (client.is_closed or client.failure)
        is_its_turn = self._thread in (None, threading.get_ident()) and not self.successor
        if not (is_reachable and is_its_turn and lock.is_free()) or torch_compat.is_captured():
            return
        with lock:
            is_in_use = any(not g.has_its_form() or g.is_in_a_graph() for g in self.plan.dense)
            # No sync round passes a worker that steps, and a pull could bring the others' edits.
            is_current = self.mode.strategy.mode == "sync" and self.progress.clock > 0
            if is_in_use or is_current or self.pipeline.is_held:
                return
            if not self.mode.has_local_changes:
                self.pipeline.collect(0)
                self._refresh()

    def _release_state(self) -> None:
        if self.mode.state is not None:
            self.mode.state.is_live = False

    def _undo_rewrite(self, table: StockTable) -> None:
        if not self.successor:
            table.gradient.set(None)  # Only a fresh optimizer has a use for it.
        placeholder.detach(table)
        for module, its_table in self.plan.rewrites:
            if its_table is table:
                rewrite.restore(module)

    def _refuse_host_gradients(self, gpu: torch.device) -> None:
        """For those, torch copies the scale and its flag to the host, and reads them unawaited."""
        tables = (t for t in self.plan.tables if t.gradient.exists)
        labels = [table.label for table in tables if table.is_on_host]
        for group in self.plan.dense:
            if group.is_on_host and any(flags := group.gradients()[0]):
                labels.append(group.label(flags.index(1)))
        if labels:
            raise ConfigurationError(
                f"{labels[0]} has its gradient on the CPU, which a GradScaler on {gpu} cannot "
                "check or unscale reliably. Nothing was pushed. Move its module with "
                f".to('{gpu}') before distributed_optimizer; a SparseEmbedding's rows stay on the "
                "servers."
            )

    def _drops_outdated_gradient(self) -> bool:
        is_outdated, self.plan.has_outdated_gradient = self.plan.has_outdated_gradient, False
        if is_outdated:
            log.warning(
                "worker %d drops one gradient: its loss was computed before distributed_optimizer "
                "replaced this worker's weights with the servers'.",
                self.worker.rank.index,
            )
        return is_outdated

    def _warn_of_untrained_tables(self) -> None:
        trained = {table for plan in self.worker.plans for table in plan.tables}
        for table in set(named_tables.attached_to(self.worker.reads)) - trained:
            if table.gradient.exists:
                log.warning(
                    "%s gets gradients, but no distributed optimizer holds it, so it does not "
                    "train. Add its parameters() to one, or call requires_grad_(False).",
                    table.label,
                )


def _refuse_direct_step(optimizer: Optimizer, closure: Closure | None = None) -> None:
    raise FleetError(
        f"step() was called on the {type(optimizer).__name__} that distributed_optimizer wrapped, "
        "and would bypass the servers. Step the optimizer that it returned."
    )


torch_compat.mark_scheduled(_refuse_direct_step)
