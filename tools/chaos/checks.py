"""Whether a run ended as docs/errors.md promises."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tools.chaos.plan import Plan

LAUNCHER = -1
_PEER_ERRORS = ("PeerLostError", "ExcludedError")
_COMM_ERRORS = ("CommError", "CommTimeoutError", *_PEER_ERRORS)


class Ending(NamedTuple):
    joined: bool
    """Whether `init` had returned."""
    kind: str
    ranks: list[int]
    message: str


@dataclass
class Observed:
    injected: bool = False
    statuses: dict[int, int | None] = field(default_factory=dict)
    """By rank, or of the LAUNCHER. None for one that never ended."""
    endings: dict[int, Ending] = field(default_factory=dict)
    leftovers: list[str] = field(default_factory=list)
    launcher_log: str = ""


def problems_in(plan: Plan, observed: Observed) -> list[str]:
    problems = [] if observed.injected else ["the job failed before its fault"]
    problems += [f"left behind: {text}" for text in observed.leftovers]
    for who, status in observed.statuses.items():
        name = "the launcher" if who == LAUNCHER else f"rank {who}"
        killed = plan.fault == "kill" and who == plan.victim
        if status is None:
            problems.append(f"{name} hangs")
        elif who == LAUNCHER:
            problems += _of_launcher(plan, status, observed.launcher_log)
        elif not killed and (status != 1 or who not in observed.endings):
            problems.append(f"{name} ended with status {status}, and not by its error")
    for rank, ending in observed.endings.items():
        problems += (f"rank {rank} {fault}" for fault in _of_rank(plan, rank, ending))
    return problems


def _of_launcher(plan: Plan, status: int, text: str) -> Iterator[str]:
    if status == 0:
        yield "the launcher reports success"
    elif plan.fault == "kill":
        blamed = f"first failure: rank {plan.victim} on host{plan.hosts[plan.victim]}"
        if status != 128 + signal.SIGKILL or blamed not in text:
            yield f"the launcher, with status {status}, does not name the killed rank"


def _of_rank(plan: Plan, rank: int, ending: Ending) -> Iterator[str]:
    if ending.kind not in (_PEER_ERRORS if ending.joined else _COMM_ERRORS):
        yield f"raised {ending.kind}"
    # A launcher stops more ranks, and in init a rank may be held up by the victim, and so blamed.
    elif (
        ending.joined
        and not plan.launched
        and not _names_the_right_ranks(plan, rank, set(ending.ranks))
    ):
        yield f"names {ending.ranks}"


def _names_the_right_ranks(plan: Plan, rank: int, named: set[int]) -> bool:
    # The affected ranks can only guess, if they are back, or if nobody ever reached them.
    if rank in plan.affected and (
        plan.in_init or (plan.fault == "cut" and plan.recovery is not None)
    ):
        return bool(named)
    if rank in plan.affected and plan.fault == "cut":
        return bool(named) and not named & plan.affected
    # Of two, the higher cannot give the lower up. That one wakes to find it gone.
    if plan.fault == "freeze" and len(plan.hosts) == 2 and plan.affected == {rank} == {0}:
        return named == {1}
    # A link that comes back between two decisions leaves each side with some of either.
    if plan.fault == "cut" and plan.recovery is not None:
        return bool(named)
    return named >= plan.affected if plan.in_init else named == plan.affected
