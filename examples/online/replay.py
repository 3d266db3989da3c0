"""Replays a click log in time order: a service scores each impression, and then workers learn it.

python examples/online/replay.py
torchrun --nproc-per-node 2 examples/online/replay.py --data KuaiRand-Pure/data
"""

import argparse
import contextlib
import http.client
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import impressions
import pandas as pd
import report
import torch
from impressions import DAY_MS, INPUTS, MINUTE_MS, DataError
from ranker import Ranker, encode
from torch.nn.functional import binary_cross_entropy_with_logits

import fleetps
from fleetps import fleet

Post = Callable[[str, object], Any]


class Export(NamedTuple):
    """One of the models that are compared. All come from the same training."""

    name: str
    minutes: int | None  # Between its deltas, in the log's time. A frozen one gets none.
    row_dtype: str = "float32"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="the folder of KuaiRand's files")
    add("--out", type=Path, default="trained_models/online", help="for the exports and the plot")
    add("--intervals", type=int, nargs="+", default=[30, 180, 1440], metavar="MINUTES")
    add("--warm-up-days", type=float, default=2, help="trained on before anything is served")
    add("--int8", action="store_true", help="also serves the first interval with int8 rows")
    add("--batch-size", type=int, default=128, help="on each worker")
    add("--lr", type=float, default=0.05)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if not all(0 < x < 1e9 for x in (*args.intervals, args.warm_up_days, args.batch_size, args.lr)):
        parser.error("--intervals, --warm-up-days, --batch-size and --lr must be positive")
    return args


@contextlib.contextmanager
def service(folder: Path) -> Iterator[Post]:
    """Runs service.py, and yields a function that posts to it."""
    command = [sys.executable, Path(__file__).with_name("service.py"), folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (address := process.stdout.readline().strip().partition("//")[2]):
                raise DataError("the service did not start. Its error is above.")

            def post(path: str, body: object) -> Any:
                with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as web:
                    web.request(
                        "POST", path, json.dumps(body), {"Content-Type": "application/json"}
                    )
                    if (response := web.getresponse()).status != 200:
                        raise DataError(f"the service answered {path} with {response.reason}.")
                    return json.load(response)

            yield post
        finally:
            process.terminate()


def score(post: Post, part: pd.DataFrame, exports: list[Export]) -> pd.DataFrame:
    scores: dict[str, list[float]] = {name: [] for name, *_ in exports}
    for first in range(0, len(part), 10_000):
        columns = part[INPUTS].iloc[first : first + 10_000].to_dict("list")
        for name, each in scores.items():
            each += post(f"/{name}/score", columns)["scores"]
    return part.assign(**scores)


def replay(log: pd.DataFrame, exports: list[Export], args: argparse.Namespace) -> pd.DataFrame:
    """Returns the scored impressions on the first worker, which also plays the service's client."""
    model = fleet.distributed_model(Ranker())
    optimizer = fleet.distributed_optimizer(torch.optim.Adagrad(model.parameters(), args.lr))

    def learn(part: pd.DataFrame) -> None:
        mine = part.iloc[fleet.worker_index() :: fleet.worker_num()]
        ids, clicks = encode(mine), torch.tensor(mine.is_click.to_numpy("float32"))
        for first in range(0, len(mine), args.batch_size):
            batch = slice(first, first + args.batch_size)
            loss = binary_cross_entropy_with_logits(
                model(ids[batch]), clicks[batch], reduction="sum"
            )
            optimizer.minimize(loss)
        fleet.barrier_worker()

    def publish(export: Export) -> None:
        fleet.save_inference_model(args.out / export.name, delta=True, row_dtype=export.row_dtype)

    minutes = (log.time_ms - log.time_ms.min() - int(args.warm_up_days * DAY_MS)) // MINUTE_MS
    if not (minutes >= 0).any():
        raise DataError(f"the log is over within the {args.warm_up_days:g} days of warming up.")
    learn(log[minutes < 0])
    for export in exports:
        publish(export)
    step, last, scored = math.gcd(*args.intervals), 0, []
    with service(args.out) if fleet.is_first_worker() else contextlib.nullcontext() as post:
        for now, part in log[minutes >= 0].groupby(minutes[minutes >= 0] // step * step):
            for export in exports if post else ():
                if export.minutes and now // export.minutes > last // export.minutes:
                    publish(export)
                    post(f"/{export.name}/refresh", {})
            scored += [score(post, part, exports)] if post else []
            fleet.barrier_worker()  # Nobody learns an impression before it has its scores.
            learn(part)
            last = now
    return pd.concat(scored) if scored else pd.DataFrame()


def main() -> None:
    args = parse_arguments()
    fleet.init()
    if args.data is None:
        fleet.util.print_on_rank("No --data: replaying a small generated click log.", 0)
    log = impressions.read(args.data) if args.data else impressions.generate()
    exports = [Export(f"every-{each}-min", each) for each in dict.fromkeys(args.intervals)]
    if args.int8:
        exports.append(Export(f"{exports[0].name}-int8", exports[0].minutes, "int8"))
    exports.append(Export(report.FROZEN, None))
    torch.manual_seed(args.seed)
    scored = replay(log, exports, args)
    fleet.stop_worker()
    if fleet.is_first_worker():
        report.write(scored, [export.name for export in exports], args.out / "auc.png")


if __name__ == "__main__":
    try:
        main()
    except (DataError, fleetps.FleetError, OSError) as error:
        sys.exit(f"error: {error}")
