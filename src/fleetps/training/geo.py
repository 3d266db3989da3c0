"""Geo mode: `k_steps` local steps, and then an exchange of the changes."""

import logging
import math
from collections.abc import Collection, Iterator
from typing import Any

from fleetps.client.client import Ticket
from fleetps.dense.group import DenseGroup
from fleetps.embedding.gradient import Taken
from fleetps.embedding.table import Table
from fleetps.protocol import messages as m
from fleetps.protocol.specs import native_settings
from fleetps.training.local_rows import LocalRows
from fleetps.training.modes import ServerStep, StepInput
from fleetps.training.push import Gradients
from fleetps.util import signals
from fleetps.util.text import is_milestone
from fleetps.util.torch_compat import version_of

log = logging.getLogger(__name__)


class GeoStep(ServerStep):
    """Dense parameters and stock tables step on the worker. Named tables push as in async mode."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps = self._updates = 0  # These count from the last exchange.
        self._dropped_exchanges = self._installed_seq = 0
        self._versions: list[int] | None = None  # The dense parameters', as fleetps left them.

    def compute(self, step: StepInput) -> tuple[Any, Gradients]:
        if self._plan.rule.runs_on_worker:
            self.send_edits()
            return self._step_on_worker(step), Gradients(is_update=True)
        gradients = self._gradients(step)
        self.send_edits()
        if gradients.is_update:
            self._plan.settings()  # This refuses a non-finite rate before it can do harm.
            self._step_dense()
        return None, gradients

    def send(self, gradients: Gradients) -> int | None:
        settings, remote = self._plan.settings(), Gradients()
        self._versions = self._dense_versions()
        self._worker.reads.max_updates = math.inf  # Here dense weights lag the rows by design.
        for table, group, taken in gradients.rows:
            if not isinstance(table.source, LocalRows):
                remote.rows.append((table, group, taken))
                continue
            assert group is not None
            rule = native_settings(settings[group], taken.is_dense)
            overflowed = table.source.train(rule, taken.routed.ids, taken.sums)
            if overflowed is not None:
                self.pipeline.note_overflow(table.key, overflowed)
        self._steps, self._updates = self._steps + 1, self._updates + gradients.is_update
        self._progress.global_step += gradients.is_update
        self._progress.clock += 1
        if self._steps >= self.strategy.k_steps:
            self._send_changes(remote)
            return 0
        if all(isinstance(table.source, LocalRows) for table in self._plan.tables):
            return None
        with signals.critical:
            self.pipeline.send(remote, settings, m.Pull(), None, self.strategy.max_pending)
        return self.strategy.max_pending

    def pull(self) -> m.Pull:
        changes = [(table.key, self._installed_seq) for table, _ in self._local()]
        return m.Pull(super().pull().dense, [], changes)

    def install(self, ticket: Ticket[m.Pulled]) -> None:
        """Between exchanges, a reply has no weights, and an earlier exchange's is out of date."""
        assert ticket.replies is not None
        if ticket.kind is m.Update or self._steps:
            return
        with signals.critical:
            super().install(ticket)
            for table, rows in self._local():
                for reply in ticket.replies:
                    rows.set_rows(*reply.changes[table.key])
            for stock in self._plan.stock_tables:
                stock.expire()
            self._installed_seq, self._versions = ticket.seq, self._dense_versions()

    def send_edits(self, unedited: Collection[DenseGroup] = (), before_wait: bool = False) -> None:
        """Only a load replaces the servers' values. Any other edit is one more local change."""
        is_edited = self._versions not in (None, self._dense_versions())
        if is_edited and not (self._told_of_edits or any(g.loaded for g in self._plan.dense)):
            self._told_of_edits = True
            log.warning(
                "worker %d edited a parameter of %s outside its optimizer. In geo mode that is "
                "averaged with the other workers' changes; load_state_dict() sets values for all.",
                self._worker.rank.index, self._plan.key,
            )  # fmt: skip
        super().send_edits()

    def flush(self, before_wait: bool = False) -> None:
        super().flush()
        with signals.critical:
            self._send_changes(Gradients())
            if ticket := self.pipeline.collect(0):
                self.install(ticket)

    def before_save(self) -> None:
        self.flush()

    def discard_changes(self) -> None:
        for _, rows in self._local():
            rows.take_changes()
        self._steps = self._updates = 0
        super().discard_changes()

    @property
    def has_local_changes(self) -> bool:
        return self._steps > 0 or super().has_local_changes

    def note_new_groups(self) -> None:
        self._versions = None

    def _local(self) -> Iterator[tuple[Table, LocalRows]]:
        return ((t, t.source) for t in self._plan.tables if isinstance(t.source, LocalRows))

    def _dense_versions(self) -> list[int]:
        return [version_of(p) for group in self._plan.dense for p in group.parameters]

    def _step_dense(self) -> None:
        """Steps the inner optimizer, with the tables hidden from it."""
        groups, tables = self._plan.optimizer.param_groups, self._plan.tables
        held, hidden = [group["params"] for group in groups], {id(t.placeholder) for t in tables}
        try:
            for group in groups:
                group["params"] = [p for p in group["params"] if id(p) not in hidden]
            self._step_inner()
        finally:
            for group, parameters in zip(groups, held, strict=True):
                group["params"] = parameters

    def _send_changes(self, remote: Gradients) -> None:
        """Sends a share of this worker's changes, so that the servers hold the workers' mean."""
        self.send_edits()
        settings, share = self._plan.settings(), 1 / max(self._progress.training, 1)
        with signals.critical:
            dense = [(group, *group.changes()) for group in self._plan.dense]
            moved = [(table, None, Taken(*rows.take_changes())) for table, rows in self._local()]
            changes = Gradients([*dense], [*moved])
            for group in self._plan.dense:  # If the wait is cut short, they must not go again.
                group.revert(group.all)
            if problem := changes.find_nonfinite():
                changes, self._updates = Gradients(), 0
                self._warn_of_dropped_steps(problem)
            for values in (*(part[2] for part in dense), *(part[2].sums for part in changes.rows)):
                values.mul_(share)
            stamps = self._progress.stamps(self._updates * share, 0, False)
            self._steps = self._updates = 0
            both = Gradients(changes.dense, changes.rows + remote.rows, dense_are_changes=True)
            self.pipeline.send(both, settings, self.pull(), stamps, 0)

    def _warn_of_dropped_steps(self, problem: str) -> None:
        self._dropped_exchanges += 1
        if is_milestone(self._dropped_exchanges):
            log.warning(
                "worker %d drops its steps since the last exchange (%d times so far): the change "
                "to %s. Lower the learning rate or clip the gradients.",
                self._worker.rank.index, self._dropped_exchanges, problem,
            )  # fmt: skip
