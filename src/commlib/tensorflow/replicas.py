"""The replica check, in eager mode and in graphs."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from commlib.tensorflow import bridge, sessions
from commlib.tensorflow.errors import translating
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.replicas import ReplicaCheck
from commlib.training.spaces import Tensor

_CHECKS = "_commlib_replica_checks"


class Step:
    """One reduction of gradients. In a graph its op counts it, since a further op would be slow."""

    def __init__(self, check: ReplicaCheck, counts_in_op: bool) -> None:
        self.check, self._counts_in_op = check, counts_in_op
        self.is_due: Tensor | None = None

    @classmethod
    def of(cls, check: ReplicaCheck | None, process_set: ProcessSet) -> Self | None:
        if check is None:
            return None
        if not sessions.is_building():
            return cls(check, counts_in_op=not tf.executing_eagerly())
        # A session's ops run in any order, so they can share neither a count nor a name.
        check = type(check)(str(sessions.traced_name("weights", process_set)), process_set)
        # Another check's error can cancel an op that does not block, on only some of the ranks.
        return cls(check, process_set is global_process_set and sessions.claim_thread())

    def needs_counting(self) -> bool:
        """Tell whether the next op must count the step. In a session, that one may block."""
        return self._counts_in_op and self.is_due is None

    def finish(self, weights: Iterable[tuple[str, Any]], grads: list[Tensor]) -> list[Tensor]:
        """Compare the named weights if that is due. Return the gradients, for use afterwards."""
        if tf.executing_eagerly():
            if self.check.count_step():
                translating(self.check.compare)(weights, lambda x: np.asarray(x.numpy()))
            return grads
        weights = list(weights)
        if not weights:
            return grads
        if self.is_due is None:
            self.is_due = tf.reshape(tf.numpy_function(self.check.count_step, [], tf.bool), [])
        names = [name for name, _ in weights]

        def body(values: list[Tensor], *_: object) -> list[Tensor]:
            self.check.compare(zip(names, values, strict=True))
            return [np.True_]

        def compare() -> Tensor:
            values = [tf.stop_gradient(tf.convert_to_tensor(weight)) for _, weight in weights]
            return bridge.call(body, values, [tf.TensorSpec([], tf.bool)], device="CPU")[0]

        compared = tf.cond(self.is_due, compare, lambda: tf.constant(False))
        if not sessions.is_building():
            return grads  # a tf.function orders the uses of each variable
        with tf.control_dependencies([compared]):
            return [tf.identity(grad) for grad in grads]


class TapeCheck(ReplicaCheck):
    """A step may be made of many tapes, and the broadcast may follow it.

    So the comparison is put off for as long as the weights are those that the first tape saw.
    """

    _first_checksum: int | None = None
    _has_stepped = _is_due = False

    def count_step(self) -> bool:
        self._is_due = super().count_step()
        return self._is_due or self._first_checksum is None

    def compare(
        self,
        weights: Iterable[tuple[str, Tensor]],
        to_host: Callable[[Tensor], NDArray[Any]] = np.asarray,
    ) -> None:
        weights = list(weights)
        if not self._has_stepped:
            checksum = 0
            for _, weight in weights:
                checksum = zlib.crc32(to_host(weight).tobytes(), checksum)
            self._has_stepped = self._first_checksum not in (None, checksum)
            self._first_checksum = checksum
        if not self._is_due:
            return
        if self._max(np.array(self._has_stepped)):
            super().compare(weights, to_host)
        else:
            self._channel = None  # which restarts the count


def check_of(variable: Any, process_set: ProcessSet) -> TapeCheck:
    """Return the check of the tapes whose first trained source is `variable`."""
    checks: dict[ProcessSet, TapeCheck] = vars(variable).setdefault(_CHECKS, {})
    if process_set not in checks:
        checks[process_set] = TapeCheck("weights", process_set)
    return checks[process_set]
