"""A Llama with seeded weights, split between ranks by its heads, MLP columns and vocabulary."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .shape import GROUP, HEAD_WIDTH, VOCABULARY, Shape

_ROPE_BASE = 10_000.0
_EPSILON = 1e-5


class Group:
    """The ranks that share the model. This one is a single process."""

    rank, size = 0, 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        return [x]


class Layer(NamedTuple):
    """A rank's weights. Projections of the same input are joined, to make one product."""

    attention_norm: Tensor
    query_key_value: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Llama:
    def __init__(self, shape: Shape, group: Group) -> None:
        """Every rank draws all the weights and keeps its part, so any number gives one model."""
        self._group, self._kv_heads = group, shape.kv_heads // group.size
        width, kv_width = shape.width, shape.kv_heads * HEAD_WIDTH
        generator = torch.Generator().manual_seed(0)

        def part(rows: int, columns: int, dim: int = 0) -> Tensor:
            whole = torch.randn(rows, columns, generator=generator)
            return whole.tensor_split(group.size, dim)[group.rank] * columns**-0.5

        def norm() -> Tensor:
            return torch.rand(width, generator=generator) + 0.5

        self.embedding = torch.randn(VOCABULARY, width, generator=generator)
        self.layers = [
            Layer(
                norm(),
                torch.cat([part(rows, width) for rows in (width, kv_width, kv_width)]),
                part(width, width, dim=1),
                norm(),
                torch.cat([part(shape.mlp_width, width) for _ in range(2)]),
                part(width, shape.mlp_width, dim=1),
            )
            for _ in range(shape.layers)
        ]
        self.norm, self.head = norm(), part(VOCABULARY, width)
        self._token_ids = torch.arange(VOCABULARY).tensor_split(group.size)[group.rank]

    def generate(self, prompts: Tensor, count: int) -> Iterator[Tensor]:
        """Yield the most likely next token of each row of `prompts`, `count` times."""
        batch, length = len(prompts), prompts.shape[1] + count
        cache = torch.empty(len(self.layers), 2, batch, self._kv_heads, length, HEAD_WIDTH)
        frequencies = _ROPE_BASE ** (-torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        angles = torch.outer(torch.arange(length), frequencies)
        rotations = torch.polar(torch.ones_like(angles), angles)
        tokens, start = prompts, 0
        for _ in range(count):
            end = start + tokens.shape[1]
            x = self.embedding[tokens]
            for layer, stored in zip(self.layers, cache[..., :end, :], strict=True):
                x += self._group.all_reduce(self._attend(layer, x, stored, rotations[start:end]))
                x += self._group.all_reduce(_mlp(layer, x))
            chosen = self._most_likely(x[:, -1])
            yield chosen
            tokens, start = chosen[:, None], end

    def _attend(self, layer: Layer, x: Tensor, stored: Tensor, rotations: Tensor) -> Tensor:
        """`stored` has the earlier keys and values, and room for those of `x` at its end."""
        new, heads = x.shape[1], self._kv_heads
        projected = _linear(_rms_norm(x, layer.attention_norm), layer.query_key_value)
        by_head = projected.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, key, value = by_head.split([GROUP * heads, heads, heads], dim=1)
        keys, values = stored
        keys[:, :, -new:], values[:, :, -new:] = _rotate(key, rotations), value
        # Only the prompt has several tokens, and nothing comes before it.
        mixed = functional.scaled_dot_product_attention(
            _rotate(query, rotations), keys, values, is_causal=new > 1, enable_gqa=True
        )
        return _linear(mixed.transpose(1, 2).flatten(2), layer.output)

    def _most_likely(self, x: Tensor) -> Tensor:
        logits, places = _linear(_rms_norm(x, self.norm), self.head).max(dim=1)
        # float32 holds a token's number exactly.
        best = torch.stack([logits, self._token_ids[places].float()])
        logits, tokens = torch.stack(self._group.all_gather(best), dim=1)
        return tokens.gather(0, logits.argmax(dim=0, keepdim=True))[0].long()


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    blocks = math.gcd(len(weight), torch.get_num_threads())
    if blocks == 1:
        return functional.linear(x, weight)
    # On AMD's processors MKL multiplies a single row on one thread, but a batch on all of them.
    rows = x.flatten(0, -2).expand(blocks, -1, -1)
    parts = torch.bmm(rows, weight.unflatten(0, (blocks, -1)).mT)
    return parts.transpose(0, 1).reshape(*x.shape[:-1], -1)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, _EPSILON)


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2)


def _mlp(layer: Layer, x: Tensor) -> Tensor:
    gate, up = _linear(_rms_norm(x, layer.mlp_norm), layer.gate_up).chunk(2, dim=-1)
    return _linear(functional.silu(gate) * up, layer.down)
