"""Reducing the gradients of one training step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from commlib.tensorflow import primitives, replicas
from commlib.tensorflow.collectives import reduce_group
from commlib.tensorflow.errors import translating
from commlib.tensorflow.primitives import Call
from commlib.tensorflow.queries import size_in
from commlib.tensorflow.slices import divided
from commlib.training import optimizer_checks
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Tensor
from commlib.training.mismatch import label_of
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.variable_checks import VariableCheck

_step_now = translating(replicas.step_now)


class GradientReducer:
    """Reduces all gradients as one group, since blocking ops could not overlap each other."""

    def __init__(
        self,
        device_dense: str,
        device_sparse: str,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        predivide: float,
        process_set: ProcessSet,
        scale_local: bool,
        name: str = "gradients",
    ) -> None:
        op = optimizer_checks.reduction(op, compression, predivide)
        self._call = Call(name, process_set, device_dense, op, 1 / predivide, predivide)
        self.process_set = process_set
        self._device_sparse, self._compression = device_sparse, compression
        self._sparse_as_dense, self._scale_local = sparse_as_dense, scale_local
        self._local: dict[int, Any] = {}  # holds each, so that its id is not reused

    def keep_local(self, source: Any) -> None:
        self._local[_identity(source)] = source

    def is_local(self, source: Any) -> bool:
        return _identity(source) in self._local

    def check_of(self, sources: Sequence[Any]) -> VariableCheck | None:
        """Return the replica check for a caller that lives for only one step, such as a tape."""
        variables = (_variable(source) for source in sources if not self.is_local(source))
        trained = (each for each in variables if each is not None and each.trainable)
        return replicas.check_of(trained, self.process_set)

    def __call__(
        self,
        grads: Sequence[Tensor | None],
        sources: Sequence[Any],
        check: VariableCheck | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """`check` compares the ranks' trained sources, or `weights` in their place."""
        results = list(grads)
        process_set = self.process_set
        # The global set is not asked, or each change of the ranks would need a new trace.
        if process_set is not global_process_set and process_set.included() is False:
            return results
        shared = []
        for index, (grad, source) in enumerate(zip(grads, sources, strict=True)):
            if grad is None:
                continue
            if not self.is_local(source):
                shared.append(index)
            elif self._scale_local:
                results[index] = divided(grad, size_in(process_set, tf.int64))
        tensors = [results[index] for index in shared]
        if self._sparse_as_dense:
            tensors = [tf.convert_to_tensor(grad) for grad in tensors]
        labels = [label_of(sources[index]) for index in shared]
        # Otherwise ranks that lack different gradients could add those of different variables.
        places = [index for index, source in enumerate(sources) if not self.is_local(source)]
        numbers = {index: f"gradient {number}" for number, index in enumerate(places)}
        trained = [i for i in shared if getattr(sources[i], "trainable", False)]
        if check and trained:
            check.note_variable(sources[trained[0]])
        compared = (
            (label_of(sources[i]), weights[i] if weights else _unwrapped(sources[i]))
            for i in trained
        )
        is_eager = tf.executing_eagerly()
        step = replicas.StepCheck(check, compared, process_set) if check and not is_eager else None
        names = [numbers[index] for index in shared]
        call = replace(self._call, labels=labels, names=names, step=step)
        if places and not shared:
            # A rank that has no gradient still takes part, and fails if another rank has one.
            primitives.allreduce([tf.zeros(0)], replace(call, names=["no gradient"]))
        if isinstance(self._compression, LossyCompressor):
            # By variable, since a tape and its reducer last for only one step.
            label = self._compression.label
            keys = [f"{label(_variable(sources[i]))}/{numbers[i]}" for i in shared]
            call = replace(call, keys=keys)
        reduced = reduce_group(tensors, call, self._compression, self._device_sparse)
        if step:
            reduced = step.finish(reduced)
        elif check:
            _step_now(check, compared)
        for index, grad in zip(shared, reduced, strict=True):
            results[index] = grad
        return results


def _variable(source: Any) -> Any:
    """Return None for a tensor. For a Keras variable, return the TensorFlow one inside."""
    candidates = getattr(source, "value", None), source
    return next((each for each in candidates if isinstance(each, tf.Variable)), None)


def _unwrapped(source: Any) -> Any:
    variable = _variable(source)
    return source if variable is None else variable


def _identity(source: Any) -> int:
    return id(_unwrapped(source))
