"""How far an elastic job may grow and shrink, and how long it may try."""

import math
import operator
import os
from dataclasses import dataclass
from typing import Any

DEFAULT_TIMEOUT = 600.0
DEFAULT_COOLDOWN = (10.0, 600.0)
DEFAULT_START_TIMEOUT = 120.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    n: int
    """The slots that there must be for the job to start."""
    min_np: int | None = None
    """With fewer workers than this the job waits. None is `n`."""
    max_np: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    """How long it waits."""
    reset_limit: int | None = None
    cooldown: tuple[float, float] = DEFAULT_COOLDOWN
    """A failing host's first rest, and its longest. Each is twice the one before."""
    start_timeout: float = DEFAULT_START_TIMEOUT
    """How long the first workers wait for the slowest, once they are enough."""

    def __post_init__(self) -> None:
        check_count("n", self.n, 1)
        for name, least in (("min_np", 1), ("max_np", 1), ("reset_limit", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.minimum > self.n:
            raise ValueError(
                f"the minimum of {self.min_np} is more than the {self.n} to start with"
            )
        if self.maximum < self.n:
            raise ValueError(
                f"the maximum of {self.max_np} is less than the {self.n} to start with"
            )
        for name in ("timeout", "start_timeout"):
            if not getattr(self, name) > 0:
                raise ValueError(f"an elastic {name} must be positive, not {getattr(self, name)!r}")
        if not (len(self.cooldown) == 2 and 0 < self.cooldown[0] <= self.cooldown[1]):
            raise ValueError(
                "the cooldown range must be two positive numbers of seconds, the smaller first, "
                f"not {self.cooldown!r}"
            )

    @property
    def minimum(self) -> int:
        return self.min_np or self.n

    @property
    def maximum(self) -> float:
        return self.max_np or math.inf


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def default_timeout() -> float:
    text = os.environ.get("HOROVOD_ELASTIC_TIMEOUT")
    try:
        return float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        raise ValueError(f"HOROVOD_ELASTIC_TIMEOUT must be in seconds, not {text!r}") from None
