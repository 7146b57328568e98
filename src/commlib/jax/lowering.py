"""Putting a call into a compiled function: as calls of our handler, or else of Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from commlib import _xla_ffi
from commlib.jax import errors, gpu, native
from commlib.jax._compat import abstract_token, callback_frame, device_of
from commlib.jax.calls import Array, Arrays, Call, CallSite, ReduceOptions
from commlib.jax.eager import Engine
from commlib.jax.ordering import effect
from commlib.training import collectives
from commlib.training.device_ops import HOST, DeviceOps
from commlib.training.replicas import ReplicaCheck
from commlib.training.signatures import EVEN_ROWS, Signature, Spec, with_any_rows

_custom_call = Primitive("commlib_ffi")
_custom_call.multiple_results = True


def lower(ctx: Any, *operands: Any, call: Call) -> Any:
    traced, device_ops = call.traced(), _device_ops(device_of(ctx))
    if device_ops is None or not traced.is_plain([aval.dtype.name for aval in ctx.avals_in]):
        return _lower_to_callback(ctx, operands, traced)
    executor = _Handler(device_ops)
    rule = mlir.lower_fun(lambda *arrays: traced.run(list(arrays), executor), multiple_results=True)
    return rule(ctx, *operands)


def _device_ops(device: Any) -> DeviceOps | None:
    """Return None for a device whose arrays have to go through the host."""
    if device is None:
        return None
    return HOST if device.platform == "cpu" else gpu.ops_for(device)


def _lower_to_callback(ctx: Any, operands: Sequence[Any], call: Call) -> Any:
    def callback(*arrays: Array) -> Arrays:
        interrupt = None
        if (failure := _xla_ffi.failure()) is None:
            try:
                return call.run(list(arrays), Engine(HOST))
            except BaseException as error:
                failure, interrupt = errors.record(error), errors.interrupt_in(error)
        entry = callback_frame()
        errors.raise_in(entry and entry.f_back, failure, interrupt)
        raise RuntimeError(failure)

    token = ctx.tokens_in.get(effect())
    results, token, _ = mlir.emit_python_callback(
        ctx, callback, token, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=True
    )
    _pass_on(ctx, token)
    return results


def _lower_custom_call(ctx: Any, *operands: Any, site: int, results: Any) -> Any:
    with_token = ctx.replace(
        avals_in=[abstract_token(), *ctx.avals_in], avals_out=[abstract_token(), *ctx.avals_out]
    )
    rule = jax.ffi.ffi_lowering(native.TARGET, has_side_effect=True)
    token, *values = rule(with_token, ctx.tokens_in.get(effect()), *operands, site=np.uint64(site))
    _pass_on(ctx, token)
    return values


def _pass_on(ctx: Any, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect(): token})))


_custom_call.def_effectful_abstract_eval(lambda *_, site, results: (list(results), {effect()}))
mlir.register_lowering(_custom_call, _lower_custom_call)


@dataclass(frozen=True)
class _Handler:
    """The `Executor` that emits calls of the handler. XLA itself does any scaling.

    Its signatures are those of `commlib.training.collectives`.
    """

    device_ops: DeviceOps

    def allreduce(
        self,
        site: CallSite,
        arrays: Arrays,
        options: ReduceOptions,
        check: ReplicaCheck | None = None,
    ) -> Arrays:
        operands = [gpu.scaled(x, options.prescale) for x in arrays]
        signature = self._reduction("allreduce", site, options, _specs(arrays, site.leaves))
        results = self._emit(signature, site, operands, (), check)
        count = len(arrays)
        return [*(gpu.scaled(x, options.postscale) for x in results[:count]), *results[count:]]

    def reducescatter(self, site: CallSite, arrays: Arrays, options: ReduceOptions) -> Arrays:
        operands = [gpu.scaled(x, options.prescale) for x in arrays]
        signature = self._reduction("reducescatter", site, options, _specs(arrays))
        results = self._emit(signature, site, operands, [site.share_of(len(x)) for x in arrays])
        return [gpu.scaled(x, options.postscale) for x in results]

    def allgather(
        self, site: CallSite, arrays: Arrays, rows: Sequence[int], is_even: bool = False
    ) -> Arrays:
        signature = self._signature("allgather", site, EVEN_ROWS if is_even else (), _specs(arrays))
        if not is_even:
            signature = signature._replace(specs=with_any_rows(signature.specs))
        return self._emit(signature, site, arrays, rows)

    def broadcast(self, site: CallSite, arrays: Arrays, root: int) -> Arrays:
        arguments, specs = (("root_rank", root),), _specs(arrays, site.leaves)
        return self._emit(self._signature("broadcast", site, arguments, specs), site, arrays)

    def alltoall(self, site: CallSite, array: Array, splits: Sequence[int] | None) -> Arrays:
        specs = with_any_rows(_specs([array]))
        return self._emit(self._signature("alltoall", site, (), specs), site, [array])

    def zeros_like(self, array: Array) -> Array:
        return jnp.zeros_like(array)

    def _reduction(
        self, kind: str, site: CallSite, options: ReduceOptions, specs: tuple[Spec, ...]
    ) -> Signature:
        arguments = collectives.reduction_arguments(options.op, options.prescale, options.postscale)
        return self._signature(kind, site, arguments, specs, options.priority)

    def _signature(
        self, kind: str, site: CallSite, arguments: Any, specs: tuple[Spec, ...], priority: int = 0
    ) -> Signature:
        key = collectives.named_key(kind, site.name) if site.name else ""
        return Signature(key, int(priority), kind, self.device_ops.device, arguments, specs)

    def _emit(
        self,
        signature: Signature,
        site: CallSite,
        operands: Arrays,
        rows: Sequence[int] = (),
        check: ReplicaCheck | None = None,
    ) -> Arrays:
        """`rows` are those of each result, unless it has its operand's shape."""
        shapes = [(rows[i], *x.shape[1:]) if rows else x.shape for i, x in enumerate(operands)]
        results = [jax.core.ShapedArray(s, x.dtype) for s, x in zip(shapes, operands, strict=True)]
        if check:
            operands = [*operands, np.array([False, True])]
            results.append(jax.core.ShapedArray((), np.dtype(bool)))
        number = native.register(signature, site.process_set, self.device_ops, check)
        return list(_custom_call.bind(*operands, site=number, results=tuple(results)))


def _specs(arrays: Arrays, names: Sequence[str] = ()) -> tuple[Spec, ...]:
    return tuple((names[i] if names else "", *HOST.describe(x)) for i, x in enumerate(arrays))
