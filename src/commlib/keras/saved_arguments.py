"""The arguments of `DistributedOptimizer` that decide the size of an update, in a saved model.

They end the optimizer's name, as in "SGD-Adasum-SumPasses". That is the one place in the file
that Keras both keeps and ignores, so the model still loads where there is no commlib.
"""

import re
from typing import Any, NamedTuple

from commlib.training.reduction import ReduceOp

_NAME = re.compile(r"(.*?)(?:-(Sum|Adasum))?(-SumPasses)?", re.DOTALL)


class SavedArguments(NamedTuple):
    own_name: str
    op: ReduceOp
    sums_passes: bool


def read(optimizer: Any) -> SavedArguments:
    match = _NAME.fullmatch(optimizer.name)
    assert match is not None
    return SavedArguments(match[1], ReduceOp[match[2] or "Average"], bool(match[3]))


def write(optimizer: Any, op: ReduceOp, sums_passes: bool) -> None:
    suffix = "" if op == ReduceOp.Average else f"-{op.name}"
    optimizer.name = read(optimizer).own_name + suffix + "-SumPasses" * sums_passes
