"""Deltas, live serving and resuming. The files go to the temporary folder, which TMPDIR chooses."""

import contextlib
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import arena
import ctr26
import numpy as np
import psutil
import teams
import torch
from checkpoint import ROWS, ROWS_A_STEP, start, timed
from online_roles import BATCHES, SlotTables, join
from publishing import Publisher
from targets import Result, print_turns, times
from tower import in_torch

import fleetps
from fleetps import fleet
from fleetps.formats import delta
from fleetps.formats.export import EXPORT
from fleetps.persistence import export

ROLES = [sys.executable, arena.HERE / "online_roles.py"]
PUBLISH_S, FRESHNESS_S = 0.25, 35
FRESH_DELTAS = 70  # A base is due after so many. It would take about 400, and a run of minutes.
STEPS = 360  # Of all workers together, in a round.
DELTAS_A_ROUND = 3


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.*"))


def line_of(process: subprocess.Popen, team: arena.Team) -> str:
    """Reads the next line that the process prints, unless that takes a minute."""
    (timer := threading.Timer(60, process.kill)).start()
    try:
        return process.stdout.readline() or team.fail()
    finally:
        timer.cancel()


@contextlib.contextmanager
def leaving() -> Iterator[None]:
    """The worker must leave before its server ends, or it would wait for that at its exit."""
    try:
        yield
    finally:
        fleet.stop_worker()


def delta_cost(rounds: int) -> Iterator[Result]:
    """Each round trains a random 1% of the rows, and writes a delta and a full export."""
    seconds, sizes = [], []
    with tempfile.TemporaryDirectory() as name, arena.server() as (endpoint, _), leaving():
        chain, full = Path(name, "chain"), Path(name, "full")
        (table, optimizer), ids = start(endpoint), torch.randint(-(2**63), 2**63 - 1, (ROWS,))
        for part in ids.split(ROWS_A_STEP):
            optimizer.minimize(table(part).sum())
        fleet.save_inference_model(chain, model=table, delta=True)
        for _ in range(rounds):
            for part in (changed := ids[torch.randperm(ROWS)[: ROWS // 100]]).split(10_000):
                optimizer.minimize(table(part).sum())
            fleet.barrier_worker()
            before = bytes_in(chain)
            delta_s = timed(lambda: fleet.save_inference_model(chain, model=table, delta=True))
            for path in full.rglob("*.*"):  # Removing the last one is no part of an export.
                path.unlink()
            seconds.append((delta_s, timed(lambda: fleet.save_inference_model(full, model=table))))
            sizes.append((bytes_in(chain) - before, bytes_in(full)))
        served = fleetps.load_inference_model(fleetps.SparseEmbedding("large", ctr26.DIM), chain)
        if not served(changed).equal(table(changed)):
            raise SystemExit("the deltas lack rows, so the figures mean nothing")
    for kind, each_s, nbytes in zip(("A delta", "A full export"), zip(*seconds), sizes[-1]):  # noqa: B905
        print(f"{kind} of {ROWS:,} rows: {statistics.median(each_s):.3f} s, {nbytes / 1e6:.1f} MB")
    for what, pairs, goal in (("time", seconds, 5), ("bytes", sizes, 2)):
        percents = [100 * part / whole for part, whole in pairs]
        yield Result(f"a delta's {what}, in percent of a full export's", percents, at_most=goal)


def freshness() -> Iterator[Result]:
    """Worker 1 trains CTR-26. This one publishes, and at random times adds 1 to a marked row."""
    with contextlib.closing(arena.Team("the live job", 0)) as team, leaving():
        endpoint, folder = team.serve(), Path(team.folder.name, "exported")
        model, optimizer, marking = join(endpoint, 0)
        for ids in torch.arange(ROWS).split(ROWS_A_STEP):
            model.table.assign(ids, torch.randn(len(ids), ctr26.DIM) / 100)
        fleet.save_inference_model(folder, delta=True)
        trainer = team.start([*ROLES, "train", endpoint], {})
        service = team.start([*ROLES, "serve", folder], {}, stdout=subprocess.PIPE)
        line_of(service, team)
        while not optimizer.global_step:
            if trainer.poll() is not None:
                team.fail()
            time.sleep(0.1)
            fleet.refresh()
        pushes, began, steps = [], time.monotonic(), optimizer.global_step
        publisher = Publisher(str(folder), PUBLISH_S, "thread")
        with mock.patch.object(export, "MAX_DELTAS", FRESH_DELTAS), publisher.running():
            while time.monotonic() < began + FRESHNESS_S:
                time.sleep(random.uniform(0, 0.2))
                marking.minimize(-model.marker(torch.tensor([0])).sum())
                pushes.append((time.monotonic(), EXPORT.read(folder).id))
            time.sleep(PUBLISH_S)
        fleet.save_inference_model(folder, delta=True)
        fleet.refresh()
        rate, seen = (optimizer.global_step - steps) / (time.monotonic() - began), []
        while len(seen) < len(pushes):
            at, count = json.loads(line_of(service, team))
            seen += [at] * (count - len(seen))
    delays = [at - pushed for at, (pushed, _) in zip(seen, pushes, strict=True)]
    late, bases = np.mean(np.array(delays) > 1), len({base for _, base in pushes}) - 1
    print(
        f"{len(delays)} pushes, beside {rate:.0f} steps a second and {bases} new bases: the 90th "
        f"percentile is {np.quantile(delays, 0.9):.2f} s, the longest {max(delays):.2f} s, and "
        f"{late:.1%} are over 1 s"
    )
    yield Result("seconds from an answered push to a prediction", delays, at_most=1)


def training_speed(rounds: int) -> Iterator[Result]:
    for workers in (1, 2):
        everyone = [teams.plain("no deltas", workers)]
        everyone += [
            teams.plain(f"from the {w}", workers, "--deltas", w) for w in ("loop", "thread")
        ]
        turns = arena.contest(everyone, rounds, STEPS // workers)
        print_turns(f"A delta each second, {workers} workers", turns)
        for name in list(turns)[1:]:
            speed = times(turns, "no deltas", name)
            yield Result(f"speed with deltas {name}, {workers} workers", speed, at_least=0.9)


def latency(rounds: int) -> Iterator[Result]:
    """Deltas of a second of CTR-26 each are recorded first, and then land one a second."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _record_deltas(folder, rounds * DELTAS_A_ROUND)
        base = EXPORT.read(folder)
        numbers = iter(range(1, delta.count(folder, base) + 1))
        delta.commit(folder, base.id, 0)
        still = fleetps.load_inference_model(SlotTables(), folder)
        live = fleetps.LiveModel(SlotTables(), folder, poll_s=0.05)
        requests = [
            ctr26.Batch(*(part[:64] for part in batch))
            for batch in in_torch(ctr26.make_batches(500, 1))
        ]
        coming, quantiles = itertools.cycle(requests), {"still": [], "live": []}
        with torch.inference_mode():
            for request in requests:
                still(request), live(request)
            for _ in range(rounds):
                for kind, model in (("still", still), ("live", live)):
                    each_s = []
                    for _ in range(DELTAS_A_ROUND):
                        if model is live:
                            delta.commit(folder, base.id, last := next(numbers))
                        end = time.monotonic() + 1
                        while time.monotonic() < end:
                            each_s.append(timed(lambda m=model: m(next(coming))))
                    quantiles[kind].append(1000 * np.quantile(each_s, [0.5, 0.99, 1]))
                if live.version != base.serial + last:
                    raise SystemExit("the live model fell behind, so the figures mean nothing")
        live.close()
    for kind, each in quantiles.items():
        median, p99, longest = np.median(each, 0)
        print(f"A {kind} model: median {median:.2f} ms, p99 {p99:.2f}, longest {longest:.2f}")
    ratios = (np.array(quantiles["live"]) / np.array(quantiles["still"]))[:, 1].tolist()
    yield Result("a live model's 99th-percentile latency, to a still one's", ratios, at_most=1.5)
    yield _memory_growth()


def _record_deltas(folder: Path, count: int) -> None:
    with arena.server() as (endpoint, _), leaving():
        fleet.init(servers=[endpoint])
        model = fleet.distributed_model(SlotTables())
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), ctr26.LR))
        for slot, table in enumerate(model.tables):  # The base has about 10 million rows.
            ids = torch.arange(ROWS // ctr26.SLOTS) + slot * ctr26.IDS_A_SLOT
            table.assign(ids, torch.randn(len(ids), ctr26.DIM) / 100)
        for number in range(count + 1):
            batches, end = in_torch(ctr26.make_batches(400, number)), time.monotonic() + 1
            for batch in itertools.takewhile(lambda _, e=end: time.monotonic() < e, batches):
                optimizer.minimize(model(batch))
            fleet.save_inference_model(folder, delta=True)


def _memory_growth() -> Result:
    """A process follows 3,000 deltas, each of which replaces 1% of a table's 100,000 rows."""
    with contextlib.closing(arena.Team("the follower", 0)) as team, leaving():
        fleet.init(servers=[team.serve()])
        table, sizes = fleetps.SparseEmbedding("t", ctr26.DIM, max_rows=100_000), []
        for number in range(-100, 3000):
            table.assign(torch.arange(1000) + 1000 * number, torch.randn(1000, ctr26.DIM))
            if number >= 0:
                fleet.save_inference_model(team.folder.name, model=table, delta=True)
            if number == 0:
                follower = team.start([*ROLES, "follow", "."], {}, stdout=subprocess.PIPE)
                line_of(follower, team)
            elif number > 0 and number % 10 == 0:
                sizes.append(psutil.Process(follower.pid).memory_info().rss)
    first, last = max(sizes[:100]), max(sizes[-100:])
    print(
        f"Memory: at most {first >> 20} MiB over the first 1,000 deltas, {last >> 20} in the last"
    )
    return Result("a live model's memory after 3,000 deltas, to that after 1,000", [last / first])


def kills(rounds: int) -> Iterator[Result]:
    """Each round kills one of two workers at a random time, and starts it again."""
    wrong = []
    for _ in range(rounds):
        with contextlib.closing(arena.Team("the killed job", 0)) as team:
            variables = {"WORLD_SIZE": 2, "FLEETPS_ENDPOINTS": f"{team.serve()},{team.serve()}"}

            def begin(
                rank: int, team: arena.Team = team, known: dict = variables
            ) -> subprocess.Popen:
                worker = team.start(
                    [*ROLES, "count"], known | {"RANK": rank}, stdout=subprocess.PIPE
                )
                line_of(worker, team)
                return worker

            other, victim = begin(0), begin(1)
            time.sleep(random.uniform(0, 0.3))
            victim.send_signal(signal.SIGKILL)
            if victim.stdout.read():
                raise SystemExit(f"the worker had trained its {BATCHES} batches before the kill")
            wrong.append(int(line_of(begin(1), team)))
            other.wait(60)
    print(f"Batches that were not trained exactly once, in each of {rounds} kills: {wrong}")
    yield Result("batches trained twice or never, in the worst kill", [max(wrong)], at_most=1)
