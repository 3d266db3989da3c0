"""`fleetps.multinomial` beside torch's routes, on the CPU or a GPU."""

import time
from collections.abc import Callable

import torch
from timing import tabulate

import fleetps

Call = Callable[[], object]
# Rows, categories and samples, without replacement.
CASES = [(64, 30_001, 1), (8, 151_936, 1), (4096, 18, 1), (1, 2, 1), (1, 1_000_000, 1000)]
BURST_S = 0.02


def seconds(call: Call, repeats: int, wait: Call) -> float:
    call()  # So that no contender pays for the caches that the last one emptied.
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def graphed(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def contenders(logits: torch.Tensor, count: int) -> dict[str, Call]:
    """The first is the one that the others are measured by."""
    p, deferred = logits.softmax(-1), fleetps.DeferredCheck(logits.device)
    calls: dict[str, Call] = {}
    if p.is_cuda:
        calls["fleetps, deferred"] = lambda: fleetps.multinomial(p, count, deferred=deferred)
    calls["fleetps"] = lambda: fleetps.multinomial(p, count)
    calls[f"torch.multinomial(p, {count})"] = lambda: torch.multinomial(p, count)
    if count == 1:
        calls["torch.multinomial(p, 2, True)"] = lambda: torch.multinomial(p, 2, True)
    calls["torch.sum(p)"] = p.sum
    if p.is_cuda:
        calls["graph: fleetps, deferred"] = graphed(calls["fleetps, deferred"])
        calls["graph: torch.multinomial"] = graphed(calls[f"torch.multinomial(p, {count})"])
    else:
        calls["fleetps, from logits"] = lambda: fleetps.multinomial(logits, count, logits=True)
    return calls


def run(rounds: int, device: str) -> None:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for rows, columns, count in CASES + [(1024, 151_936, 1)] * (device == "cuda"):
        calls = contenders(torch.randn(rows, columns, device=device), count)
        repeats = {name: int(BURST_S / seconds(call, 2, wait)) + 1 for name, call in calls.items()}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(rounds):
            for name, call in calls.items():
                times[name].append(seconds(call, repeats[name], wait) * 1e6)
        title = f"{count} from each of [{rows}, {columns}] on {device}"
        tabulate(title, times, "µs", "time", lambda first, each: each / first)
