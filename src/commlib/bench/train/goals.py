"""The project's goals for training, and how a run's figures stand to them."""

from dataclasses import dataclass

from commlib.bench.train.candidates import NAMES
from commlib.bench.train.results import Results, Spread

# Over 10,000 steps, this is less than the smallest Python object in each.
_FLAT_KIB = 128


@dataclass(frozen=True)
class Goal:
    what: str
    #: None if a figure that it needs is missing.
    value: float | None
    limit: float

    @property
    def met(self) -> bool | None:
        return None if self.value is None else self.value <= self.limit


def goals(results: Results) -> list[Goal]:
    ours = ("ddp-commlib", "optimizer")
    if results.plan.device == "cuda":
        speed = [_step_goal(results, library) for library in ours]
    else:
        speed = [_added_goal(results, "ddp-commlib", 0.6), _added_goal(results, "optimizer", 1 / 3)]
    small = _ratio(results.small("optimizer"), results.small("horovod"))
    return [
        *speed,
        Goal("small hvd.allreduce: time over Horovod's", small, 0.2),
        *(goal for library in ours for goal in _memory_goals(results, library)),
    ]


def _added_goal(results: Results, library: str, limit: float) -> Goal:
    own, peer = (results.added(s) if (s := results.best(k)) else None for k in (library, "gloo"))
    return Goal(f"{NAMES[library]}: added time over {NAMES['gloo']}'s", _ratio(own, peer), limit)


def _step_goal(results: Results, library: str) -> Goal:
    own, peer = (Spread.of(s.steps) if (s := results.best(k)) else None for k in (library, "nccl"))
    return Goal(f"{NAMES[library]}: step over {NAMES['nccl']}'s", _ratio(own, peer), 1.05)


def _memory_goals(results: Results, library: str) -> list[Goal]:
    series = results.best(library)
    extra = results.extra_memory(series) if series else None
    growth = series.growth if series else None
    return [
        Goal(
            f"{NAMES[library]}: extra copies of the gradients",
            None if extra is None else extra / results.gradient_bytes,
            1,
        ),
        Goal(
            f"{NAMES[library]}: KiB gained in {results.plan.soak:,} steps of a tiny model",
            None if growth is None else growth / 1024,
            _FLAT_KIB,
        ),
    ]


def _ratio(own: Spread | None, peer: Spread | None) -> float | None:
    # Noise can make a peer seem to add nothing, and no ratio to that has a meaning.
    return own.median / peer.median if own and peer and peer.median > 0 else None
