"""What the comparison between hosts measures."""

from dataclasses import dataclass

from commlib.bench.plan import require_positive


@dataclass(frozen=True)
class Plan:
    hosts: str
    ranks: int
    layers: int = 4
    batch: int = 1
    rounds: int = 5
    #: Trainings on the digits, of `epochs` each.
    seeds: int = 5
    epochs: int = 10
    #: The share of the held-out digits that the race is to.
    accuracy: float = 0.95
    #: Patterns of the candidates' names. With none, all run.
    only: tuple[str, ...] = ()
    #: When to give up on one collective, in seconds.
    timeout: float = 120.0

    def __post_init__(self) -> None:
        require_positive(self, "layers", "batch", "rounds", "seeds", "epochs", "timeout")
        if self.ranks < 2:
            raise ValueError(f"training between hosts needs at least 2 ranks, not {self.ranks}")
        if not 0 < self.accuracy <= 1:
            raise ValueError(f"accuracy must be above 0 and at most 1, not {self.accuracy}")
