"""The replica check, in a step that may be traced.

A call into Python costs more than the check may, and on a GPU copies its arguments. So the call
that reduces the gradients also counts the step, and the weights are read only in a branch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from commlib.jax import calls, trees
from commlib.jax.calls import Array
from commlib.jax.primitive import bind
from commlib.training.device_ops import Shape
from commlib.training.replicas import ReplicaCheck

T = TypeVar("T")
Comparer = Callable[[Iterable[tuple[str, Any]]], Any]


def count_step(check: ReplicaCheck, reduce: Callable[[], T]) -> tuple[T, Comparer]:
    """Call `reduce`, whose first collective counts a step.

    Return its result, and a function that takes named weights and compares them if that is due.
    That function returns the result again, tied to the comparison. Update the weights from this
    one, or XLA copies them in every step so that the comparison can still read them.
    """
    counted: list[tuple[calls.CallSite, Array]] = []

    def bind_counting(call: calls.Call, arrays: Sequence[Array]) -> list[Array]:
        if counted or not check.is_on:
            return bind(call, arrays)
        *results, is_due = bind(_CountStep(call.site, call, check), [*arrays, np.False_])
        counted.append((call.site, is_due))
        return results

    with trees.using_binder(bind_counting):
        result = reduce()

    def compare(weights: Iterable[tuple[str, Any]]) -> Any:
        if not counted:
            return result
        site, is_due = counted[0]
        if not isinstance(is_due, jax.core.Tracer):
            if is_due:
                _compare(site, check, weights)
            return result
        named = list(weights)  # here, and not in the branch, where a tracer could leak
        is_done = jax.lax.cond(is_due, lambda: _compare(site, check, named), lambda: np.True_)
        return jax.tree.map(lambda x: jnp.where(is_done, x, 0) if _is_float(x) else x, result)

    return result, compare


def _compare(
    site: calls.CallSite, check: ReplicaCheck, weights: Iterable[tuple[str, Any]]
) -> Array:
    """Return True, which XLA cannot know in advance."""
    named = [(name, x) for name, x in weights if _is_float(x)]
    site = replace(site, leaves=tuple(name for name, _ in named))
    arrays = [jax.lax.stop_gradient(jnp.asarray(x)) for _, x in named]
    return bind(_CompareWeights(site, check), [np.True_, *arrays])[0]


def _is_float(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) if dtype is None else bool(jnp.issubdtype(dtype, jnp.inexact))


@dataclass(frozen=True)
class _CountStep(calls.Call):
    """Wraps a call, and adds a placeholder input and one result: whether to compare."""

    inner: calls.Call
    check: ReplicaCheck

    def run(self, arrays: calls.Arrays, executor: calls.Executor) -> calls.Arrays:
        if isinstance(self.inner, calls.Allreduce):
            return executor.allreduce(self.inner.site, arrays[:-1], self.inner.options, self.check)
        return [*self.inner.run(arrays[:-1], executor), np.array(self.check.count_step())]

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return isinstance(self.inner, calls.Allreduce) and self.inner.is_plain(dtypes[:-1])

    def batched(self) -> Self:
        return replace(self, inner=self.inner.batched())

    def linear(self, indices: Sequence[int]) -> Any:
        return self.inner.linear(indices)

    def transposed(self, shapes: Sequence[Shape]) -> calls.Call:
        raise NotImplementedError("counting a step is not linear")


@dataclass(frozen=True)
class _CompareWeights(calls.Call):
    """Its first input is a placeholder for its only result. The others are the weights."""

    check: ReplicaCheck

    def run(self, arrays: calls.Arrays, executor: calls.Executor) -> calls.Arrays:
        self.check.compare(zip(self.site.leaves, arrays[1:], strict=True))
        return [np.array(True)]

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return False

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return shapes[:1]

    def transposed(self, shapes: Sequence[Shape]) -> calls.Call:
        raise NotImplementedError("comparing weights is not linear")
