"""Who trains: one process in plain torch, or a fleetps job. Both have the same few calls."""

import os
from collections.abc import Sequence

import torch
from settings import InputError, TrainSettings, say
from storage import Saved
from torch import nn
from torch.optim import Optimizer

from fleetps import fleet


class Solo:
    """The baseline: plain torch, with no job and no servers."""

    index, size = 0, 1
    shares_queue = False  # Whether the trainers take batches from one list, as each gets free.

    def __init__(self) -> None:
        self._steps = 0

    def start(self, model: nn.Module, optimizer: Optimizer, checkpoint: Saved | None) -> None:
        """Takes the optimizer over, and goes on from the checkpoint if there is one."""
        self.optimizer = optimizer
        if checkpoint:
            checkpoint.load_weights(model)
            checkpoint.load_state(optimizer)
            self._steps = checkpoint.progress.global_step

    def step(self) -> None:
        self.optimizer.step()
        self._steps += 1

    @property
    def global_step(self) -> int:
        return self._steps

    @property
    def staleness(self) -> float:
        """The mean over this trainer's steps."""
        return 0.0

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each value's sum over the trainers."""
        return list(values)

    def barrier(self) -> None:
        """Waits for the other trainers and their pushes. The model then has the true weights."""

    def stop(self) -> None:
        """Leaves the job."""


class Fleet(Solo):
    def __init__(self, strategy: fleet.DistributedStrategy) -> None:
        self.index, self.size = fleet.worker_index(), fleet.worker_num()
        self.shares_queue = strategy.mode == "async"
        self._strategy = strategy
        self._earlier_steps = 0  # Those of a checkpoint, which these servers never saw.

    def start(self, model: nn.Module, optimizer: Optimizer, checkpoint: Saved | None) -> None:
        fleet.distributed_model(model)
        super().start(model, optimizer, checkpoint)  # Any trainer may be the one to fill servers.
        self.optimizer = fleet.distributed_optimizer(optimizer, self._strategy)
        fleet.barrier_worker()
        held = self.optimizer.global_step  # Not 0 if the servers have outlived earlier trainers.
        if checkpoint:
            self._earlier_steps = self._steps - held
            if held and self.index == 0:
                checkpoint.load_weights(model)
                checkpoint.load_state(self.optimizer)
        elif held and self.index == 0:
            say(f"the servers hold a model at step {held} already, and training goes on from it")
        fleet.barrier_worker()

    def step(self) -> None:
        self.optimizer.step()

    @property
    def global_step(self) -> int:
        return self._earlier_steps + self.optimizer.global_step

    @property
    def staleness(self) -> float:
        return self.optimizer.staleness.mean

    def sum(self, values: Sequence[float]) -> list[float]:
        *sums, has_first = fleet.util.all_reduce([*values, self.index == 0]).tolist()
        if not has_first:
            raise InputError("trainer 0, which saves the model, has ended early. See its log.")
        return sums

    def barrier(self) -> None:
        fleet.barrier_worker()

    def stop(self) -> None:
        fleet.stop_worker()


def make_strategy(sync: bool, settings: TrainSettings) -> fleet.DistributedStrategy:
    names = ("max_pending", "max_staleness", "lookahead")
    given = {name: value for name in names if (value := getattr(settings, name)) is not None}
    if not settings.k_steps:
        return fleet.DistributedStrategy(mode="sync" if sync else "async", **given)
    if sync:
        raise InputError(f"k_steps {settings.k_steps} asks for geo mode. Add --sync False.")
    return fleet.DistributedStrategy(mode="geo", k_steps=settings.k_steps, **given)


def choose_device(name: str | None, index: int = 0) -> torch.device:
    if name == "CPU" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"--device GPU, but torch {torch.__version__} {cause}. Use --device CPU.")
    number = int(os.environ.get("LOCAL_RANK", index)) % torch.cuda.device_count()
    torch.cuda.set_device(number)
    return torch.device("cuda", number)
