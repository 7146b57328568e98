"""Which settings to try, and which to keep."""

from collections.abc import Generator, Mapping, Sequence

Choice = dict[str, int]

# A smaller gain could be noise.
_LEAST_GAIN = 0.03


def search(
    default: Choice, candidates: Mapping[str, Sequence[int]]
) -> Generator[Choice, float, tuple[Choice, float]]:
    """Yield each choice to try. The caller sends back the seconds that a step took with it.

    Return the choice to keep, and the ratio of its time to the default's. The settings barely
    affect each other, so they are varied one at a time.
    """
    best = default
    shortest = yield default
    for name, values in candidates.items():
        for value in values:
            choice = best | {name: value}
            seconds = yield choice
            if _gains(seconds, shortest):
                best, shortest = choice, seconds
    if best == default:
        return default, 1.0
    # The best of several may have been lucky, and a job that is still warming up favours whatever
    # comes late. So the winner must win again, with the default coming after it.
    seconds = yield best
    usual = yield default
    return (best, seconds / usual) if _gains(seconds, usual) else (default, 1.0)


def _gains(seconds: float, other: float) -> bool:
    return seconds < other * (1 - _LEAST_GAIN)
