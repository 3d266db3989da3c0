"""How far one optimizer has come, on this worker and in the whole job."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetps.wire.codec import Message


class Staleness(NamedTuple):
    """How many updates the servers made between giving out weights and getting their gradient."""

    last: int = 0
    mean: float = 0.0
    max: int = 0


class Progress:
    def __init__(self, key: str, servers: int) -> None:
        self.key = key
        self.global_step = 0
        self.staleness = Staleness()
        self.clock = 0  # Steps taken here, dropped ones too. Meeting the others moves it on.
        self.floor = 0  # Under a bound, a clock that every running worker is known to have reached.
        self.training = 1  # The workers that, as last heard, run and are in no meeting.
        self._seen: list[float] = [0] * servers  # Each one's global step in the weights held here.
        self._measured = 0

    def stamps(self, weight: float, needs_floor: int, lookahead: bool) -> list[Message]:
        """The `step` of each server's request."""
        common = {
            "optimizer": self.key,
            "weight": weight,
            "clock": self.clock,
            "needs_floor": needs_floor,
            "lookahead": lookahead,
        }
        return [common | {"seen": seen} for seen in self._seen]

    def has_missed_steps(self) -> bool:
        return self.global_step > self._seen[0]

    def measure(self, replies: Sequence[Message]) -> None:
        if "staleness" in replies[0]:
            last = round(max(reply["staleness"] for reply in replies))
            _, mean, most = self.staleness
            self._measured += 1
            self.staleness = Staleness(last, mean + (last - mean) / self._measured, max(most, last))

    def hear(self, replies: Sequence[Message], unanswered: int = 0, installs: bool = True) -> None:
        """`unanswered` counts this worker's later updates, which those replies do not."""
        steps, floors = zip(*(reply["progress"][self.key] for reply in replies), strict=True)
        self.global_step = max(self.global_step, int(steps[0] + 1e-6) + unanswered)
        self.clock = max(self.clock, min(floors))
        self.training = replies[0].get("training", self.training)
        if installs:  # The bound is on the weights, so it counts only what is in them.
            self._seen, self.floor = list(steps), min(floors)
