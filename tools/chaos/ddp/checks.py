"""Whether a job that went on with `shrink` ended as docs/elastic.md promises."""

from collections.abc import Sequence

import numpy as np

from tools.chaos.ddp.plan import Plan
from tools.chaos.ddp.rank import Result, share_of
from tools.chaos.ddp.training import is_result_of


def problems_in(plan: Plan, results: Sequence[Result]) -> list[str]:
    """`results` are the survivors'."""
    sizes, weights, _ = results[0]
    problems = []
    for rank, theirs in enumerate(results):
        if theirs.sizes != sizes or not np.array_equal(theirs.weights, weights):
            problems.append(f"rank {rank} ends with another state than rank 0")
        for before, returned, after in theirs.resumptions:
            if after < before:
                problems.append(f"rank {rank} went back from step {before} to {after}")
            if returned != after:
                problems.append(f"shrink returned {returned} on rank {rank}, after {after} steps")
    steps = [[share_of(step, rank) for rank in range(size)] for step, size in enumerate(sizes)]
    if not is_result_of(plan.model, steps, weights):
        problems.append("the weights are not those of the steps that were taken")
    return problems
