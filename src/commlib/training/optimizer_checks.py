"""Checks of the arguments that every adapter's optimizer takes."""

import math
from typing import Any

from commlib._util import checks
from commlib.training import lossy
from commlib.training.collectives import choose_op
from commlib.training.reduction import ReduceOp


def reduction(op: int, compression: Any, gradient_predivide_factor: float = 1.0) -> ReduceOp:
    """Return `op` as a ReduceOp, or raise if the three arguments do not suit each other."""
    op = choose_op(op, None)
    lossy.check(compression, op)
    checks.number("gradient_predivide_factor", gradient_predivide_factor, above=0, below=math.inf)
    if gradient_predivide_factor != 1 and op != ReduceOp.Average:
        raise ValueError(f"gradient_predivide_factor needs op=Average, not {op.name}")
    return op


def passes(backward_passes_per_step: int) -> int:
    return checks.integer("backward_passes_per_step", backward_passes_per_step, 1)
