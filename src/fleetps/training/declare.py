"""Carries a plan out: declares its tables, sets or adopts their values, and rewrites modules."""

import logging

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fleetps.embedding import placeholder, rewrite
from fleetps.embedding.weight import TableWeight
from fleetps.errors import InitializerReplacedError
from fleetps.protocol import messages as m
from fleetps.strategy import consistency_of
from fleetps.training import worker_state
from fleetps.training.modes import ServerStep
from fleetps.training.optimizer_state import ServerState
from fleetps.training.plan import Plan
from fleetps.training.pulls import Access
from fleetps.training.worker import Worker
from fleetps.util import signals
from fleetps.util.torch_compat import renew_gradient_node, without_subclasses

log = logging.getLogger(__name__)


def declare(worker: Worker, whole: Plan, plan: Plan, mode: ServerStep, is_fresh: bool) -> None:
    """`plan` has the groups that are being added to `whole`.

    An optimizer that `is_fresh` takes over from another, and so has none of a checkpoint's state.
    """
    progress, state = mode.pipeline.progress, mode.state
    router, declaration = plan.router, plan.declaration(whole.key, consistency_of(mode.strategy))
    worker.router(router.timeout_s)  # This waits for the join.
    while True:
        with signals.interruptible:  # Another worker may take long to set the initial values.
            decision = router.ask_coordinator(m.Declare(plan.key, declaration))
        if decision.warning and not is_fresh:
            log.warning("%s %s.", plan.key, decision.warning)
        plan.place(decision.spans)
        created = router.broadcast(m.Create(plan.key, declaration, decision.term, decision.spans))
        progress.update(dict(enumerate(created)), installs=not whole.dense)
        for remote in plan.remote_rows:
            if remote.attached is None or remote.attached.reads is worker.reads:
                remote.attached = Access(router, worker.reads)
        if decision.term is None:
            _adopt_values(worker, whole, plan)
            break
        try:
            _set_values(plan, None if plan.steps_locally else state)
            break
        except InitializerReplacedError as error:
            log.warning("%s This worker adopts the other's values.", error)
    if state is not None:
        if plan.steps_locally:
            state.upload_trained(plan)
        state.forget(plan)
    worker.connection.launch.note_tables()
    if decision.has_worker_state and not is_fresh:
        files = worker.read_worker_state(router)
        worker_state.set_buffers(worker.plans, files, only_new_models=True)
        worker_state.set_optimizer_state(plan, files, None)
    for stock in plan.stock_tables:
        placeholder.attach(stock, TableWeight)
        stock.is_shared = worker.rank.worker_num > 1 and not plan.steps_locally
        stock.defers_loads = stock.is_shared and mode.strategy.mode == "sync"
        with without_subclasses():
            stock.gradient.watch_parameter()  # A loss from before wrapping may be on its way.
    for module, stock in plan.rewrites:
        rewrite.rewrite(module, stock)
    for table in plan.tables:
        table.step = lambda: progress.global_step
    whole.extend(plan)
    mode.note_age(created)


def _set_values(plan: Plan, state: ServerState | None) -> None:
    for group in plan.dense:
        group.upload()
    for table in plan.stock_tables:
        table.upload()
    if state is not None:
        state.upload_trained(plan)
    plan.router.broadcast(m.Ready(plan.key))


def _adopt_values(worker: Worker, whole: Plan, plan: Plan) -> None:
    differed = [group.download() for group in plan.dense]
    differed += [table.download() for table in plan.stock_tables]
    if any(differed):
        log.info("worker %d adopted the servers' values for %s", worker.rank.index, plan.key)
        for spec, parameter, _ in plan.entries:
            if spec.kind != "named":
                _disown_earlier_gradients(parameter, worker, whole)


def _disown_earlier_gradients(parameter: nn.Parameter, worker: Worker, whole: Plan) -> None:
    """Has the next step dropped if its gradient comes from the weights before adoption."""

    def spoil(_: object = None) -> tuple[Tensor | None]:
        for each in (whole, *worker.plans):
            each.has_outdated_gradient = True
        return (None,)

    if parameter.grad is not None:
        spoil()
        parameter.grad = None
    if parameter.requires_grad:
        # Graphs that exist reach the parameter through this node, and later ones through a new one.
        # So the hook fires for a loss from before, and for no other.
        get_gradient_edge(parameter).node.register_prehook(spoil)
        renew_gradient_node(parameter)
