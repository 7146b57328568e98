"""Calls that are never traced, and so have to wait for the collectives that JAX has queued."""

import atexit
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from commlib._util import cleanup
from commlib.jax import gpu
from commlib.jax.ordering import finish_queued
from commlib.training import basics, collectives

P = ParamSpec("P")
T = TypeVar("T")


def in_order(call: Callable[P, T]) -> Callable[P, T]:
    """Have `call` wait for queued collectives, which it might overtake on only some ranks."""

    @functools.wraps(call)
    def ordered(*args: P.args, **kwargs: P.kwargs) -> T:
        finish_queued()
        return call(*args, **kwargs)

    return ordered


@in_order
def join() -> int:
    """Add zeros to the other ranks' allreduces until all ranks have joined.

    Returns:
        The last rank to join.

    Raises:
        CommError: A rank failed or timed out.
    """
    return collectives.join(gpu.ops_for_join()).wait()


@functools.wraps(basics.shutdown)
def shutdown() -> None:
    _finish_or_abandon(isinstance(sys.exception(), KeyboardInterrupt))
    basics.shutdown()


# Handlers run last first, so this comes before the engine's own, which leaves the job.
@atexit.register
def _at_exit() -> None:
    _finish_or_abandon(cleanup.has_uncaught_exception())


def _finish_or_abandon(abandons: bool) -> None:
    """Even abandoned collectives are waited for, since they call Python as they fail."""
    try:
        if abandons:
            basics.shutdown()
    finally:
        finish_queued()


basics.before_init.append(finish_queued)
