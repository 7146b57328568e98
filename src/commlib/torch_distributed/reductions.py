"""PyTorch's `ReduceOp`s, in a communicator's terms."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from commlib.torch_distributed._compat import premul_factor


class ReduceSpec(NamedTuple):
    op: str = "sum"
    factor: float | Tensor | None = None

    @classmethod
    def of(cls, options: Any) -> "ReduceSpec":
        """Read a call's options. Without any, or without a reduction, it is a sum."""
        op = getattr(options, "reduceOp", None)
        if op is None:
            return _PLAIN[ReduceOp.SUM]
        kind = getattr(op, "op", op)
        if kind in _PLAIN:
            return _PLAIN[kind]
        if kind == ReduceOp.PREMUL_SUM:
            return cls(factor=premul_factor(op))
        raise ValueError(f"commlib has no reduction {kind}")

    def prepare(self, x: Tensor) -> Tensor:
        """Return what this rank adds to the reduction."""
        return x if self.factor is None else (x * self.factor).view_as(x)


_PLAIN = {
    ReduceOp.SUM: ReduceSpec("sum"),
    ReduceOp.AVG: ReduceSpec("mean"),
    ReduceOp.PRODUCT: ReduceSpec("prod"),
    ReduceOp.MIN: ReduceSpec("min"),
    ReduceOp.MAX: ReduceSpec("max"),
    ReduceOp.BAND: ReduceSpec("band"),
    ReduceOp.BOR: ReduceSpec("bor"),
    ReduceOp.BXOR: ReduceSpec("bxor"),
}
