"""Trains the 26-slot click model asynchronously, and exports it for predict.py.

python examples/ctr_dnn/train.py
torchrun --nproc-per-node 2 examples/ctr_dnn/train.py --train train.tsv --test test.tsv
"""

import argparse
import sys
from pathlib import Path

import clicks
import torch
from criteo import DataError
from dnn import DNN, score
from torch.nn.functional import binary_cross_entropy_with_logits

import fleetps
from fleetps import fleet


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--test", type=Path, nargs="+", metavar="FILE")
    clicks.add_options(parser)
    parser.add_argument("--scores", type=Path, metavar="FILE", help="for the test's predictions")
    parser.add_argument(
        "--count-filter", type=int, default=0, metavar="N", help="an id's N-th step makes its row"
    )
    parser.add_argument("--row-dtype", choices=["float32", "float16", "int8"], default="float32")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=128, help="on each worker")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.lr) <= 0 or min(args.count_filter, args.seed) < 0:
        parser.error("--epochs, --batch-size and --lr must be positive, and no number negative")
    if args.test and not args.train:
        parser.error("--test needs --train")
    if args.scores and args.train and not args.test:
        parser.error("--scores needs --test")
    return args


def train(model: DNN, args: argparse.Namespace) -> None:
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), args.lr))
    for epoch in range(1, args.epochs + 1):
        batches = clicks.read(args.train, args.format, args.batch_size, seed=args.seed + epoch)
        unseen = fleet.resumable(batches)  # A restarted worker goes on where the tables are.
        total_loss, samples = 0.0, 0
        for step, batch in enumerate(fleet.prefetch(unseen, lambda b: {model.table: b.ids}), 1):
            loss = binary_cross_entropy_with_logits(model(batch), batch.label)
            optimizer.minimize(loss)
            total_loss += loss.item() * len(batch.label)
            samples += len(batch.label)
            if step % 1000 == 0:
                report(f"epoch {epoch} step {step} loss {total_loss / samples:.4f}")
        total_loss, samples = fleet.metrics.sum([total_loss, samples])
        if samples:
            report(f"epoch {epoch} loss {total_loss / samples:.4f} samples {samples:.0f}")
        elif not optimizer.global_step:
            raise DataError("the --train files have no samples. Check the paths.")


def report(message: str) -> None:
    fleet.util.print_on_rank(message, 0)


def main() -> None:
    args = parse_arguments()
    fleet.init()
    if fleet.is_server():  # Only under Paddle's variables; otherwise servers run by themselves.
        fleet.init_server()
        fleet.run_server()
        return
    if not args.train:
        report("No --train: using a small generated click log.")
    if args.test:
        next(clicks.read(args.test, args.format), None)  # A wrong file should fail before training.
    torch.manual_seed(args.seed)
    model = DNN(fleetps.CountFilterEntry(args.count_filter))
    train(model, args)
    fleet.barrier_worker()  # Every worker's pushes are in.
    fleet.save_inference_model(args.model, row_dtype=args.row_dtype)
    if fleet.is_first_worker():
        report(f"exported {model.table.num_rows()} rows to {args.model}")
        if args.test or not args.train:
            report(f"test {score(model, clicks.read(args.test, args.format), args.scores)}")
    fleet.stop_worker()


if __name__ == "__main__":
    try:
        main()
    except (DataError, fleetps.FleetError, OSError) as error:
        sys.exit(f"error: {error}")
