"""Contenders timed in turn, because a machine's speed drifts more than they differ."""

import statistics
import time
from collections.abc import Callable, Sequence

from ctr26 import IDS_A_SLOT, Batch, make_batches

Contender = Callable[[Sequence[Batch]], None]


def race(
    contenders: dict[str, Contender],
    rounds: int,
    steps: int,
    rows_a_slot: int = IDS_A_SLOT,
    untimed: Contender | None = None,
) -> dict[str, list[float]]:
    """Each contender's milliseconds a step in each round, after one round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        batches = make_batches(steps, number, rows_a_slot)
        if untimed:
            untimed(batches)
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            contenders[name](batches)
            times[name].append((time.perf_counter() - start) / steps * 1000)
    return {name: each[1:] for name, each in times.items()}


def report(title: str, times: dict[str, list[float]]) -> None:
    """Prints medians, and each contender's speed over the first one's, round by round."""
    tabulate(title, times, "ms a step", "speed", lambda first, each: first / each)


def tabulate(
    title: str,
    times: dict[str, list[float]],
    unit: str,
    heading: str,
    ratio: Callable[[float, float], float],
) -> None:
    """`ratio` takes the first contender's time and another's, of one round."""
    print(f"\n{title:<52}{unit:>10}{heading:>8}   range")
    reference = next(iter(times.values()))
    for name, each in times.items():
        ratios = [ratio(*pair) for pair in zip(reference, each, strict=True)]
        print(
            f"  {name:<50}{statistics.median(each):>10.2f}{statistics.median(ratios):>8.2f}"
            f"   {min(ratios):.2f} to {max(ratios):.2f}"
        )
