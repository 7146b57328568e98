"""Whether a run ended as docs/elastic.md promises."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.chaos.elastic.plan import Plan
from tools.chaos.elastic.rank import digest, gradient

Result = tuple[list[Any], NDArray[Any]]


def problems_in(plan: Plan, results: Sequence[Result], events: Sequence[list[Any]]) -> list[str]:
    """`events` are what all workers logged, the lost ones included."""
    steps, weights = results[0]
    problems = [
        f"rank {rank} ends with another state than rank 0"
        for rank, theirs in enumerate(results)
        if theirs[0] != steps or not np.array_equal(theirs[1], weights)
    ]
    if not _is_result_of(plan, [shares for _, shares in steps], weights):
        problems.append("the weights are not those of the steps that were taken")
    commits = {(event[1], event[2]) for event in events if event[0] == "committed"}
    if lost := sorted(count for count, sum in commits if digest(steps[:count]) != sum):
        problems.append(f"the commit of step {lost[0]} was lost")
    if any(len(shares) < plan.min_np for _, shares in steps):
        problems.append(f"a step was taken by fewer than {plan.min_np} ranks")
    planned = sum(len(incident.faults) for incident in plan.incidents)
    if (injected := sum(event[0] != "committed" for event in events)) != planned:
        problems.append(f"{injected} faults were injected, and not {planned}")
    return [*problems, *_of_epochs(plan, steps)]


def _is_result_of(plan: Plan, steps: list[Any], weights: NDArray[Any]) -> bool:
    if plan.model is not None:
        from tools.chaos.ddp.training import is_result_of

        return is_result_of(plan.model, steps, weights)
    used = [sample for shares in steps for share in shares for sample in share]
    return np.array_equal(weights, gradient(used, plan.weights))


def _of_epochs(plan: Plan, steps: list[Any]) -> Iterator[str]:
    for epoch, group in itertools.groupby(steps, lambda step: step[0]):
        batches = [shares for _, shares in group]
        # Sample by sample across the ranks, which puts the padding last.
        used = [x for shares in batches for row in zip(*shares, strict=True) for x in row]
        real, padding = used[: plan.samples], used[plan.samples :]
        if len(set(real)) != len(real) or len(padding) >= len(batches[-1]):
            yield f"epoch {epoch} used a sample twice"
        if len(real) < plan.samples and epoch != steps[-1][0]:
            yield f"epoch {epoch} left samples out"
