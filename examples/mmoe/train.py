"""Trains a multi-task recommender asynchronously.

python examples/mmoe/train.py
FLEETPS_SERVERS=2 torchrun --nproc-per-node 4 examples/mmoe/train.py --data KuaiRand-Pure/data
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import data
import kuairand
import torch
from model import MMoE, Scores, losses
from torch import Tensor
from tqdm import tqdm

from fleetps import fleet

Minimize = Callable[[Tensor], None]


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of KuaiRand's files")
    parser.add_argument("--baseline", action="store_true", help="train in plain torch instead")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256, help="on each worker")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wire-dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.lr) <= 0:
        parser.error("--epochs, --batch-size and --lr must be positive")
    if args.baseline and fleet.worker_num() > 1:
        parser.error("--baseline is one process: start it with python, not torchrun")
    return args


def on_servers(model: MMoE, args: argparse.Namespace) -> Minimize:
    strategy = fleet.DistributeTranspilerConfig()
    strategy.sync_mode = False
    strategy.wire_dtype = args.wire_dtype
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    return fleet.distributed_optimizer(optimizer, strategy).minimize


def in_plain_torch(model: MMoE, lr: float) -> Minimize:
    dense = [p for p in model.parameters() if p is not model.table.weight]
    optimizers = [torch.optim.Adam(dense, lr), torch.optim.SparseAdam([model.table.weight], lr)]

    def minimize(loss: Tensor) -> None:
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return minimize


def train_epoch(
    model: MMoE, samples: data.Samples, minimize: Minimize, epoch: int, args: argparse.Namespace
) -> None:
    shuffle = torch.Generator().manual_seed(args.seed)
    for _ in range(epoch):  # A job that resumes gets the order that it would have had.
        order = torch.randperm(len(samples.click), generator=shuffle)
    mine = order[fleet.worker_index() :: fleet.worker_num()]
    batches = samples.batches(mine, args.batch_size)
    if not args.baseline:
        batches = fleet.resumable(batches)  # A restarted worker goes on where the tables are.
        batches = fleet.prefetch(batches, lambda b: {model.table: b.features, model.tags: b.tags})
    steps, scores = math.ceil(len(mine) / args.batch_size), Scores()
    progress = tqdm(batches, f"epoch {epoch}", steps, disable=not fleet.is_first_worker())
    for step, batch in enumerate(progress, 1):
        logit, duration = model(batch)
        loss = losses(logit, duration, batch)
        minimize(loss["total_loss"])
        scores.add(logit, batch.click)
        if step % 10 == 0 or step == steps:
            batch_auc = Scores().add(logit, batch.click).auc()
            figures = {"auc": scores.auc(), "batch_auc": batch_auc, "accuracy": scores.accuracy()}
            progress.set_postfix_str(describe(loss, figures), refresh=False)


@torch.no_grad()
def evaluate(model: MMoE, samples: data.Samples) -> str:
    model.eval()
    outputs = [model(batch) for batch in samples.batches(torch.arange(len(samples.click)), 8192)]
    logit, duration = map(torch.cat, zip(*outputs, strict=True))
    scores = Scores().add(logit, samples.click)
    rest = describe(losses(logit, duration, samples), {"accuracy": scores.accuracy()})
    return f"test auc {scores.auc():.4f} {rest} samples {len(logit)}"


def describe(loss: dict[str, Tensor], figures: dict[str, float]) -> str:
    values = {name: value.item() for name, value in loss.items()} | figures
    return " ".join(f"{name} {value:.4f}" for name, value in values.items())


def main() -> None:
    args = parse_arguments(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    if not args.baseline:
        fleet.init()
    if fleet.is_server():  # Only under Paddle's variables; otherwise servers run by themselves.
        fleet.init_server()
        fleet.run_server()
        return
    if args.data is None and fleet.is_first_worker():
        print("No --data: training on a small generated click log.", flush=True)
    try:
        frame = kuairand.read(args.data) if args.data else data.generate()
        train_set, test_set, rows = data.encode(frame)
    except kuairand.DataError as error:
        sys.exit(f"error: {error}")
    torch.manual_seed(args.seed)
    model = MMoE(rows, train_set.features.shape[1])
    minimize = in_plain_torch(model, args.lr) if args.baseline else on_servers(model, args)
    for epoch in range(1, args.epochs + 1):
        train_epoch(model, train_set, minimize, epoch, args)
    if not args.baseline:
        fleet.barrier_worker()  # Every worker's pushes are in.
        fleet.stop_worker()  # The trained rows are back, and the model is plain torch again.
    if fleet.is_first_worker():
        print(evaluate(model, test_set))


if __name__ == "__main__":
    main()
