"""This process's part in its job, from `fleet.init()` to `fleet.stop_worker()` or the exit."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from fleetps.client.client import Ticket, helper_process_error, stopped_error
from fleetps.errors import ConfigurationError, FleetError
from fleetps.launch import ranks
from fleetps.launch.connection import Connection
from fleetps.launch.launchers import is_torchrun
from fleetps.launch.ranks import Rank
from fleetps.protocol import messages as m
from fleetps.protocol.placement import COORDINATOR
from fleetps.strategy import DistributedStrategy
from fleetps.training import worker_state
from fleetps.training.plan import plan_groups
from fleetps.training.pulls import Access
from fleetps.training.remote_rows import only_for_workers_error
from fleetps.training.step import StepMachine, make_plan
from fleetps.training.worker import Worker, counts_of
from fleetps.util.torch_compat import is_importing_main, keeping_versions

log = logging.getLogger(__name__)

_FAREWELL_S = 2.0  # A process that has failed waits this long for its servers.


class Job(Worker):
    """A worker with its optimizers, which it takes through barriers and to the end together."""

    def __init__(self, rank: Rank, strategy: DistributedStrategy, connection: Connection) -> None:
        super().__init__(rank, strategy, connection)
        self.machines: list[StepMachine] = []
        self.loaded: set[str] = set()  # The ids of the checkpoints that it has asked to load.
        # A save that it left to the first worker has its path here, with the last seq before it.
        self.skipped_save: tuple[str, int] | None = None

    @property
    def timeout_s(self) -> float:
        limits = (machine.mode.strategy.timeout_s for machine in self.machines)
        return max(limits, default=self.strategy.timeout_s)

    def add_optimizer(self, optimizer: Optimizer, strategy: DistributedStrategy) -> StepMachine:
        """An optimizer that has parameters of earlier ones takes over from them."""
        with self.operation_lock:
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            replaced = [m for m in self.machines if own & set(map(id, m.plan.parameters()))]
            if not replaced:
                return StepMachine(self, optimizer, strategy, self.machines)
            # Planning raises whatever is wrong, while the earlier optimizers still work.
            plan_groups(make_plan(self, "the optimizer", optimizer, strategy), 0, [], self.reads)
            with self._keeping_graphs():
                self._retire(replaced, type(optimizer).__name__, own)
                return StepMachine(self, optimizer, strategy, self.machines, is_fresh=True)

    def refresh(self) -> None:
        with self.operation_lock:
            for machine in self.machines:
                machine.refresh()
            self.reads.min_seq = self.client.seq

    def barrier(self, call: str = "the barrier") -> None:
        with self.operation_lock:
            pull = m.Pull()
            for machine in self.machines:
                machine.flush(before_wait=True)
                pull.dense += (its := machine.mode.pull()).dense
                pull.changes += its.changes
            ticket = self._meet(m.Meet(call, pull), {})
            for machine in self.machines:
                machine.install(ticket)
            loads = counts_of(ticket).loads
            if loads > self.adopted_loads:  # Another worker has loaded.
                self.adopt_load(self.read_worker_state(self.router(self.timeout_s)), None)
            self.adopted_loads = loads

    def collective(self, request: m.Meet) -> m.Met:
        """Unlike a barrier it changes no parameter, unless this worker has sat steps out."""
        with self.operation_lock:
            for machine in self.machines:
                machine.before_collective()
            # The other shards need only know that this worker waits.
            ticket = self._meet(m.Meet(request.call, m.Pull()), {COORDINATOR: request})
            assert ticket.replies is not None
            if (reply := ticket.replies[COORDINATOR]).is_late:
                raise FleetError(
                    f"{request.call} was held while worker {self.rank.index} was cut off from "
                    "server 0, so its result is gone. Training can go on: catch this error, or "
                    "start the worker again."
                )
            for machine in self.machines:
                machine.after_collective()
            return reply

    def end_pass(self, position: bytes) -> None:
        """Records that a pass of `fleet.resumable` is over, if its last batch has had its step."""
        with self.operation_lock:
            stepped = [each for each in self.machines if each.progress.position is self.position]
            if self.position is not None and not stepped:
                return
            self.position = position
            for machine in self.machines:
                machine.resume()
                machine.progress.position = position
            # In geo mode it goes with the next exchange, which the last local steps wait for too.
            if not any(plan.steps_locally for plan in self.plans):
                self.router(self.timeout_s).broadcast(m.SetPosition(position))

    def adopt_load(self, files: m.WorkerState, places: dict[str, str] | None) -> None:
        """Takes up the values that a load has put on the servers."""
        self.reads.min_seq, self.has_worker_state = self.client.seq, bool(files)
        self.position = None
        worker_state.set_buffers(self.plans, files, only_new_models=False)
        for machine in self.machines:
            machine.after_load()
            worker_state.set_optimizer_state(machine.plan, files, places)

    def stop(self) -> None:
        """Brings the trained values back and leaves. It leaves even if the former fails."""
        # The steps run last to first, even after an error.
        with self.operation_lock, contextlib.ExitStack() as steps:
            if not self.client.is_closed:
                steps.callback(self.connection.launch.check_tables, self.adopted_loads > 0)
                steps.callback(self._leave, False, self.timeout_s)
                self.connection.note_finishing()
            for machine in () if self.client.failure else reversed(self.machines):
                steps.callback(machine.finish)

    def leave_at_exit(self) -> None:
        """Other threads may be in a barrier that never ends, so their waits are cut short."""
        self.client.exiting_thread = threading.get_ident()
        # An interactive interpreter keeps `last_value` from any earlier exception.
        has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        is_clean = not has_failed and self.client.failure is None
        try:
            with contextlib.ExitStack() as steps:
                steps.callback(
                    self._leave, has_failed, _FAREWELL_S if has_failed else self.timeout_s
                )
                unsent = [m for m in self.machines if is_clean and m.plan.steps_locally]
                if unsent and self.operation_lock.lock.acquire(timeout=_FAREWELL_S):
                    for machine in unsent:
                        steps.callback(machine.flush)
                elif unsent:
                    log.warning(
                        "this worker ends while another of its threads is computing a step, "
                        "so its last local steps may be lost. Join that thread first."
                    )
        except FleetError as error:
            if is_clean:
                log.warning("this worker ended without reaching its servers: %s", error)

    @contextlib.contextmanager
    def _keeping_graphs(self) -> Iterator[None]:
        """A loss from before the block stays valid, as the weights that it used are put back."""
        groups = [group for plan in self.plans for group in plan.dense if group.is_in_a_graph()]
        in_use = [parameter for group in groups for parameter in group.parameters]
        earlier = {id(parameter): parameter.detach().clone() for parameter in in_use}
        with keeping_versions(in_use):
            yield
        for group in (group for plan in self.plans for group in plan.dense):
            if any(id(parameter) in earlier for parameter in group.parameters):
                group.fall_behind(earlier)

    def _retire(self, replaced: list[StepMachine], successor: str, taken: set[int]) -> None:
        """Every worker brings the trained values home, and then the servers drop the tables."""
        self.barrier(call := "distributed_optimizer with a fresh optimizer")
        self.forget_guesses()
        for machine in replaced:
            machine.finish(successor)
            self.machines.remove(machine)
            self.plans.remove(machine.plan)
            for spec, parameter, _ in machine.plan.entries:
                if id(parameter) not in taken and spec.kind != "named":
                    log.warning(
                        "the fresh %s leaves out parameters such as %s. They keep their trained "
                        "values, but a checkpoint holds those only if the model was passed to "
                        "fleet.distributed_model().", successor, spec.name or spec.place,
                    )  # fmt: skip
                    break
        router = self.router(self.timeout_s)
        for shard, met in enumerate(router.wait(self._meet(m.Meet(call, m.Pull()), {}))):
            for machine in () if met.is_late else replaced:
                router.call({shard: m.DropOptimizer(machine.plan.key, met.barriers_passed)})
        self._meet(m.Meet(call, m.Pull()), {})

    def _meet(self, request: m.Meet, special: Mapping[int, m.Meet]) -> Ticket[m.Met]:
        """Waits until every running worker is in the same call."""
        for machine in self.machines:
            machine.resume()
        router = self.router(self.timeout_s)
        parts = {**router.to_all(request), **special}
        ticket = self.client.submit(
            {
                shard: replace(each, first_barrier=self.first_barrier)
                for shard, each in parts.items()
            }
        )
        with self.operation_lock.lent():
            router.wait(ticket)
        self.reads.min_seq = self.client.seq
        for machine in self.machines:
            machine.progress.update(ticket.by_shard(), installs=False)
        self.warn_of_lost(request.call, ticket)
        return ticket

    def _leave(self, has_failed: bool, timeout_s: float) -> None:
        try:
            self.router(timeout_s).broadcast(m.Leave(has_failed))  # It comes after every push.
        finally:
            self.machines, self.plans = [], []
            self.connection.close(timeout_s)


_job: Job | None = None  # The running job, or the one that last ran. A server has none.
server_strategy: DistributedStrategy | None = None  # It is set once a script has begun as a server.
_starting = threading.RLock()


def in_helper_process() -> bool:
    """Whether this is a DataLoader's worker, or a spawned child that imports the script again.

    Such a process must not join, since it would do so in its parent's name.
    """
    return is_importing_main() or get_worker_info() is not None


def existing() -> Job | None:
    return _job


def is_started() -> bool:
    return server_strategy is not None or (_job is not None and not _job.client.is_closed)


def start(rank: Rank, strategy: DistributedStrategy) -> None:
    global _job, server_strategy
    with _starting:
        if is_started():
            if rank != ranks.chosen:
                raise ConfigurationError(
                    f"fleet.init() asks for {rank}, but this process has begun as {ranks.chosen}. "
                    "Call fleet.init() once, before the first lookup or optimizer."
                )
            return
        if _job and (rank.worker_num > 1 or is_torchrun()):
            raise ConfigurationError(
                "fleet.init() came after fleet.stop_worker(), but the servers still hold the "
                "first job's tables. Only a script that runs alone can start a second job: "
                "launch each one by itself."
            )
        if rank.is_worker:
            _job = Job(rank, strategy, Connection(rank, strategy.timeout_s))
        else:
            _job, server_strategy = None, strategy
        ranks.chosen = rank


def if_worker(strategy: DistributedStrategy | None = None) -> Job | None:
    """The running job, which starts here if `fleet.init()` was left out. A server gets None.

    A script runs the same lines as a server, and there most calls do nothing.
    """
    if _job is None and server_strategy is None:
        if in_helper_process():
            raise helper_process_error()
        timeout_s = (strategy or DistributedStrategy()).timeout_s
        start(ranks.find_rank(None, None), DistributedStrategy(timeout_s=timeout_s))
    if _job and _job.client.is_closed:  # A new job would look like tables that lost their rows.
        raise stopped_error()
    return _job


def current() -> Job:
    if job := if_worker():
        return job
    raise only_for_workers_error()


def access() -> Access | None:
    return job.access() if (job := if_worker()) else None


def at_exit() -> None:
    if _job and _job.client.in_own_process:
        if not _job.client.is_closed:
            _job.leave_at_exit()
        _job.connection.linger_at_exit(_job.timeout_s)
