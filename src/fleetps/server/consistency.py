"""The consistency modes on a shard. Each object takes one optimizer's steps, from every worker."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from msgspec.structs import replace

from fleetps import _native
from fleetps.coordinator.conditions import Call, Replies, WaitCondition, Waiting, read_for_all
from fleetps.protocol.messages import DensePush, Progress, Push, Pushed, RowPush, Stamp, Step
from fleetps.protocol.specs import RuleSettings
from fleetps.storage.mutations import ApplyPush
from fleetps.storage.shard import Shard

# Look-ahead predicts a worker's next staleness by a moving average with this rate.
_STALENESS_RATE = 0.2


@dataclasses.dataclass(eq=False)
class Policy(WaitCondition):
    key: str
    _shard: Shard
    _global_steps: dict[str, float]  # The registry's, which checkpoints save and load.
    _training: Callable[[], set[int]]  # Gives the workers that run and are in no barrier.
    consistency: str
    floor: int = 0
    # Under a bound, workers state their own clocks, so that no two shards differ on who is ahead.
    clocks: dict[int, int] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return self.key

    @property
    def global_step(self) -> float:
        return self._global_steps.get(self.key, 0)

    @global_step.setter
    def global_step(self, step: float) -> None:
        self._global_steps[self.key] = step

    def progress(self) -> dict[str, Progress]:
        return {self.key: Progress(self.global_step, self.floor)}

    def step(self, call: Call[Step]) -> Pushed | None:
        """Returns the reply, or None if the call must wait."""
        raise NotImplementedError

    def repeat(self, call: Call[Step]) -> Pushed | None:
        """Does the same for a step that is in the tables already, and whose reply was lost."""
        stamp = replace(call.request.stamp, weight=0, position=None)
        step = replace(call.request, push=Push(), stamp=stamp)
        return self.step(dataclasses.replace(call, request=step))

    def level(self) -> None:
        """Notes that all workers have met at a barrier, so none is ahead of another."""

    def _count(self, stamp: Stamp) -> float:
        """Returns the step's staleness: how far the job has come since its weights were read."""
        staleness = max(0, self.global_step - stamp.seen)
        self.global_step += stamp.weight
        return staleness

    def _apply(self, call: Call[Step], staleness: float, lookahead: float = 0) -> Pushed:
        step = call.request
        push = ApplyPush(step.push, step.pull.dense, lookahead, _positions({call.worker: step}))
        reply = self._shard.apply(push, call)
        reply.staleness, reply.progress = staleness, self.progress()
        return self._shard.read(step.pull, call, reply)


@dataclasses.dataclass(eq=False)
class Async(Policy):
    """Applies each push as it comes."""

    expected_staleness: dict[int, float] = dataclasses.field(default_factory=dict)  # By worker.

    def step(self, call: Call[Step]) -> Pushed | None:
        staleness = self._count(stamp := call.request.stamp)
        expected = self.expected_staleness.get(call.worker, staleness)
        expected += _STALENESS_RATE * (staleness - expected)
        self.expected_staleness[call.worker] = expected
        return self._apply(call, staleness, expected if stamp.lookahead else 0)


@dataclasses.dataclass(eq=False)
class Bounded(Async):
    """Applies each push as it comes, and holds the reply while its worker is too far ahead."""

    needs_all, has_applied = False, True
    deadlock_priority = 1  # Only workers that step different optimizers can block each other here.
    _held: dict[int, Pushed] = dataclasses.field(default_factory=dict)

    def step(self, call: Call[Step]) -> Pushed | None:
        self.clocks[call.worker] = call.request.stamp.clock
        self._raise_floor()
        if self._may_go(call.request.stamp):
            return super().step(call)
        push = ApplyPush(call.request.push, positions=_positions({call.worker: call.request}))
        reply = self._held[call.worker] = self._shard.apply(push)
        reply.staleness = self._count(call.request.stamp)
        return None

    def release(self, waiting: Waiting) -> Replies:
        self._raise_floor()
        ready = {w: call for w, call in waiting.items() if self._may_go(call.request.stamp)}
        return self.complete(ready, ready)

    def complete(self, waiting: Waiting, workers: Collection[int]) -> Replies:
        return read_for_all(
            self._shard, waiting, lambda w: replace(self._held.pop(w), progress=self.progress())
        )

    def explain(self, waiting: Waiting, free: Collection[int]) -> tuple[str, Collection[int]]:
        slowest = [w for w in self._training() if self.clocks.get(w, 0) <= self.floor]
        return f"under max_staleness, {self.key} waits for step {self.floor + 1} of", slowest

    def level(self) -> None:
        self.floor = max([self.floor, *self.clocks.values()])

    def _may_go(self, stamp: Stamp) -> bool:
        return stamp.needs_floor <= self.floor

    def _raise_floor(self) -> None:
        slowest = min((self.clocks.get(worker, 0) for worker in self._training()), default=0)
        self.floor = max(self.floor, slowest)


class Sync(Policy):
    """Holds each push until every worker is blocked, and then applies their mean, once."""

    deadlock_priority = 0

    def step(self, call: Call[Step]) -> None:
        return None

    def repeat(self, call: Call[Step]) -> Pushed:
        reply = Pushed(progress=self.progress(), staleness=0)
        return self._shard.read(call.request.pull, call, reply)

    def complete(self, waiting: Waiting, workers: Collection[int]) -> Replies:
        steps: dict[int, Step] = {worker: waiting[worker].request for worker in sorted(waiting)}
        push = ApplyPush(self._mean(steps), positions=_positions(steps))
        outcome, before = self._shard.apply(push), self.global_step
        self.global_step += max(step.stamp.weight for step in steps.values())

        def make_reply(worker: int) -> Pushed:
            # A step is stale only after rounds that went on while its worker was elsewhere.
            staleness = max(0, before - steps[worker].stamp.seen)
            return replace(
                outcome, rows=[], changes={}, progress=self.progress(), staleness=staleness
            )

        return read_for_all(self._shard, waiting, make_reply)

    def explain(self, waiting: Waiting, free: Collection[int]) -> tuple[str, Collection[int]]:
        return f"step {self.global_step + 1:.0f} of {self.key} waits for", free

    def _mean(self, steps: dict[int, Step]) -> Push:
        """A gradient that a worker lacks counts as zeros.

        Sums run in the workers' order, so a job repeats to the bit. The steps' arrays stay as they
        are, because a worker may send them again.
        """
        settings: dict[int, RuleSettings] = {}
        # The furthest worker's scheduler is the one that has seen every round.
        for worker in sorted(steps, key=lambda worker: (steps[worker].stamp.clock, -worker)):
            settings |= enumerate(steps[worker].push.settings)
        dense: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
        rows: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
        for step in steps.values():
            for weights in step.push.dense:
                dense[weights.key, weights.group].append((weights.flags, weights.values))
            for part in step.push.rows:
                for key, ids, values in self._shard.by_table(part):
                    rows[key, part.group].append((ids, values, part.is_dense))
        mean, share = Push(list(settings.values())), 1 / len(steps)
        for (key, group), parts in dense.items():
            mean.dense.append(
                DensePush(key, group, *self._shard.dense[key].scaled_sum(parts, share))
            )
        for (key, group), parts in rows.items():
            *arrays, are_dense = zip(*parts, strict=True)
            ids, gradients = map(np.concatenate, arrays)
            gradients *= share
            ids, sums = _native.sum_rows(ids, gradients, self._shard.sparse[key].dim)
            mean.rows.append(RowPush([key], [len(ids)], group, ids, sums.ravel(), any(are_dense)))
        return mean


class Geo(Policy):
    """Adds each worker's share of its local changes. The reply has what all have changed."""

    def step(self, call: Call[Step]) -> Pushed:
        reply = self._apply(call, self._count(call.request.stamp))
        reply.training = len(self._training())
        return reply


def _positions(steps: dict[int, Step]) -> list[tuple[int, bytes]]:
    return [(w, s.stamp.position) for w, s in steps.items() if s.stamp.position is not None]


POLICIES: dict[str, type[Policy]] = {"async": Async, "bounded": Bounded, "sync": Sync, "geo": Geo}
