"""Who races whom. Each contest prints its teams' times, and yields its ratios."""

from collections.abc import Iterator
from pathlib import Path

import teams
from arena import contest
from targets import Result, print_turns, times

STEPS = 200  # Of each worker, in a round.
TCP = {"FLEETPS_SHARED_MEMORY": "0"}
OURS, OURS_TCP, FLOOR = "fleetps", "fleetps, TCP alone", "no table and no network"
PLAIN, PLAIN_TCP = "fleetps, plain", "fleetps, plain, TCP alone"
TUNED, TUNED_TCP = "fleetps, tuned", "fleetps, tuned, TCP alone"


def peers(rounds: int, chart: Path | None = None) -> Iterator[Result]:
    paddle, rpc, torchrec = "Paddle Fleet 2.6, tuned", "torch RPC, hand-tuned", "TorchRec 1.8"
    everyone = [
        teams.floor(FLOOR, 2),
        teams.plain(PLAIN, 2),
        teams.plain(PLAIN_TCP, 2, **TCP),
        teams.ours(TUNED, 2),
        teams.ours(TUNED_TCP, 2, **TCP),
        teams.torch_rpc(rpc, 2),
        teams.torchrec(torchrec, 2),
        teams.paddle(paddle, 2),
    ]
    print_turns("1 server and 2 workers", turns := contest(everyone, rounds, STEPS))
    if chart:
        import charts  # matplotlib takes a while.

        charts.draw_speeds(turns, chart)
    goals = {
        (PLAIN, FLOOR): 0.55, (PLAIN_TCP, paddle): 2.0, (PLAIN_TCP, torchrec): 1.3,
        (TUNED, FLOOR): 0.72,
    }  # fmt: skip
    for ours in (PLAIN, PLAIN_TCP, TUNED, TUNED_TCP):
        for peer in (paddle, rpc, torchrec, FLOOR):
            speed = times(turns, peer, ours)
            yield Result(f"{ours}: speed over {peer}", speed, goals.get((ours, peer)))
        cpu, goal = times(turns, ours, paddle, "server_ms"), 0.2 if ours == TUNED_TCP else None
        yield Result(f"{ours}: server CPU over Paddle's", cpu, at_most=goal)


def scripts(rounds: int) -> Iterator[Result]:
    def pair() -> dict[teams.Team, float | None]:
        return {
            teams.plain("plain, under fleet.prefetch(loader)", 2, "--prefetch"): 0.62,
            teams.plain("plain, TCP alone", 2, **TCP): None,
            teams.plain("plain, 8 servers, TCP alone", 2, servers=8, **TCP): 0.4,
        }

    def single() -> dict[teams.Team, float | None]:
        return {teams.ours("tuned, 1 worker", 1): 0.92, teams.plain("plain, 1 worker", 1): None}

    for workers, start in ((2, pair), (1, single)):
        goals = start()
        turns = contest([teams.floor(FLOOR, workers), *goals], rounds, STEPS // 2)
        print_turns(f"Workers: {workers}", turns)
        for team, goal in goals.items():
            yield Result(f"{team.name}: speed over the floor", times(turns, FLOOR, team.name), goal)


def tables(rounds: int) -> Iterator[Result]:
    pair = [teams.many_tables(f"{count} tables", count) for count in (260, 26)]
    print_turns("Tables alone, for each 26 lookups", turns := contest(pair, rounds, STEPS))
    cpu = times(turns, *turns, "cpu_ms")
    yield Result("CPU a looked-up id, with 260 tables over 26", cpu, at_most=1.2)


def messages(rounds: int) -> Iterator[Result]:
    pair = [teams.empty_steps(OURS), teams.bare_echo("ZeroMQ echo")]
    print_turns("A step of one weight", turns := contest(pair, rounds, 2000))
    cpu = times(turns, *turns, "server_ms")
    yield Result("server CPU for such a step, over the echo's", cpu, at_most=1.5)


def threads(rounds: int) -> Iterator[Result]:
    pair = [teams.light(f"--threads {count}", 2, "--threads", count) for count in "12"]
    print_turns("2 light clients", turns := contest(pair, rounds, STEPS))
    yield Result("speed with 2 server threads over 1", times(turns, *turns), 1.6)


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


def buckets(rounds: int) -> Iterator[Result]:
    pair = [teams.deep("in the step", "late", **TCP), teams.deep("during backward", "early", **TCP)]
    print_turns("8 million dense parameters in sync mode", turns := contest(pair, rounds, 10))
    yield Result("speed with gradients sent during backward", times(turns, *turns))
