"""Keeping collectives in one order on all ranks, while JAX queues the functions that hold them.

Within a function a token orders them. XLA runs the functions of one queue in the order of their
dispatch, so none is passed between functions, which would cost `jit` its fast path.

On the CPU each thread has its own queue. A thread moves to a shared one when it first calls a
function with a collective. That call always takes `jit`'s slow path, where we can see it, because
the key of a fast path to such a function is kept only by threads that have moved.

After a failure the handler fails every collective until `finish_queued`. A rank that raised at once
has dispatched no more of them, so those that another rank has queued must not run.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import jax
import numpy as np

from commlib import _xla_ffi
from commlib.jax import _compat
from commlib.training import basics

# Those whose functions pass no token.
_devices: set[Any] = set()
os.register_at_fork(after_in_child=_devices.clear)  # XLA's threads are gone there
# The token for the next function that takes one, if any. JAX would keep one for each thread.
_tokens: list[Any] = []
os.register_at_fork(after_in_child=_tokens.clear)


@functools.cache
def effect() -> Any:
    """Return our ordered effect. A call blocks its thread, so XLA must not reorder or drop one."""
    ours = _compat.new_ordered_effect()
    _compat.keep_token_inside(ours, _needs_no_token)
    _compat.keep_tokens_on_slow_path(ours)
    _compat.wrap_dispatch(ours, _after_earlier_calls)
    _compat.extend_effects_barrier(_raise_after_queued)
    return ours


def finish_queued() -> None:
    """Wait for the collectives in the jitted functions that have been called.

    This raises no error of theirs, which only the ranks where they ran late would see.
    """
    _take_failure()


def join_shared_queue() -> None:
    """Have XLA run this thread's later functions in the order of the calls of all that did so."""
    if _compat.has_own_queue():
        _compat.move_to_shared_queue()
        _compat.expire_fast_paths()


def on_shared_queue() -> AbstractContextManager[None]:
    """The same, for the functions that a block calls."""
    return _compat.using_shared_queue() if _compat.has_own_queue() else nullcontext()


def _needs_no_token(device: Any) -> bool:
    # A communicator keeps to one GPU, but could be used from several CPU devices.
    if device.platform == "cpu" and len(jax.local_devices(backend="cpu")) > 1:
        return False
    if device.platform == "cpu" and not _compat.can_share_queue():
        return False
    _devices.add(device)
    return True


@contextmanager
def _after_earlier_calls(passes_token: bool) -> Iterator[None]:
    """Order the function that the block dispatches after those that any thread has called."""
    # A callback would wait for the function that it is part of.
    in_callback = _compat.callback_frame() is not None
    if not passes_token and _compat.has_own_queue():
        if not in_callback:
            _wait_for_devices()  # since an earlier function may communicate in a callback
            _compat.move_to_shared_queue()
        _compat.expire_fast_paths()
    if in_callback or not passes_token:
        yield
        return
    if _tokens:
        _compat.put_token(effect(), _tokens[0])
    try:
        yield
    finally:
        if (token := _compat.pop_token(effect())) is not None:
            _tokens[:] = [token]


def _take_failure() -> str | None:
    # A callback would wait for the function that it is part of.
    if not effect.cache_info().currsize or _compat.callback_frame():
        return None
    try:
        _wait_for_queued()
    except BaseException:
        basics.break_after_interrupt()  # which also ends the collectives that were waited for
        raise
    failure = _xla_ffi.failure()
    _xla_ffi.set_failure(None)
    return failure


def _wait_for_queued() -> None:
    for token in list(_tokens):
        with suppress(jax.errors.JaxRuntimeError):
            token.block_until_ready()
        if _tokens and _tokens[0] is token:  # which would pass a failure on
            _tokens.clear()
    _wait_for_devices()
    if _compat.has_own_queue():
        with _compat.using_shared_queue():
            _wait_for_devices()


def _wait_for_devices() -> None:
    for device in list(_devices):
        with suppress(jax.errors.JaxRuntimeError):
            _fence(device)().block_until_ready()


def _raise_after_queued() -> None:
    if failure := _take_failure():
        raise jax.errors.JaxRuntimeError(failure)


@functools.cache
def _fence(device: Any) -> Callable[[], Any]:
    """Return a function whose result is ready after all that is in the caller's queue."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    # Ahead of time, so that it also runs inside a trace.
    fence: Callable[[], Any] = jax.jit(lambda: np.True_, out_shardings=sharding).lower().compile()
    return fence
