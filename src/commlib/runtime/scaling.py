"""How far a job may grow and shrink, and how long it may try."""

import math
import os
from dataclasses import dataclass

from commlib._util import checks

DEFAULT_TIMEOUT = 600.0
DEFAULT_COOLDOWN = (10.0, 600.0)


@dataclass(frozen=True, kw_only=True)
class Scaling:
    n: int
    """The slots that there must be for the job to start."""
    min_np: int | None = None
    """With fewer workers than this the job waits. None is `n`."""
    max_np: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    """How long it waits."""
    reset_limit: int | None = None
    cooldown: tuple[float, float] = DEFAULT_COOLDOWN
    """A failing host's first cooldown, and its longest."""

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1)
        for name, least in (("min_np", 1), ("max_np", 1), ("reset_limit", 0)):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), least)
        if self.minimum > self.n:
            raise ValueError(
                f"the minimum of {self.min_np} is more than the {self.n} to start with"
            )
        if self.maximum < self.n:
            raise ValueError(
                f"the maximum of {self.max_np} is less than the {self.n} to start with"
            )
        checks.number("an elastic timeout", self.timeout, above=0)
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


def default_timeout() -> float:
    text = os.environ.get("HOROVOD_ELASTIC_TIMEOUT")
    try:
        return float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        raise ValueError(f"HOROVOD_ELASTIC_TIMEOUT must be in seconds, not {text!r}") from None
