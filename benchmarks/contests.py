"""Who races whom. Each contest prints its teams' times, and yields its ratios."""

from collections.abc import Iterator
from pathlib import Path

import teams
from arena import contest
from targets import Result, print_turns, times

STEPS = 200  # Of each worker, in a round.
TCP = {"FLEETPS_SHARED_MEMORY": "0"}
OURS, OURS_TCP, FLOOR = "fleetps", "fleetps, TCP alone", "no table and no network"


def peers(rounds: int, chart: Path | None = None) -> Iterator[Result]:
    paddle, rpc, torchrec = "Paddle Fleet 2.6, tuned", "torch RPC, hand-tuned", "TorchRec 1.8"
    everyone = [
        teams.floor(FLOOR, 2),
        teams.ours(OURS, 2),
        teams.ours(OURS_TCP, 2, **TCP),
        teams.torch_rpc(rpc, 2),
        teams.torchrec(torchrec, 2),
        teams.paddle(paddle, 2),
    ]
    print_turns("1 server and 2 workers", turns := contest(everyone, rounds, STEPS))
    if chart:
        import charts  # matplotlib takes a while.

        charts.draw_speeds(turns, chart)
    for ours in (OURS, OURS_TCP):
        for peer, goal in ((paddle, 2.0), (rpc, 1.25), (torchrec, 1.5), (FLOOR, 0.75)):
            yield Result(f"{ours}: speed over {peer}", times(turns, peer, ours), goal)
        cpu = times(turns, ours, paddle, "server_ms")
        yield Result(f"{ours}: server CPU over Paddle's", cpu, at_most=1 / 3)


def scripts(rounds: int) -> Iterator[Result]:
    separate, unfetched, empty = "26 tables", "no prefetch", "the floor, with 26 empty modules"
    for workers, label in ((1, "1 worker"), (2, "2 workers")):
        everyone = [
            teams.ours(OURS, workers),
            teams.ours(separate, workers, "--separate-tables"),
            teams.ours(unfetched, workers, "--no-prefetch"),
        ]
        if workers == 1:
            everyone += [
                teams.floor(FLOOR, 1),
                teams.floor(empty, 1, 26),
                teams.ours(OURS_TCP, 1, **TCP),
            ]
        print_turns(f"1 server and {label}", turns := contest(everyone, rounds, STEPS))
        for ours in (OURS, OURS_TCP) if workers == 1 else ():
            yield Result(f"{ours}, 1 worker: speed over the floor", times(turns, FLOOR, ours), 0.92)
        for variant in (separate, unfetched):
            what = f"{variant}, {label}: speed over one prefetched table"
            yield Result(what, times(turns, OURS, variant), 0.85)


def plain(rounds: int) -> Iterator[Result]:
    goals = {
        teams.plain("plain", 2): 0.55,
        teams.plain("plain, TCP alone", 2, **TCP): None,
        teams.plain("plain, 8 servers, TCP alone", 2, servers=8, **TCP): 0.4,
        teams.plain("plain, under fleet.prefetch(loader)", 2, "--prefetch"): 0.62,
    }
    turns = contest([teams.floor(FLOOR, 2), *goals], rounds, STEPS // 2)
    print_turns("26 tables in a module, and 2 workers", turns)
    for team, goal in goals.items():
        yield Result(f"{team.name}: speed over the floor", times(turns, FLOOR, team.name), goal)


def wire(rounds: int) -> Iterator[Result]:
    dtypes = "float32", "bfloat16"
    pair = [teams.ours(dtype, 1, "--wire-dtype", dtype, **TCP) for dtype in dtypes]
    print_turns("1 server and 1 worker, TCP alone", turns := contest(pair, rounds, STEPS))
    for dtype in dtypes:
        yield Result(f"MB a step as {dtype}", [turn.loopback_mb for turn in turns[dtype]])


def kernels(rounds: int) -> Iterator[Result]:
    for peer, label, rule, dim, goal in (
        ("fbgemm", "FBGEMM", "adagrad", 16, 1.5),
        ("fbgemm", "FBGEMM", "adagrad", 64, 1.5),
        ("torch", "SparseAdam", "adam", 16, None),
    ):
        pair = [
            teams.table_alone(label, peer, rule, dim),
            teams.table_alone(OURS, "fleetps", rule, dim),
        ]
        what = f"lookup and {rule} update, dim {dim}"
        print_turns(what.capitalize(), turns := contest(pair, rounds, STEPS // 2))
        yield Result(f"{what}: speed over {label}", times(turns, label, OURS), goal)


def growth(rounds: int) -> Iterator[Result]:
    """The large table takes 12 GB."""
    small, large = "5 million rows", "50 million rows"
    growing = teams.grown(large, 50_000_000)

    def in_turn() -> Iterator[teams.Team]:  # Nothing else runs while the large one grows.
        yield growing
        yield teams.grown(small, 5_000_000)

    print_turns("100,000 uniform ids a step", turns := contest(in_turn(), rounds, 20))
    each_row = times(turns, large, small, "server_ms")
    yield Result(f"server CPU a row, at {large} over {small}", each_row, at_most=1.3)
    yield Result(f"the longest request, ms, on the way to {large}", growing.findings, at_most=100)


def clients(rounds: int) -> Iterator[Result]:
    for ours, variables in ((OURS, {}), (OURS_TCP, TCP)):
        pair = [teams.light(f"{count} light clients", count, **variables) for count in (32, 2)]
        print_turns(ours, turns := contest(pair, rounds, 640))
        cpu = times(turns, *turns, "server_ms")
        yield Result(f"{ours}: server CPU a step, 32 clients over 2", cpu, at_most=1.2)


def dense(rounds: int) -> Iterator[Result]:
    bare = "ZeroMQ echo and fused Adam"
    everyone = [teams.bare_dense(bare), teams.large_dense(OURS), teams.large_dense(OURS_TCP, **TCP)]
    print_turns("60 million dense parameters", turns := contest(everyone, rounds, 3))
    for ours in (OURS, OURS_TCP):
        what = f"{ours}: a dense step's time over the bare one's"
        yield Result(what, times(turns, ours, bare), at_most=1.3)
