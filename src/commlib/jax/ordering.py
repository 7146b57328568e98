"""Keeping collectives in one order on all ranks, while JAX queues the functions that hold them.

Within a function a token orders them. A device runs its functions in the order of their dispatch,
so none is passed between functions, which would cost `jit` its fast path.

After a failure the handler fails every collective until `finish_queued`. A rank that raised at once
has dispatched no more of them, so those that another rank has queued must not run.
"""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from commlib import _xla_ffi
from commlib.jax import _compat

# Those whose functions pass no token.
_devices: set[Any] = set()
os.register_at_fork(after_in_child=_devices.clear)  # XLA's threads are gone there


@functools.cache
def effect() -> Any:
    """Return our ordered effect. A call blocks its thread, so XLA must not reorder or drop one."""
    ours = _compat.new_ordered_effect()
    _compat.keep_token_inside(ours, _needs_no_token)
    _compat.extend_effects_barrier(_raise_after_queued)
    return ours


def finish_queued() -> None:
    """Wait for the collectives in the jitted functions that have been called.

    This raises no error of theirs, which only the ranks where they ran late would see.
    """
    _take_failure()


def _needs_no_token(device: Any) -> bool:
    # A communicator keeps to one GPU, but could be used from several CPU devices.
    if device.platform == "cpu" and len(jax.local_devices(backend="cpu")) > 1:
        return False
    _devices.add(device)
    return True


def _take_failure() -> str | None:
    # A callback would wait for the function that it is part of.
    if not effect.cache_info().currsize or _compat.callback_frame():
        return None
    if (token := _compat.pop_token(effect())) is not None:
        with suppress(jax.errors.JaxRuntimeError):
            token.block_until_ready()
    for device in list(_devices):
        with suppress(jax.errors.JaxRuntimeError):
            _fence(device)().block_until_ready()
    failure = _xla_ffi.failure()
    _xla_ffi.set_failure(None)
    return failure


def _raise_after_queued() -> None:
    if failure := _take_failure():
        raise jax.errors.JaxRuntimeError(failure)


@functools.cache
def _fence(device: Any) -> Callable[[], Any]:
    """Return a function whose result is ready after all that the device has queued."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    # Ahead of time, so that it also runs inside a trace.
    fence: Callable[[], Any] = jax.jit(lambda: np.True_, out_shardings=sharding).lower().compile()
    return fence
