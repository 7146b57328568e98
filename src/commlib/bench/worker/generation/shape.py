"""The sizes of the Llama, which the harness needs without importing PyTorch."""

from typing import NamedTuple

VOCABULARY = 32_000
HEAD_WIDTH = 64
#: The query heads that share a key-value head.
GROUP = 2


class Shape(NamedTuple):
    layers: int
    #: A multiple of `GROUP * HEAD_WIDTH`.
    width: int

    @property
    def kv_heads(self) -> int:
        return self.width // (GROUP * HEAD_WIDTH)

    @property
    def mlp_width(self) -> int:
        return self.width * 11 // 4

    @property
    def parameters(self) -> int:
        attention = 2 * self.width + 2 * self.kv_heads * HEAD_WIDTH
        layer = attention + 3 * self.mlp_width + 2
        return self.width * (self.layers * layer + 2 * VOCABULARY + 1)
