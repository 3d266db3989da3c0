"""The modes of an optimizer's step: what each pushes, and when it takes the servers' weights."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fleetps.client.client import Ticket
from fleetps.dense import precision
from fleetps.dense.group import DenseGroup
from fleetps.dense.precision import Closure
from fleetps.errors import ConfigurationError, NonFiniteGradientError
from fleetps.protocol import messages as m
from fleetps.protocol.specs import RuleSettings
from fleetps.strategy import DistributedStrategy, consistency_of
from fleetps.training import push
from fleetps.training.buckets import EarlyBuckets
from fleetps.training.optimizer_state import keep_on_servers
from fleetps.training.pipeline import Pipeline
from fleetps.training.plan import Plan
from fleetps.training.push import Gradients
from fleetps.training.worker import Worker
from fleetps.util import signals

log = logging.getLogger(__name__)

_USUAL_LAG = 16  # For each worker, so many updates may come between two steps of one that trains.


class StepInput(NamedTuple):
    number: int  # Errors name the step by this.
    closure: Closure | None  # Only an optimizer that runs on the worker is given one.
    found_inf: Tensor | None  # GradScaler's verdict, if it is on a GPU and has not been read yet.
    clears: bool  # Whether the tables' gradients are cleared as they are taken.


class ServerStep:
    """Pushes the gradients, and the servers apply the rule. The other modes build on this one."""

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        strategy: DistributedStrategy,
        inner_step: Callable[..., Any],
    ) -> None:
        self.strategy, self.pipeline = strategy, Pipeline(worker, plan)
        self._worker, self._plan, self._inner_step = worker, plan, inner_step
        self._progress, self.buckets = self.pipeline.progress, EarlyBuckets(plan)
        self._has_sent_edits = False  # A reply from before an edit must not be installed over it.
        self._rounded_edits = 0  # Edits, other than loads, to weights that came as bfloat16.
        self._told_of_edits = self._told_of_state_edits = worker.rank.worker_num == 1
        self.state = None if plan.rule.runs_on_worker else keep_on_servers(plan)

    def compute(self, step: StepInput) -> tuple[Any, Gradients]:
        """Returns the closure's result and what to push. Raises if that is not finite."""
        return None, self._gradients(step)

    def send(self, gradients: Gradients) -> int | None:
        """Returns how many pushes may stay unanswered, or None if nothing needs waiting for."""
        strategy, progress, pipeline = self.strategy, self._progress, self.pipeline
        settings = self._plan.settings()
        self.send_edits(gradients.unedited, before_wait=True)
        with signals.critical:
            progress.clock += 1
            progress.global_step += gradients.is_update
            bound = strategy.max_staleness
            needs_floor = 0 if bound is None else progress.clock - bound
            pipeline.is_held = strategy.mode == "sync" or needs_floor > progress.floor
            keep = 0 if pipeline.is_held or self._has_sent_edits else strategy.max_pending
            stamps = progress.stamps(
                int(gradients.is_update), needs_floor, self._looks_ahead(settings)
            )
            self.buckets.before_push()
            pipeline.send(gradients, settings, self.pull(), stamps, keep, self._is_rounded)
            has_gradients = not (self._plan.rule.runs_on_worker or self._is_rounded)
            always_waits = strategy.mode == "sync" or strategy.max_pending == 0 or bound == 0
            self.buckets.after_push(has_gradients and always_waits)
        return keep

    def pull(self) -> m.Pull:
        """What a request must ask for, so that its reply can be installed."""
        return m.Pull([group.key for group in self._plan.dense])

    def install(self, ticket: Ticket[m.Pulled]) -> None:
        assert ticket.replies is not None
        by_shard = ticket.by_shard()
        with signals.critical:  # Half an installation would look like an edit.
            for group in self._plan.dense:
                group.install(by_shard)
            self._progress.update(by_shard, self.pipeline.unanswered_updates)
            self._has_sent_edits = False
            self.note_age(ticket.replies)

    def note_age(self, replies: Sequence[m.Pulled]) -> None:
        """Says from which update on the rows would be far ahead of the weights in `replies`."""
        if self._plan.dense:
            worker = self._worker
            usual_lag = _USUAL_LAG * worker.rank.worker_num if self._progress.clock else 4
            worker.reads.max_updates = max(reply.updates for reply in replies) + usual_lag

    @property
    def has_local_changes(self) -> bool:
        """Whether the model has values that the servers lack."""
        dense = any(group.loaded or any(group.changed()) for group in self._plan.dense)
        return dense or any(table.has_edits for table in self._plan.stock_tables)

    def send_edits(self, unedited: Collection[DenseGroup] = (), before_wait: bool = False) -> None:
        """Sets on the servers what the user has changed outside the optimizer.

        `before_wait` says that a step, a barrier or a collective comes next.
        """
        if self.state is not None:
            self.state.send_edits()
            if self.state.was_edited and not self._told_of_state_edits:
                self._warn_of_state_edit()
        for table in self._plan.stock_tables:
            is_deferred = before_wait and self.strategy.mode == "sync"
            if table.send_edits(is_deferred) and not self._plan.steps_locally:
                self._warn_of_edit(table.label)
        edited, index = None, self._worker.rank.index
        for group in self._plan.dense:
            is_load = bool(group.loaded)
            if label := group.send_edits(only_loads=self._plan.steps_locally or group in unedited):
                self._has_sent_edits, edited = True, edited if is_load else label
                self._warn_of_edit(label)
        if edited and self._is_rounded:
            self._rounded_edits += 1
            if not self._is_rounded:
                log.warning(
                    "worker %d edits %s again and again, and edits of rounded weights erase small "
                    "updates. Its steps travel as float32 from now on, despite wire_dtype.",
                    index, edited,
                )  # fmt: skip

    def flush(self, before_wait: bool = False) -> None:
        """Sends all that this worker has changed, and waits for every push."""
        self.send_edits(before_wait=before_wait)
        self.pipeline.collect(0)

    def before_save(self) -> None:
        """Pushes in flight come before the save anyway, so training can go on undisturbed."""
        self.send_edits()

    def discard_changes(self) -> None:
        """Drops what this worker has changed and not sent, because a checkpoint was loaded."""
        for group in self._plan.dense:
            group.loaded.clear()
            group.revert(group.all)
        if self.state is not None:
            self.state.forget()

    def note_new_groups(self) -> None:
        """The plan has gained parameters."""
        if consistency_of(self.strategy) == "async":  # In the other modes, every shard must wait.
            self.pipeline.shards = self._plan.shards()

    @property
    def _is_rounded(self) -> bool:
        return self.strategy.wire_dtype == "bfloat16" and self._rounded_edits < 2

    def _warn_of_edit(self, label: str) -> None:
        if not self._told_of_edits:
            self._told_of_edits = True
            log.warning(
                "worker %d edited %s outside its optimizer. Edited values replace the servers' for "
                "every worker; to start from given weights, load them before "
                "distributed_optimizer.",
                self._worker.rank.index, label,
            )  # fmt: skip

    def _warn_of_state_edit(self) -> None:
        self._told_of_state_edits = True
        if not self._plan.steps_locally:
            log.warning(
                "worker %d edited the state of %s, which all workers share, so an edit that each "
                "makes may count several times. Make it on one worker, between two barriers.",
                self._worker.rank.index, self._plan.key,
            )  # fmt: skip

    def _looks_ahead(self, settings: list[RuleSettings]) -> bool:
        if self._has_sent_edits:  # An edit after each step would store extrapolated values.
            return False
        if self.strategy.lookahead is not None:
            return self.strategy.lookahead
        # Without momentum, an update says little about the next ones.
        return self._worker.rank.worker_num > 1 and all(
            values.get("beta1") or values.get("momentum") for _, values in settings
        )

    def _gradients(self, step: StepInput) -> Gradients:
        plan = self._plan
        for table in plan.tables:
            if table.is_copied and not table.placeholder.requires_grad:
                table.is_copied = False  # One warning is enough.
                log.warning(
                    "%s is frozen, and does not train. A copy of its module shares the table, so "
                    "freezing the copy freezes both: run the copy under torch.no_grad() instead.",
                    table.label,
                )
        if step.found_inf is None and plan.is_on_host():
            gradients = push.collect_on_host(plan, step.clears)
        else:
            gradients = push.collect_on_gpu(plan, step.clears, step.found_inf, self._preload)
        if plan.rule.name == "SparseAdam":
            labels = [g.label(flags.index(1)) for g, flags, _ in gradients.dense if any(flags)]
            if labels := labels + [t.label for t, _, taken in gradients.rows if taken.is_dense]:
                raise ConfigurationError(
                    f"{labels[0]} has a dense gradient, which SparseAdam does not take. Use Adam, "
                    "which here trains sparse tables too."
                )
        return self._checked(gradients, "the gradient of", step)

    def _preload(self) -> bool:
        return self.pipeline.preload(self.strategy.max_pending)

    def _checked(self, gradients: Gradients, subject: str, step: StepInput) -> Gradients:
        if problem := gradients.find_nonfinite():
            raise NonFiniteGradientError(
                f"{subject} {problem} (worker {self._worker.rank.index}, step {step.number}).\n"
                "Nothing was pushed. Run the step under fleetps.trace_nonfinite(model) to find "
                'where it began, or wrap with strategy.on_nonfinite = "skip".'
            )
        return gradients

    def _step_inner(self, closure: Closure | None = None) -> Any:
        plan = self._plan
        return precision.step_unrounded(plan.dense, plan.optimizer, self._inner_step, closure)

    def _step_on_worker(self, step: StepInput) -> Any:
        """Runs an optimizer that the servers have no rule for. Returns the closure's result."""

        def checked_closure() -> Any:
            loss = step.closure() if step.closure else None
            self._gradients(step)  # It raises before a NaN can reach the optimizer's own state.
            return loss

        if step.closure:
            return self._step_inner(checked_closure)
        checked_closure()
        self._step_inner()


class WorkerStep(ServerStep):
    """Runs the optimizer on the worker, and pushes the change that it made."""

    def compute(self, step: StepInput) -> tuple[Any, Gradients]:
        self.send_edits()
        try:
            loss = self._step_on_worker(step)
            changes = Gradients([(g, *g.changes()) for g in self._plan.dense], is_update=True)
        finally:
            for group in self._plan.dense:  # Its own change comes back with the others'.
                group.revert(group.all)
        return loss, self._checked(changes, f"{self._plan.rule.name}'s change to", step)
