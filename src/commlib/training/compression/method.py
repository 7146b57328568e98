"""A codec and the options around it: all that the ranks must agree on."""

import functools
from dataclasses import asdict, dataclass
from typing import Any, Self

from commlib._util import checks
from commlib.training.compression.codecs import Codec, Dithering, MinMax, OneBit, RandomK, TopK

_CODECS = {codec.name: codec for codec in (OneBit, TopK, RandomK, Dithering, MinMax)}


@dataclass(frozen=True)
class Method:
    codec: Codec
    error_feedback: bool
    momentum: float
    min_bytes: int
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.codec, Codec):
            raise TypeError(f"codec must be a Codec such as MinMax(), not {self.codec!r}")
        vars(self).update(
            error_feedback=checks.boolean("error_feedback", self.error_feedback),
            momentum=checks.number("momentum", self.momentum, at_least=0, below=1),
            min_bytes=checks.integer("min_bytes", self.min_bytes, 0, (1 << 63) - 1),
            seed=checks.integer("seed", self.seed, 0, (1 << 63) - 1),
        )

    @functools.cached_property
    def arguments(self) -> tuple[tuple[str, Any], ...]:
        """Plain values, for an operation's signature."""
        options = asdict(self)
        return (("compression", self.codec.name), *options.pop("codec").items(), *options.items())

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Undo `arguments`, among which there may be others."""
        kind: Any = _CODECS[arguments["compression"]]
        codec = kind(*(arguments[name] for name in kind.__match_args__))
        return cls(codec, *(arguments[name] for name in cls.__match_args__[1:]))

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.arguments[1:])
        return f"{self.codec.name}({options})"
