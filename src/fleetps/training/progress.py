"""How far one optimizer has come, on this worker and in the whole job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleetps.protocol.messages import Pulled, Pushed, Stamp
from fleetps.protocol.placement import COORDINATOR


class Staleness(NamedTuple):
    """How many updates the servers made between giving out weights and getting their gradient."""

    last: int = 0
    mean: float = 0.0
    max: int = 0


Staleness.__module__ = "fleetps.worker.progress"  # Users' pickles name it by this path.


class Progress:
    def __init__(self, key: str, shard_count: int) -> None:
        self.key = key
        self.global_step = 0
        self.staleness = Staleness()
        self.clock = 0  # This worker's steps, with the dropped ones. A barrier may move it on.
        self.floor = 0  # Under a bound, every running worker's clock is known to have reached this.
        self.training = 1  # The number of workers that, as last heard, run and are in no barrier.
        # For each shard, this has its global step when it gave out the weights that are held here.
        self._seen: list[float] = [0] * shard_count
        self._measured = 0
        self.position: bytes | None = None  # The worker's, when this optimizer last stepped.

    def stamps(self, weight: float, needs_floor: int, lookahead: bool) -> list[Stamp]:
        """Makes a step's stamp for each shard. The coordinator's has the position."""
        stamps = [
            Stamp(self.key, weight, s, self.clock, needs_floor, lookahead) for s in self._seen
        ]
        stamps[COORDINATOR].position = self.position
        return stamps

    def has_missed_steps(self) -> bool:
        return self.global_step > self._seen[0]

    def measure(self, replies: Sequence[Pushed]) -> None:
        if replies[0].staleness is not None:
            last = round(max(reply.staleness or 0 for reply in replies))
            _, mean, most = self.staleness
            self._measured += 1
            self.staleness = Staleness(last, mean + (last - mean) / self._measured, max(most, last))

    def update(
        self, by_shard: Mapping[int, Pulled], unanswered: int = 0, installs: bool = True
    ) -> None:
        """`unanswered` counts this worker's later updates, which the replies do not include."""
        each = {shard: reply.progress[self.key] for shard, reply in by_shard.items()}
        floor = min(progress.floor for progress in each.values())
        reached = int(each[COORDINATOR].global_step + 1e-6) + unanswered
        self.global_step, self.clock = max(self.global_step, reached), max(self.clock, floor)
        if (training := by_shard[COORDINATOR].training) is not None:
            self.training = training
        if installs:  # The bound is on the weights, so only what is in them counts.
            self.floor = floor
            for shard, progress in each.items():
                self._seen[shard] = progress.global_step
