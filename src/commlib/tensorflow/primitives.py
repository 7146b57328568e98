"""Collectives on groups of dense tensors, with their gradients.

The gradients are scaled as Horovod's are, so that a script trains the same model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from commlib.tensorflow import bridge
from commlib.tensorflow.queries import rank_in, rank_op, size_in
from commlib.tensorflow.replicas import StepCheck
from commlib.tensorflow.session_waits import PendingResult
from commlib.tensorflow.sessions import traced_name
from commlib.training import collectives, lossy
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import DeviceOps, Tensor
from commlib.training.mismatch import labelled
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp

Tensors = list[Tensor]

_NUMBER, _FLAG = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.bool)
_NONLINEAR_OPS = {
    ReduceOp.Min: tf.reduce_min,
    ReduceOp.Max: tf.reduce_max,
    ReduceOp.Product: tf.reduce_prod,
}


@dataclass
class _Forward:
    """What identified a call that has run: its name, or else its number."""

    name: str | None = None
    number: Tensor | None = None


@dataclass(frozen=True)
class Call:
    """Who takes part in a collective, under which name, and how they reduce."""

    name: str | None
    process_set: ProcessSet
    device: str = ""
    op: ReduceOp = ReduceOp.Average
    prescale: float = 1.0
    postscale: float = 1.0
    labels: Sequence[str] = ()  # of the tensors, for a mismatch
    names: Sequence[str] = ()  # of the tensors, on which the ranks must agree
    keys: Sequence[str] = ()  # under which a lossy compressor keeps their residuals
    priority: int = 0
    step: StepCheck | None = None  # a training step, counted by this call's first op
    number: Tensor | None = None  # that is added to the name when the call runs
    _forward: _Forward = field(default_factory=_Forward, init=False)

    def backward(self, **changes: Any) -> Self:
        """Return the gradient's call, named after this one: backward order may differ by rank."""
        name = f"gradient of {self._forward.name or 'unnamed operation'}"
        number = self._forward.number if self.number is None else self.number
        return replace(self, name=name, number=number, names=(), step=None, **changes)

    @bridge.no_autograph
    def run(
        self,
        submit: Callable[..., Any],
        tensors: Tensors,
        results: Sequence[tf.TensorSpec],
        **arguments: Any,
    ) -> Tensors:
        name = self._forward.name = traced_name(self.name, self.process_set)
        step = self.step if self.step and self.step.needs_op() else None
        is_eager = tf.executing_eagerly()
        returns_number = not (name or is_eager)

        def body(values: Tensors, device_ops: DeviceOps, name: str | None) -> PendingResult:
            common = {"name": name, "process_set": self.process_set, "device_ops": device_ops}
            operation = submit(values, **common, **arguments)

            def finish() -> Tensors:
                with labelled(self.labels):
                    done = list(operation.wait())
                if not name:
                    number = np.int64(operation.signature.key.rpartition("#")[2])
                    if is_eager:
                        self._forward.number = number
                    else:
                        done.append(number)
                return [*done, step.run()] if step else done

            return PendingResult(finish, operation)

        extras = [_NUMBER] * returns_number + [_FLAG] * bool(step)
        outputs = bridge.call(
            body,
            tensors,
            [*results, *extras],
            name=name,
            number=self.number,
            device=self.device,
            is_step=bool(step) and self.process_set is global_process_set,
        )
        if step:
            step.take(outputs.pop())
        if returns_number:
            self._forward.number = outputs.pop()
        return outputs

    @property
    def reduction(self) -> dict[str, Any]:
        factors = {"prescale": self.prescale, "postscale": self.postscale}
        return {"op": self.op, "priority": self.priority, **factors}


def allreduce(tensors: Tensors, call: Call, compressor: LossyCompressor | None = None) -> Tensors:
    submit = lossy.allreduce_for(compressor, call.keys)

    def forward(xs: Tensors) -> Tensors:
        return call.run(submit, xs, _same_specs(xs), names=call.names, **call.reduction)

    def backward(xs: Tensors, grads: Tensors) -> Tensors:
        if call.op in _NONLINEAR_OPS:
            return _nonlinear_gradients(xs, grads, call)
        return allreduce(grads, call.backward())

    return _differentiable(forward, backward, tensors)


def reducescatter(tensors: Tensors, call: Call) -> Tensors:
    def forward(xs: Tensors) -> Tensors:
        return call.run(collectives.reducescatter, xs, _specs_with_any_rows(xs), **call.reduction)

    def backward(xs: Tensors, grads: Tensors) -> Tensors:
        whole = allgather(grads, call.backward())
        if call.op in _NONLINEAR_OPS:
            return _nonlinear_gradients(xs, whole, call, are_summed=True)
        factor = call.prescale * call.postscale
        if call.op == ReduceOp.Sum:
            ranks = size_in(call.process_set, tf.float64)
            return [grad * tf.cast(ranks * factor, grad.dtype) for grad in whole]
        return [grad * factor for grad in whole]

    return _differentiable(forward, backward, tensors)


def allgather(tensors: Tensors, call: Call) -> Tensors:
    def forward(xs: Tensors) -> Tensors:
        return call.run(collectives.allgather, xs, _specs_with_any_rows(xs), names=call.names)

    def backward(xs: Tensors, grads: Tensors) -> Tensors:
        plain = call.backward(op=ReduceOp.Average, prescale=1.0, postscale=1.0)
        # A scalar is gathered as one row.
        rows = tf.stack([tf.concat([tf.shape(x, tf.int64), [1]], 0)[0] for x in xs])
        (gathered,) = allgather([rows[tf.newaxis]], plain)
        starts = tf.reduce_sum(gathered[: rank_in(call.process_set)], 0)
        return [
            tf.reshape(grad[starts[i] : starts[i] + rows[i]], tf.shape(x))
            for i, (x, grad) in enumerate(zip(xs, allreduce(grads, plain), strict=True))
        ]

    return _differentiable(forward, backward, tensors)


def broadcast(tensors: Tensors, root: int, call: Call) -> Tensors:
    def forward(xs: Tensors) -> Tensors:
        return call.run(collectives.broadcast, xs, _same_specs(xs), root=root)

    def backward(_: Tensors, grads: Tensors) -> Tensors:
        means = allreduce(grads, call.backward())
        # Otherwise a graph could drop the allreduce on the ranks that do not use its result.
        with tf.control_dependencies(means):
            is_root = tf.equal(rank_op(), root)
            return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]

    return _differentiable(forward, backward, tensors)


def alltoall(tensor: Tensor, splits: Tensor | None, call: Call) -> Tensors:
    """Return the rows that arrived, and how many came from each rank."""

    def submit(values: Tensors, **common: Any) -> Any:
        counts = None if splits is None else np.asarray(values[1]).tolist()
        return collectives.alltoall(values[0], counts, **common)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def exchange(x: Tensor, *counts: Tensor) -> tuple[Tensors, Any]:
        results = [*_specs_with_any_rows([x]), tf.TensorSpec([None], tf.int64)]
        arrived, rows = call.run(submit, [x, *counts], results)

        def backward(grad: Tensor, _: Tensor) -> Tensors:
            returned, _ = alltoall(tf.convert_to_tensor(grad), rows, call.backward())
            return [returned, *[None] * len(counts)]

        return [arrived, tf.cast(rows, tf.int32)], backward

    return list(exchange(tensor) if splits is None else exchange(tensor, splits))


@bridge.no_autograph
def _differentiable(
    forward: Callable[[Tensors], Tensors],
    backward: Callable[[Tensors, Tensors], Tensors],
    tensors: Tensors,
) -> Tensors:
    inexact = [i for i, x in enumerate(tensors) if x.dtype.is_floating or x.dtype.is_complex]
    if not inexact:
        return forward(tensors) if tensors else []

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def run(*xs: Tensor) -> tuple[Tensors, Any]:
        ys = forward(list(xs))

        def gradient(*grads: Tensor) -> Tensors:
            # A rank may leave a result unused, and must still send something for it.
            dense = [
                tf.zeros_like(ys[i]) if grads[i] is None else tf.convert_to_tensor(grads[i])
                for i in inexact
            ]
            found = dict(zip(inexact, backward([xs[i] for i in inexact], dense), strict=True))
            return [found.get(i) for i in range(len(xs))]

        return ys, gradient

    return list(run(*tensors))


def _nonlinear_gradients(
    xs: Tensors, grads: Tensors, call: Call, are_summed: bool = False
) -> Tensors:
    """Return the gradients of Min, Max or Product, which depend on every rank's input."""
    plain = call.backward(op=ReduceOp.Sum, prescale=1.0, postscale=1.0)
    stacks = allgather([x[tf.newaxis] for x in xs], plain)
    totals = grads if are_summed else allreduce(grads, plain)
    with tf.GradientTape() as tape:
        tape.watch(stacks)
        reduced = [
            _NONLINEAR_OPS[call.op](stack * call.prescale, 0) * call.postscale for stack in stacks
        ]
    rank = rank_in(call.process_set)
    return [grad[rank] for grad in tape.gradient(reduced, stacks, totals)]


def _same_specs(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, x.dtype) for x in tensors]


def _specs_with_any_rows(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tf.TensorShape([None]) + x.shape[1:], x.dtype) for x in tensors]
