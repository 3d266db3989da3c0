"""One trainer's loop: train a pass, validate, save."""

import json
import math
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import storage
import torch
from batching import Batch, Batcher, collate, passes
from corpus import Corpus, Vocabularies
from settings import TrainSettings, say
from team import Solo
from torch import Tensor
from torch.nn import functional
from transformer import Transformer


def noam_rate(step: int, d_model: int, settings: TrainSettings) -> float:
    """For steps from 1: a linear rise to `warmup_steps`, then the inverse square root."""
    rise = step * settings.warmup_steps**-1.5
    return settings.learning_rate * d_model**-0.5 * min(rise, step**-0.5)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 100))


class Trainer:
    def __init__(
        self,
        model: Transformer,
        vocabularies: Vocabularies,
        settings: TrainSettings,
        team: Solo,
        checkpoint: storage.Saved | None,
    ) -> None:
        self.model, self.vocabularies = model, vocabularies
        self.settings, self.team = settings, team
        self.device = next(model.parameters()).device
        betas = (settings.beta1, settings.beta2)
        adam = torch.optim.Adam(model.parameters(), betas=betas, eps=settings.eps, fused=True)
        self.progress = checkpoint.progress if checkpoint else storage.Progress()
        team.start(model, adam, checkpoint)

    def fit(
        self, train: Corpus, val: Corpus | None, batcher: Batcher, pass_num: int, cap: int | None
    ) -> None:
        team, progress = self.team, self.progress
        coming = passes(train, batcher, team, cap, progress.passes)
        all_batches = 0
        for epoch in range(progress.passes, pass_num):
            began = time.perf_counter()
            batches, tokens = self.train_pass(epoch, train, next(coming))
            team.barrier()
            self.await_device()
            train_s = time.perf_counter() - began

            all_batches += batches
            counts = [batches * (index == team.index) for index in range(team.size)]
            mine = [tokens, team.staleness * all_batches, all_batches, *counts]
            tokens, staleness, pushes, *counts = team.sum(mine)
            progress.passes, progress.global_step = epoch + 1, team.global_step
            progress.tokens += int(tokens)
            progress.train_s += train_s
            loss = self.validate(val, batcher) if val else None
            if team.index == 0:
                consumed_s = time.perf_counter() - began
                self.save(epoch)
                self.report(epoch, loss, consumed_s, staleness / max(pushes, 1), counts)
            team.sum([0])  # Nobody pushes until the checkpoint has been read from the servers.

    def train_pass(
        self, epoch: int, corpus: Corpus, batches: Iterable[np.ndarray]
    ) -> tuple[int, int]:
        """Returns the numbers of batches and of target tokens."""
        settings, team = self.settings, self.team
        self.model.train()
        # Dropout differs between trainers, and a resumed run draws what an unbroken one would.
        seeds = np.random.SeedSequence([settings.seed, team.index, epoch])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        count = tokens = 0
        for rows in batches:
            began = time.perf_counter()
            batch = collate(corpus, rows, self.device)
            loss = self.summed_loss(batch, settings.label_smooth_eps)
            (loss / len(batch.labels)).backward()
            if team.index == settings.slow_trainer:
                self.await_device()
                time.sleep((settings.slow_factor - 1) * (time.perf_counter() - began))
            for group in team.optimizer.param_groups:
                group["lr"] = noam_rate(team.global_step + 1, self.model.settings.d_model, settings)
            team.step()
            team.optimizer.zero_grad()
            if count % settings.log_every == 0:
                total = loss.item()
                mean = total / len(batch.labels)
                say(
                    f"epoch: {epoch}, batch: {count}, sum loss: {total:f}, avg loss: {mean:f}, "
                    f"ppl: {perplexity(mean):f}"
                )
            count, tokens = count + 1, tokens + len(batch.labels)
        return count, tokens

    def summed_loss(self, batch: Batch, smoothing: float) -> Tensor:
        logits = self.model(batch.source, batch.source_mask, batch.prefix, batch.positions)
        return functional.cross_entropy(
            logits, batch.labels, reduction="sum", label_smoothing=smoothing
        )

    @torch.no_grad()
    def validate(self, corpus: Corpus, batcher: Batcher) -> float:
        """The loss per target token over all trainers' shares, with no label smoothing."""
        self.model.eval()
        total, tokens = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for rows in batcher.sweep(corpus):
            batch = collate(corpus, rows, self.device)
            total += self.summed_loss(batch, 0.0)
            tokens += len(batch.labels)
        loss, all_tokens = self.team.sum([total.item(), tokens])
        return loss / all_tokens

    def save(self, epoch: int) -> None:
        contents = (self.model, self.vocabularies, self.progress)
        storage.save(Path(self.settings.model_dir, f"pass_{epoch}.safetensors"), *contents)
        checkpoint = Path(self.settings.ckpt_dir, "latest.safetensors")
        storage.save(checkpoint, *contents, self.team.optimizer)

    def report(
        self,
        epoch: int,
        loss: float | None,
        consumed_s: float,
        staleness: float,
        counts: list[float],
    ) -> None:
        if loss is not None:
            say(
                f"epoch: {epoch}, val avg loss: {loss:f}, val ppl: {perplexity(loss):f}, "
                f"consumed {consumed_s:f}s"
            )
        facts = {
            "epoch": epoch,
            "tokens": self.progress.tokens,
            "train_s": round(self.progress.train_s, 3),
            "global_step": self.progress.global_step,
            "staleness": round(staleness, 3),
            "val_loss": loss and round(loss, 6),
            "batches": [int(count) for count in counts],
        }
        say(f"progress: {json.dumps(facts)}")

    def await_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
