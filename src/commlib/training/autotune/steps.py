"""Finding the training steps in a negotiator's operations, whichever framework submits them."""

import math
from collections import Counter
from collections.abc import Hashable

from commlib.training.signatures import Signature

_OF_ALGORITHMS = ("mean", "mean_in_bytes", "exchange")
# The marker is replaced once an operation of a similar size has run this often without it.
_MOST_MISSED_RUNS = 20
# Shapes that change in every step must not fill the memory.
_MOST_KINDS = 4096


class StepDetector:
    """Times steps by a marker: a group of tensors that the optimizer reduces once in each step.

    The marker is chosen from signatures alone, so all ranks find the same steps.
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []  # of each step, by this rank's clock
        self._marker: Signature | None = None
        self._marked_at = 0.0
        self._runs: Counter[Hashable] = Counter()  # since the marker last ran

    def note(self, signature: Signature, now: float) -> None:
        """An operation has run."""
        if signature.kind == "buffer":
            # An optimizer is making buckets, and the marker may be one of those that they replace.
            self._set_marker(None, now)
        elif not _is_from_optimizer(signature):
            return
        elif self._marker and signature.specs == self._marker.specs:
            self.seconds.append(now - self._marked_at)
            self._marked_at = now
            self._runs.clear()
        else:
            if len(self._runs) >= _MOST_KINDS:
                self._runs.clear()
            self._runs[signature.specs] += 1
            if self._is_better(signature, self._runs[signature.specs]):
                self._set_marker(signature, now)

    def _is_better(self, signature: Signature, runs: int) -> bool:
        if self._marker is None:
            return runs > 1
        # A much smaller one is more likely an evaluation's metrics.
        return runs > _MOST_MISSED_RUNS and 2 * _count(signature) >= _count(self._marker)

    def _set_marker(self, marker: Signature | None, now: float) -> None:
        self._marker, self._marked_at = marker, now
        self._runs.clear()
        self.seconds.clear()


def _is_from_optimizer(signature: Signature) -> bool:
    """A script's own allreduce, of a loss for example, is seldom a group."""
    specs = signature.specs
    is_group = len(specs) > 1 or any(name for name, _, _ in specs)
    return signature.kind in _OF_ALGORITHMS or (signature.kind == "allreduce" and is_group)


def _count(signature: Signature) -> int:
    return sum(math.prod(extent or 0 for extent in shape) for _, _, shape in signature.specs)
