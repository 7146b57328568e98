"""The JAX primitive behind every collective.

`jax.experimental.io_callback` would need no private names. But when it is ordered it cannot be
differentiated, batched or rematerialized, and it copies its arguments into JAX arrays.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from commlib.jax import eager, lowering
from commlib.jax._compat import lower_with_devices
from commlib.jax.calls import Array, Call
from commlib.jax.ordering import effect

_collective = Primitive("commlib")
_collective.multiple_results = True


def bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    """Run `call`, or add it to the function that is being traced."""
    return list(_collective.bind(*arrays, call=call))


def _abstract(*avals: Any, call: Call) -> tuple[list[Any], set[Any]]:
    lower_with_devices(_collective)
    shapes = call.traced().shapes([aval.shape for aval in avals])
    pairs = zip(shapes, avals, strict=False)  # a call may have fewer results
    return [jax.core.ShapedArray(shape, aval.dtype) for shape, aval in pairs], {effect()}


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, call: Call) -> Any:
    nonzero = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    linear = call.linear(nonzero) if nonzero else None  # first, since it may refuse
    results = bind(call.traced(), primals)
    derivatives = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if linear:
        for i, derivative in zip(
            nonzero, bind(linear, [tangents[i] for i in nonzero]), strict=True
        ):
            derivatives[i] = derivative
    return results, derivatives


def _transpose(cotangents: Sequence[Array], *inputs: Array, call: Call) -> list[Array]:
    # Zeros are sent too: another rank may have used a result that this one did not.
    shapes = [x.aval.shape if ad.is_undefined_primal(x) else x.shape for x in inputs]
    results = bind(call.transposed(shapes), [ad.instantiate_zeros(each) for each in cotangents])
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(inputs, results, strict=True)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
    """One call serves the whole batch, which goes last because axis 0 holds the rows."""
    pairs = zip(arrays, axes, strict=True)
    results = bind(call.batched(), [x if a is None else jnp.moveaxis(x, a, -1) for x, a in pairs])
    pairs = zip(results, axes, strict=False)
    return results, [None if a is None else y.ndim - 1 for y, a in pairs]


_collective.def_impl(eager.run)
_collective.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_collective, lowering.lower)
ad.primitive_jvps[_collective] = _jvp
ad.primitive_transposes[_collective] = _transpose
batching.primitive_batchers[_collective] = _batch
