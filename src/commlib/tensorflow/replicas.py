"""The replica check, in eager mode and in graphs."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from commlib.tensorflow import _compat, bridge, sessions
from commlib.tensorflow.session_waits import PendingResult
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet
from commlib.training.variable_checks import VariableCheck

Weights = Iterable[tuple[str, Any]]

_CHECKS, _READS = "_commlib_replica_checks", "_commlib_reads"


class StepCheck:
    """The replica check of one step in a graph. The reduction's op counts it, to save an op.

    That op also compares the weights if it can reach them. Otherwise a branch does.
    """

    def __init__(self, check: VariableCheck, weights: Weights, process_set: ProcessSet) -> None:
        self._check, self._weights = check, list(weights)
        self._is_due: Tensor | None = None
        if sessions.is_building():
            # A session's ops run in any order, so they can share neither a count nor a name.
            name = sessions.traced_name("weights", process_set)
            self._check = type(check)(str(name), process_set)
        is_ordered = _compat.orders_stateful_ops(tf.compat.v1.get_default_graph())
        self._compares_in_op = is_ordered and all(_is_eager(each) for _, each in self._weights)

    def needs_op(self) -> bool:
        """Return whether the next op must call `run`."""
        return self._is_due is None

    def run(self) -> Tensor:
        """Return the value of the op's output for `take`."""
        if self._compares_in_op:
            step_now(self._check, self._weights)
            return np.False_
        return np.bool_(self._check.count_step())

    def take(self, output: Tensor) -> None:
        self._is_due = output
        if self._compares_in_op:
            _register_reads()
            graph = output.graph
            reads = getattr(graph, _READS, {})
            reads[output.op.name] = [graph.capture(each.handle) for _, each in self._weights]
            setattr(graph, _READS, reads)

    @bridge.no_autograph
    def finish(self, grads: list[Tensor]) -> list[Tensor]:
        """Add the branch if one is needed. Return the gradients, for use after it."""
        if self._compares_in_op or not self._weights:
            return grads
        names, weights = zip(*self._weights, strict=True)

        def compare_now(values: list[Tensor]) -> list[Tensor]:
            self._check.compare(zip(names, values, strict=True))
            return [np.True_]

        def body(values: list[Tensor], *_: object) -> PendingResult:
            return PendingResult(lambda: compare_now(values))

        def compare() -> Tensor:
            values = [tf.stop_gradient(tf.convert_to_tensor(weight)) for weight in weights]
            return bridge.call(body, values, [tf.TensorSpec([], tf.bool)], device="CPU")[0]

        compared = tf.cond(self._is_due, compare, lambda: tf.constant(False))
        with tf.control_dependencies([compared]):
            return [tf.identity(grad) for grad in grads]


def step_now(check: VariableCheck, weights: Weights) -> None:
    """Count a step, and compare the weights if that is due. They are eager, or variables."""
    if check.count_step():
        check.compare(weights, lambda weight: np.asarray(weight.numpy()))


def _is_eager(weight: Any) -> bool:
    """Return whether this is a variable that is neither a session's nor a function's argument."""
    is_variable = isinstance(weight, tf.Variable) and not sessions.is_building()
    return is_variable and not tf.is_symbolic_tensor(weight.handle)


@functools.cache
def _register_reads() -> None:
    _compat.register_resource_resolver(_commlib_reads)


def _commlib_reads(op: Any, reads: Any, writes: Any) -> bool:
    """Have a `tf.function` order a step's op as one that reads the weights, which costs nothing."""
    handles = getattr(op.graph, _READS, {}).pop(op.name, ())
    reads.update(handles)
    return bool(handles)


class TapeCheck(VariableCheck):
    """A step may be made of many tapes, and the broadcast may follow it.

    So the comparison is deferred for as long as the weights are those that the first tape saw.
    """

    def __init__(self, name: str, process_set: ProcessSet) -> None:
        super().__init__(name, process_set)
        self._first_checksums: dict[object, int] = {}
        self._has_stepped = self._is_due = False

    def count_step(self) -> bool:
        self._is_due = super().count_step()
        return self._is_due or not self._first_checksums

    def compare(
        self,
        weights: Weights,
        to_host: Callable[[Tensor], NDArray[Any]] = np.asarray,
    ) -> None:
        weights = list(weights)
        for position, (name, weight) in enumerate(weights):
            if self._has_stepped:
                break
            # Tapes may share only some of their variables. A branch passes values.
            key = id(weight) if isinstance(weight, tf.Variable) else (position, name)
            checksum = zlib.crc32(to_host(weight).tobytes())
            self._has_stepped = self._first_checksums.setdefault(key, checksum) != checksum
        if not self._is_due:
            return
        if self._max(np.array(self._has_stepped)):
            super().compare(weights, to_host)
        else:
            self.restart()


@bridge.no_autograph
def check_of(variables: Iterator[Any], process_set: ProcessSet) -> VariableCheck | None:
    """Return the check for tapes of these variables, which outlasts each tape and each trace."""
    if (first := next(variables, None)) is None:
        return None
    if not _is_eager(first):
        return _check_by_shapes(tuple(str(each.shape) for each in (first, *variables)), process_set)
    checks: dict[ProcessSet, TapeCheck] = vars(first).setdefault(_CHECKS, {})
    if process_set not in checks:
        checks[process_set] = TapeCheck("weights", process_set)
    return checks[process_set]


@functools.cache
def _check_by_shapes(shapes: tuple[str, ...], process_set: ProcessSet) -> TapeCheck:
    """Variables that are a function's arguments are new objects in each trace."""
    return TapeCheck("weights", process_set)
