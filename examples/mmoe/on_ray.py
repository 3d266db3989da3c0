"""Trains the recommender on Ray Train, and goes on from the last epoch if a worker fails.

python examples/mmoe/on_ray.py --workers 4 --storage /shared/mmoe
"""

import argparse
from pathlib import Path

import data
import kuairand
import torch
import train
from model import MMoE

from fleetps import fleet


def work(config: dict[str, argparse.Namespace]) -> None:
    """Ray has made a process group of the workers, which is all that fleetps needs."""
    fleet.init()
    args = config["args"]
    frame = kuairand.read(args.data) if args.data else data.generate()
    train_set, test_set, rows = data.encode(frame)
    torch.manual_seed(args.seed)
    model = MMoE(rows, train_set.features.shape[1])
    model.register_buffer("epochs_done", torch.tensor(0))
    fleet.distributed_model(model)  # Checkpoints then hold that buffer.
    minimize = train.on_servers(model, args)
    checkpoint = args.storage / "checkpoint"
    if (checkpoint / "manifest.json").exists():
        fleet.load_model(checkpoint)
        print(f"going on after epoch {int(model.epochs_done)}", flush=True)
    for epoch in range(1, args.epochs + 1):
        train.train_epoch(model, train_set, minimize, epoch, args)  # It skips what is trained.
        if epoch > model.epochs_done:
            model.epochs_done.fill_(epoch)
            fleet.barrier_worker()
            fleet.save_persistables(checkpoint)
    fleet.barrier_worker()
    fleet.stop_worker()
    if fleet.is_first_worker():
        (args.storage / "result.txt").write_text(train.evaluate(model, test_set))


def fit(args: argparse.Namespace) -> None:
    import ray  # `--help` works without it.
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(runtime_env={"working_dir": str(Path(__file__).parent)})
    TorchTrainer(
        work,
        train_loop_config={"args": args},
        scaling_config=ScalingConfig(num_workers=args.workers),
        run_config=RunConfig(
            storage_path=str(args.storage), failure_config=FailureConfig(max_failures=3)
        ),
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--storage", type=Path, required=True, help="a folder that all nodes share")
    args = train.parse_arguments(parser)
    if args.baseline:
        parser.error("--baseline is one process: use train.py")
    args.storage, args.data = args.storage.resolve(), args.data and args.data.resolve()
    fit(args)
    print((args.storage / "result.txt").read_text())


if __name__ == "__main__":
    main()
