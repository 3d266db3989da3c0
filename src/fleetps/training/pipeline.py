"""One optimizer's pushes in flight: sending them with the next pulls, and collecting replies."""

import logging
from collections import deque
from collections.abc import Collection, Sequence

from fleetps.client.client import Ticket
from fleetps.client.router import RoutedUpdate
from fleetps.embedding.table import name_id
from fleetps.errors import TableFullError
from fleetps.protocol import messages as m
from fleetps.protocol.specs import RuleSettings
from fleetps.training.plan import Plan
from fleetps.training.progress import Progress
from fleetps.training.pulls import note_sent
from fleetps.training.push import Gradients
from fleetps.training.worker import Worker
from fleetps.util import signals
from fleetps.util.text import is_milestone

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, worker: Worker, plan: Plan) -> None:
        self._worker, self._plan, self._router = worker, plan, plan.router
        self.progress = Progress(plan.key, plan.router.shard_count)
        self.is_held = False  # Whether the shards may hold the last push for other workers.
        # Each unanswered push comes with whether it is an update. A step that was dropped is none.
        self._pending: deque[tuple[Ticket[m.Pushed], bool]] = deque()
        # This many lookups had asked the servers for their rows by the time of the last step.
        self._on_demand = worker.reads.on_demand
        self.shards: Collection[int] | None = None  # If it is set, steps skip all other shards.
        self._overflows = 0
        # A full server's message that new ids got no rows is kept here, until a step raises it.
        self._full: str | None = None

    @property
    def unanswered_updates(self) -> int:
        return sum(is_update for _, is_update in self._pending)

    def send(
        self,
        gradients: Gradients,
        settings: list[RuleSettings],
        pull: m.Pull,
        stamps: Sequence[m.Stamp] | None,
        keep: int,
        is_rounded: bool = False,
    ) -> None:
        """`keep` is the number of pushes that the caller will leave unanswered."""
        reads, seqs = self._worker.reads, [ticket.seq for ticket, _ in self._pending]
        windows = reads.windows[:]
        pulls = [p for window in windows for p in window.pulls_for_step(self._router, seqs, keep)]
        # As many lookups are likely to follow this push as came before it.
        lookups, self._on_demand = reads.on_demand - self._on_demand, reads.on_demand
        requests, stats = [p.request for p in pulls], self._worker.stats.report()
        update = RoutedUpdate(
            settings, *gradients.routed(), pull, requests, lookups if keep else 0, stats
        )
        ticket = self._router.send_update(update, stamps, is_rounded, self.shards)
        note_sent(pulls, ticket)
        reads.pushes += 1
        self._pending.append((ticket, gradients.is_update))

    def collect(self, keep: int) -> Ticket[m.Pushed] | None:
        """Waits until at most `keep` pushes are unanswered. Returns the last that it waited for."""
        collected = None
        while len(self._pending) > keep:
            ticket = self._pending[0][0]
            # A handler may save here, and even collect this push.
            with self._worker.operation_lock.lent() if self.is_held else signals.interruptible:
                replies = self._router.wait(ticket)
            collected = ticket if self._pending and self._pending[0][0] is ticket else None
            if collected:
                self._pending.popleft()
                self._note(ticket, replies)
        self.is_held = False
        return collected

    def preload(self, keep: int) -> bool:
        """Starts copying to the GPU the weights that this step will install, if they have come.

        Returns False if it is worth asking again.
        """
        if not 0 < keep <= len(self._pending):
            return True
        if not self._router.client.has_answered(ticket := self._pending[-keep][0]):
            return False
        self._router.wait(ticket)
        for group in self._plan.dense:
            group.preload(ticket.by_shard())
        return True

    def note_overflow(self, key: str, where: int) -> None:
        self._overflows += 1
        if not is_milestone(self._overflows):
            return
        names = [group.label(where) for group in self._plan.dense if group.key == key]
        names += [f"{name_id(where)} of {t.label}" for t in self._plan.tables if t.key == key]
        log.warning(
            "an update of %s would have overflowed, so those weights kept their old values (%d "
            "such steps on worker %d). Lower the learning rate or clip the gradients.",
            names[0], self._overflows, self._worker.rank.index,
        )  # fmt: skip

    def raise_if_full(self) -> None:
        if full := self._full:
            self._full = None
            raise TableFullError(f"{full} The rest of the step was applied.")

    def warn_if_full(self) -> None:
        if self._full:
            log.warning("in the last steps of worker %d, %s", self._worker.rank.index, self._full)

    def _note(self, ticket: Ticket[m.Pushed], replies: list[m.Pushed]) -> None:
        self.progress.measure(replies)
        self._worker.reads.pushes += 1
        self._worker.warn_of_lost("a step", ticket)
        for source in self._plan.remote_rows:
            if ticket.seq > source.min_seq:
                source.min_seq = ticket.seq
        if overflows := [overflow for reply in replies for overflow in reply.overflows]:
            self.note_overflow(*overflows[0])
        for reply in replies:
            self._full = reply.full or self._full
