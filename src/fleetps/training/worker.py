"""A worker's connection to its job, and the state that all of its optimizers share."""

import contextlib
import copy
import logging
import threading
from collections.abc import Iterator
from typing import Any

from fleetps.client.client import Client, Ticket
from fleetps.client.router import Router
from fleetps.errors import FleetError, ServerUnavailableError
from fleetps.launch.connection import Connection
from fleetps.launch.ranks import Rank
from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.placement import COORDINATOR
from fleetps.strategy import DistributedStrategy
from fleetps.training.forward_pulls import ForwardPulls
from fleetps.training.plan import Plan
from fleetps.training.pulls import Access, Reads
from fleetps.training.stats import StepStats
from fleetps.util import signals

log = logging.getLogger(__name__)

_POLL_S = 0.1  # A signal can go unnoticed for this long, while a thread waits for its turn.


class OperationLock:
    """Has a worker's threads take turns at steps, barriers and saves, since it has only one wait.

    A thread that waits for other workers lends its turn to saves. Lookups and the exit never need
    a turn. A thread that waits for one can be interrupted. While the main thread has one, the
    script's signal handlers are postponed.
    """

    def __init__(self, client: Client) -> None:
        self.lock, self._client = threading.RLock(), client
        self._inside: list[int] = []  # The thread of each open operation, even one that has lent.
        self._loan = threading.Lock()  # A thread holds it while its turn is lent.
        self._may_borrow = False

    def __enter__(self) -> None:
        if signals.is_intruding():
            raise FleetError(
                "a signal handler called fleetps while another call waits for a server that does "
                "not answer. Let the handler set a flag, and make the call from the training loop."
            )
        thread, since = threading.get_ident(), self._client.now()
        # From here on, no handler runs in this frame. So the lock is taken here, not in a helper.
        signals.operation.__enter__()
        try:
            while True:
                if self.lock.acquire(timeout=_POLL_S):
                    if not self._inside or self._may_borrow or thread in self._inside:
                        self._inside.append(thread)
                        return
                    self.lock.release()  # It was only lent, so this thread waits for its return.
                    if self._loan.acquire(timeout=_POLL_S):
                        self._loan.release()
                self._keep_waiting(since)
        except BaseException:
            signals.operation.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._inside.remove(threading.get_ident())
        try:
            self.lock.release()
        except RuntimeError:  # The thread was interrupted before it had taken a lent turn back.
            pass
        finally:
            signals.operation.__exit__()

    def is_free(self) -> bool:
        """Whether no thread, this one included, is in an operation."""
        return not self._inside

    def for_saving(self) -> "OperationLock":
        """Returns the same lock, in a form that also takes a turn which is lent."""
        borrower = copy.copy(self)
        borrower._may_borrow = True
        return borrower

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Surrounds a wait for other workers, in which a handler or another thread may save."""
        if self._inside != [threading.get_ident()]:  # An outer operation may be half done.
            with signals.interruptible:
                yield
            return
        with signals.critical, self._loan:
            self.lock.release()
            try:
                with signals.interruptible:
                    yield
            finally:
                since = self._client.now()
                while not self.lock.acquire(timeout=_POLL_S):
                    self._keep_waiting(since)

    def _keep_waiting(self, since: float) -> None:
        """The limit starts anew whenever a server shows that it works on this worker's requests."""
        with signals.interruptible:
            signals.deliver()
        if self._client.now() > max(since, self._client.heard_at) + PEER_TIMEOUT_S:
            raise FleetError(
                f"another thread's step, barrier or save has stood still for {PEER_TIMEOUT_S:.0f} "
                "s, and this one gives up waiting for it. Make such calls from one thread."
            )


class Worker:
    def __init__(self, rank: Rank, strategy: DistributedStrategy, connection: Connection) -> None:
        self.rank, self.connection, self.client = rank, connection, connection.client
        self.strategy = strategy  # It holds for optimizers that are given none, and outside any.
        self.operation_lock, self._forward_pulls = OperationLock(self.client), ForwardPulls()
        self.reads = Reads(self._forward_pulls.fetch)
        self.stats = StepStats(self.client, self.reads, rank.index)
        self.plans: list[Plan] = []  # One for each distributed optimizer, in order.
        self.has_trained = False  # It is True from the first step or save on.
        self.has_worker_state = False  # Whether the servers hold a checkpoint's buffers or state.
        self.adopted_loads = 0  # How many of the job's checkpoint loads this model has taken up.
        self.position: bytes | None = None  # In its data, as `fleet.resumable` last gave it.
        self.first_barrier = 0  # The most barriers that any shard had passed when it joined.
        self._has_joined = False
        self._access: Access | None = None
        self._told_lost: list[int] = []
        launch, placement = connection.launch, self.client.placement
        history = launch.attempt, launch.id, launch.restarts > 0, launch.restarts_alone
        joins = [
            m.Join(placement, server, rank.worker_num, *history) for server in placement.owners
        ]
        # The first real request waits for this one, under the time limit of its own optimizer.
        self._joining = self.client.submit(dict(enumerate(joins)))

    def check_training(self) -> None:
        """Must come before any step, save or export."""
        if not self.has_trained:
            self.connection.launch.check_training(has_loaded=self.adopted_loads > 0)

    def forget_guesses(self) -> None:
        self._forward_pulls.forget()
        for window in self.reads.windows[:]:
            window.forget()

    def router(self, timeout_s: float | None = None) -> Router:
        """Returns a router with that time limit, once the shards have accepted this worker."""
        router = Router(self.client, timeout_s or self.strategy.timeout_s)
        self.client.check()
        if not self._has_joined:
            self._finish_joining(router)
        return router

    def access(self) -> Access:
        """Tables that no optimizer holds share a router, and so their pulls can be joined."""
        router = self.router()
        if self._access is None or self._access.router.timeout_s != router.timeout_s:
            self._access = Access(router, self.reads)
        return self._access

    def read_worker_state(self, router: Router) -> m.WorkerState:
        files = router.ask_coordinator(m.ReadWorkerState()).files
        self.has_worker_state = bool(files)
        return files

    def warn_of_lost(self, subject: str, ticket: Ticket[Any]) -> None:
        if (lost := ticket.responses[COORDINATOR].lost) and lost != self._told_lost:
            self._told_lost = lost
            log.warning(
                "%s went on without workers %s, which died or are cut off. See their logs.",
                subject, lost,
            )  # fmt: skip

    def _finish_joining(self, router: Router) -> None:
        welcomes, shards = router.wait(self._joining), range(router.shard_count)
        names = list(map(self.client.name_server_of, shards))
        job_has_tables = self.connection.launch.has_tables or any(w.is_filled for w in welcomes)
        # A new process must not mistake a server that has lost its tables for a new one.
        if job_has_tables and any(welcome.is_blank for welcome in welcomes):
            # A table is on every shard before it is filled on any, so asking again has no race.
            for shard, tables in enumerate(router.broadcast(m.CountTables())):
                if not tables.value:
                    self.client.failure = ServerUnavailableError(
                        f"{names[shard]} has no tables, but the job has: "
                        f"{self.client.explain_loss_of(shard)}, and has lost them. Start it with "
                        "--restore, or stop all the servers and start them and the job again."
                    )
                    raise self.client.failure
        counts = [counts_of(self._joining, shard) for shard in shards]
        self._has_joined, self.adopted_loads = True, counts[COORDINATOR].loads
        self.first_barrier = max(welcome.barriers_passed for welcome in welcomes)
        most = max(each.updates for each in counts)
        for name, welcome, each in zip(names, welcomes, counts, strict=True):
            lacking = _count_lacking(welcome, welcomes)
            lacking = most - each.updates if lacking is None else lacking
            if welcome.restored_from and lacking:
                log.warning(
                    "%s came back from %s. It lacks %d updates that another has.",
                    name, welcome.restored_from, lacking,
                )  # fmt: skip


def _count_lacking(welcome: m.Welcome, welcomes: list[m.Welcome]) -> int | None:
    """Where steps skip shards, only those that share an optimizer can be compared."""
    if welcome.global_steps is None:
        return None
    others = [each.global_steps or {} for each in welcomes]
    steps = welcome.global_steps.items()
    return round(sum(max(other.get(key, 0) for other in others) - step for key, step in steps))


def counts_of(ticket: Ticket[Any], shard: int = COORDINATOR) -> m.Counts:
    return ticket.responses[shard].counts or m.Counts()
