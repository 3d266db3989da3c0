"""Beam search over a batch of sentences."""

import math
from typing import NamedTuple

import torch
from settings import DecodeSettings
from torch import Tensor
from transformer import Transformer, take


class Hypothesis(NamedTuple):
    ids: list[int]  # Without the start and the end token.
    score: float  # The log probability, over length ** length_penalty. The end token counts.


@torch.inference_mode()
def beam_search(
    model: Transformer, source: Tensor, mask: Tensor, start: int, end: int, settings: DecodeSettings
) -> list[list[Hypothesis]]:
    """Each sentence's `n_best` hypotheses, best first.

    A hypothesis that has ended keeps its place in the beam for as long as its score earns it.
    A sentence leaves the batch when its whole beam has ended.
    """
    results: list[list[Hypothesis]] = [[] for _ in source]
    memory, cache = model.encode(source, mask), None
    active = torch.arange(len(source), device=source.device)
    # All are [active sentences, beam, ...], and the beam begins one wide.
    tokens = source.new_full((len(source), 1, 1), start)
    log_probs = torch.zeros(len(source), 1, device=source.device)
    lengths, ended = torch.zeros_like(log_probs), torch.zeros_like(log_probs, dtype=torch.bool)
    for step in range(1, settings.max_out_len + 1):
        states, cache = model.decode(tokens[:, :, -1].reshape(-1, 1), memory, cache)
        following = model.logits(states).log_softmax(2).view(*ended.shape, -1)
        following[:, :, start] = -math.inf
        # What has ended can only repeat the end token, at no cost.
        following.masked_fill_(ended[:, :, None], -math.inf)
        following[:, :, end].masked_fill_(ended, 0)
        lengths = lengths + ~ended

        following, words = following.topk(min(settings.beam_size, following.shape[2]))
        candidates = log_probs[:, :, None] + following
        scores = (candidates / lengths[:, :, None] ** settings.length_penalty).flatten(1)
        scores, chosen = scores.topk(min(settings.beam_size, scores.shape[1]))
        sentences = torch.arange(len(active), device=source.device)[:, None]
        parents = chosen // words.shape[2]
        cache_rows = sentences * words.shape[1] + parents
        words = words.flatten(1).gather(1, chosen)
        tokens = torch.cat([tokens[sentences, parents], words[:, :, None]], 2)
        log_probs, lengths = candidates.flatten(1).gather(1, chosen), lengths.gather(1, parents)
        ended = (words == end) | scores.isinf()

        done = ended.all(1) | (step == settings.max_out_len)
        if done.any():
            finished = (part[done].tolist() for part in (active, tokens[:, :, 1:], scores))
            for sentence, beam, beam_scores in zip(*finished, strict=True):
                results[sentence] = _hypotheses(beam, beam_scores, end)[: settings.n_best]
            if done.all():
                break
            kept = (~done).nonzero().squeeze(1)
            memory = memory.take(kept)
            active, tokens, log_probs, lengths, ended, cache_rows = (
                part[kept] for part in (active, tokens, log_probs, lengths, ended, cache_rows)
            )
        cache = take(cache, cache_rows.flatten())
    return results


def _hypotheses(beam: list[list[int]], scores: list[float], end: int) -> list[Hypothesis]:
    return [
        Hypothesis(ids[: ids.index(end)] if end in ids else ids, score)
        for ids, score in zip(beam, scores, strict=True)
        if score != -math.inf  # A beam may be wider than the number of possible sentences.
    ]
