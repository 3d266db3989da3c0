"""The Transformer (Vaswani et al., 2017), with layer normalisation before each block."""

from typing import NamedTuple

import torch
from settings import ModelSettings
from torch import Tensor, nn
from torch.nn import functional

KeysValues = tuple[Tensor, Tensor]  # [rows, heads, length, d_key] and [..., d_value]


class Memory(NamedTuple):
    """The encoded sources, as each decoder layer attends to them."""

    layers: list[KeysValues]
    mask: Tensor  # [sources, 1, 1, length]

    def take(self, rows: Tensor) -> "Memory":
        return Memory(take(self.layers, rows), self.mask[rows])


def take(layers: list[KeysValues], rows: Tensor) -> list[KeysValues]:
    return [(keys[rows], values[rows]) for keys, values in layers]


class Heads(nn.Linear):
    """Several projections in one product, each cut into heads of its own width."""

    def __init__(self, settings: ModelSettings, *widths: int) -> None:
        super().__init__(settings.d_model, settings.n_head * sum(widths), bias=False)
        self.n_head, self.widths = settings.n_head, widths

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        heads = super().forward(x).unflatten(2, (self.n_head, -1))
        return tuple(part.transpose(1, 2) for part in heads.split(self.widths, 3))


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.d_model)
        self.out = nn.Linear(settings.n_head * settings.d_value, settings.d_model, bias=False)
        self.dropout = nn.Dropout(settings.dropout)

    def attend(
        self, queries: Tensor, seen: KeysValues, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        heads = functional.scaled_dot_product_attention(queries, *seen, mask, is_causal=causal)
        return self.dropout(self.out(heads.transpose(1, 2).flatten(2)))


class SelfAttention(Attention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.project = Heads(settings, settings.d_key, settings.d_key, settings.d_value)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, past: KeysValues | None = None
    ) -> tuple[Tensor, KeysValues]:
        """Causal if there is no mask. With `past`, `x` is the one position that follows it."""
        queries, keys, values = self.project(self.norm(x))
        if past:
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        causal = mask is None and past is None
        return x + self.attend(queries, (keys, values), mask, causal), (keys, values)


class SourceAttention(Attention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.project = Heads(settings, settings.d_key)
        self.project_source = Heads(settings, settings.d_key, settings.d_value)

    def forward(self, x: Tensor, source: KeysValues, mask: Tensor) -> Tensor:
        # A source's beams become one row of queries, so they share one copy of its memory.
        (queries,) = self.project(self.norm(x).reshape(len(mask), -1, x.shape[2]))
        return x + self.attend(queries, source, mask).reshape(x.shape)


def feed_forward(settings: ModelSettings) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(settings.d_model),
        nn.Linear(settings.d_model, settings.d_inner_hid),
        nn.ReLU(),
        nn.Linear(settings.d_inner_hid, settings.d_model),
        nn.Dropout(settings.dropout),
    )


class Layer(nn.Module):
    def __init__(self, settings: ModelSettings, *, decodes: bool) -> None:
        super().__init__()
        self.attention = SelfAttention(settings)
        self.source_attention = SourceAttention(settings) if decodes else None
        self.feed_forward = feed_forward(settings)


class Transformer(nn.Module):
    """The target's embedding is the output layer too, and with `weight_sharing` the source's."""

    def __init__(self, settings: ModelSettings, source_size: int, target_size: int) -> None:
        super().__init__()
        self.settings, width, layers = settings, settings.d_model, range(settings.n_layer)
        self.target_embedding = nn.Embedding(target_size, width)
        self.source_embedding = None
        if not settings.weight_sharing:
            self.source_embedding = nn.Embedding(source_size, width)
        for embedding in filter(None, [self.target_embedding, self.source_embedding]):
            nn.init.normal_(embedding.weight, std=0.5 * width**-0.5)
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = nn.ModuleList(Layer(settings, decodes=False) for _ in layers)
        self.decoder = nn.ModuleList(Layer(settings, decodes=True) for _ in layers)
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def embed(self, embedding: nn.Embedding, ids: Tensor, first: int = 0) -> Tensor:
        width = self.settings.d_model
        rates = 1e-4 ** (torch.arange(0, width, 2, device=ids.device) / width)
        angles = torch.arange(first, first + ids.shape[1], device=ids.device)[:, None] * rates
        positions = torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
        return self.dropout(positions.add(embedding(ids), alpha=width**0.5))

    def encode(self, source: Tensor, source_mask: Tensor) -> Memory:
        x = self.embed(self.source_embedding or self.target_embedding, source)
        mask = source_mask[:, None, None]
        for layer in self.encoder:
            x, _ = layer.attention(x, mask)
            x = x + layer.feed_forward(x)
        x = self.encoder_norm(x)
        return Memory([layer.source_attention.project_source(x) for layer in self.decoder], mask)

    def decode(
        self, prefix: Tensor, memory: Memory, cache: list[KeysValues] | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        """The state at each position, and the cache with which to decode one more.

        With a cache, `prefix` is only the newest token. It may have several rows for each source,
        next to each other.
        """
        x = self.embed(self.target_embedding, prefix, cache[0][0].shape[2] if cache else 0)
        new_cache = []
        for index, layer in enumerate(self.decoder):
            x, seen = layer.attention(x, past=cache[index] if cache else None)
            x = layer.source_attention(x, memory.layers[index], memory.mask)
            x = x + layer.feed_forward(x)
            new_cache.append(seen)
        return x, new_cache

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(self.decoder_norm(states), self.target_embedding.weight)

    def forward(
        self, source: Tensor, source_mask: Tensor, prefix: Tensor, positions: Tensor
    ) -> Tensor:
        """The logits at `positions` of the flattened prefix: padding skips the largest product."""
        states, _ = self.decode(prefix, self.encode(source, source_mask))
        return self.logits(states.flatten(0, 1).index_select(0, positions))
