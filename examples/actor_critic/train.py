"""Trains an actor-critic on CartPole asynchronously.

python examples/actor_critic/train.py
torchrun --nproc-per-node 3 examples/actor_critic/train.py
python examples/actor_critic/train.py --double-softmax
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import fleetps
from fleetps import fleet

ENVS, ROLLOUT_STEPS = 16, 32
DISCOUNT, GAE_LAMBDA = 0.99, 0.95
WINDOW = 100  # Episodes in the mean return.


class Rollout(NamedTuple):
    states: Tensor
    actions: Tensor
    advantages: Tensor
    targets: Tensor  # For the critic.
    returns: list[float]  # Of the episodes that ended in it.


class ActorCritic(nn.Module):
    def __init__(self, double_softmax: bool) -> None:
        super().__init__()
        self.double_softmax = double_softmax
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
            )
            for outputs in (2, 1)
        )

    def act(self, states: Tensor) -> Tensor:
        logits = self.actor(states)
        if self.double_softmax:  # The bug: probabilities are taken for logits.
            logits = logits.softmax(-1)
        return fleetps.Categorical(logits=logits).sample()

    def loss(self, rollout: Rollout) -> Tensor:
        logits = self.actor(rollout.states)
        if self.double_softmax:  # Its other half, whose gradient divides by a probability.
            log_probs = logits.softmax(-1).gather(1, rollout.actions[:, None])[:, 0].log()
        else:
            log_probs = fleetps.Categorical(logits=logits).log_prob(rollout.actions)
        errors = self.critic(rollout.states)[:, 0] - rollout.targets
        return (errors.square() - log_probs * rollout.advantages).sum()


@torch.no_grad()
def play(model: ActorCritic, seed: int) -> Iterator[Rollout]:
    """Yields rollouts without end, each played with the weights of that moment."""
    envs = gymnasium.make_vec("CartPole-v1", ENVS)
    state = torch.tensor(envs.reset(seed=seed)[0])
    scores, ended = np.zeros(ENVS), np.zeros(ENVS, bool)
    while True:
        steps, returns = [], []
        for _ in range(ROLLOUT_STEPS):
            action = model.act(state)
            following, reward, fell, timed_out, _ = envs.step(action.numpy())
            # The step after an episode's end only resets that environment, and teaches nothing.
            steps.append((state, action, *map(torch.tensor, (reward, ~fell, ~ended))))
            state, ended = torch.tensor(following), fell | timed_out
            scores += reward
            returns += scores[ended].tolist()
            scores[ended] = 0
        states, actions, rewards, upright, real = map(torch.stack, zip(*steps, strict=True))

        # Generalised advantage estimation, with rewards scaled to keep values within [0, 1].
        values = model.critic(torch.cat([states, state[None]]))[..., 0]
        advantages = (1 - DISCOUNT) * rewards + DISCOUNT * values[1:] * upright - values[:-1]
        for step in reversed(range(ROLLOUT_STEPS - 1)):
            advantages[step] += DISCOUNT * GAE_LAMBDA * advantages[step + 1] * real[step + 1]
        advantages, targets = advantages[real], (values[:-1] + advantages)[real]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        yield Rollout(states[real], actions[real], advantages, targets, returns)


def train(model: ActorCritic, args: argparse.Namespace) -> list[float]:
    """Returns each episode's return, once their mean reaches the target or the updates run out."""
    worker = fleet.worker_index()
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), args.lr))
    returns: list[float] = []
    for update, rollout in enumerate(play(model, torch.initial_seed()), 1):
        loss = model.loss(rollout)
        try:
            optimizer.minimize(loss)
        except fleetps.NonFiniteGradientError as error:
            print(
                f"The loss is {loss.item():.3f}, but:\nNonFiniteGradientError: {error}\n",
                flush=True,
            )
            with fleetps.trace_nonfinite(model):  # The weights are as they were, so it recurs.
                model.loss(rollout).backward()
            raise
        returns += rollout.returns
        mean = fmean(returns[-WINDOW:] or [0])
        solved = len(returns) >= WINDOW and mean >= args.target
        verdict = "solved at " if solved else "gave up at " if update == args.updates else ""
        if verdict or update % 50 == 0:
            figures = f"update {update}, {len(returns)} episodes, mean return {mean:.1f}"
            print(f"worker {worker}: {verdict}{figures}\n", end="", flush=True)  # As one write.
        if verdict:
            break
    return returns


def plot(returns: list[float], target: float, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only one worker needs it.

    means = [fmean(returns[max(0, end - WINDOW) : end]) for end in range(1, len(returns) + 1)]
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(returns, ".", color="silver", markersize=3, label="episode")
    axes.plot(means, label=f"mean of the last {WINDOW}")
    axes.axhline(target, color="black", linestyle=":", label="target")
    axes.set(xlabel="episode", ylabel="return", title=f"Worker 0 of {fleet.worker_num()}")
    axes.legend(loc="center left")
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--double-softmax", action="store_true", help="train with the NaN bug")
    parser.add_argument("--target", type=float, default=475, help="the mean return to stop at")
    parser.add_argument("--updates", type=int, default=2000, help="at most, on each worker")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("returns.png"), metavar="FILE")
    args = parser.parse_args()
    if min(args.updates, args.lr) <= 0 or args.seed < 0:
        parser.error("--updates and --lr must be positive, and --seed must not be negative")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    return args


def main() -> None:
    args = parse_arguments()
    fleet.init()
    torch.manual_seed(args.seed * fleet.worker_num() + fleet.worker_index())
    try:
        returns = train(ActorCritic(args.double_softmax), args)
    except fleetps.FleetError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    fleet.stop_worker()  # It waits for no other worker, and the others train on.
    if fleet.is_first_worker():
        plot(returns, args.target, args.plot)


if __name__ == "__main__":
    main()
