"""Starting and ending JAX's distributed runtime on commlib."""

import atexit
import math
import os
import queue
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from commlib import _xla_mpi
from commlib._util import cleanup
from commlib._util.text import name_ranks
from commlib.communicator import Communicator, init
from commlib.communicator.group import all_communicators, subgroup
from commlib.errors import CommError, MismatchError, PeerLostError
from commlib.jax.distributed import _compat, groups, loading, shim
from commlib.jax.distributed.relay import Relay
from commlib.jax.ordering import finish_queued
from commlib.settings import Settings
from commlib.status.background import JAX_RELAY
from commlib.training import basics

# JAX's own timeouts abort the process, so they are kept longer than commlib's.
_LEAST_JAX_SECONDS, _MOST_JAX_SECONDS = 100, 10**6
_POLL_SECONDS = 0.05


@dataclass
class _Runtime:
    world: Communicator
    """Carries XLA's collectives."""
    control: Communicator
    """Carries the relay, and the barriers at the end."""
    relay: Relay
    timeout: float
    pid: int


_runtime: _Runtime | None = None
_has_started = False


def initialize(*, local_device_ids: int | Sequence[int] | None = None, **settings: Any) -> None:
    """Do what `jax.distributed.initialize` does, with commlib carrying XLA's CPU collectives.

    All ranks call it once, after any `jax.config.update` that chooses devices, and before JAX first
    computes. The ranks find each other as in `commlib.init`, and `jax.process_index()` is the rank.

    Args:
        local_device_ids: The GPUs that this process may use, as in `jax.distributed.initialize`.
        **settings: The arguments of `commlib.init`.

    Raises:
        RuntimeError: JAX has started already, a process has several CPU devices, or jaxlib was
            built without MPI collectives.
        TypeError, ValueError: A setting is unknown or invalid.
        CommError: A rank failed during start-up, or did not arrive in time.
    """
    global _runtime, _has_started
    if _has_started:
        raise RuntimeError("commlib.jax.distributed.initialize() can run only once in a process")
    if jax.distributed.is_initialized():
        raise RuntimeError(
            "commlib.jax.distributed.initialize() takes the place of jax.distributed.initialize(), "
            "which has run already: remove that call"
        )
    if _compat.has_backends():
        raise RuntimeError(
            "call commlib.jax.distributed.initialize() before JAX first computes or lists devices"
        )
    loaded = Settings.load(**{name: value for name, value in settings.items() if name != "mpi"})
    world = init(**settings)
    try:
        shim.install(shim.find())
        endless = replace(loaded, timeout=math.inf, stall_warning=math.inf)
        # Every rank has the shim once this returns, so JAX will not wait for one that has failed.
        control = subgroup(world, range(world.size), JAX_RELAY, endless)
    except BaseException:
        world.close()
        raise
    _has_started = True
    _xla_mpi.attach(world, loaded.timeout)
    _runtime = _Runtime(world, control, Relay(control), loaded.timeout, os.getpid())
    try:
        _watching(_runtime.relay, partial(_start_jax, _runtime, loaded, local_device_ids))
        _check_devices(control, loaded.timeout)
        loading.install()
        groups.wait_for_queue()  # The first call compiles.
    except BaseException as error:
        _stop(error)
        raise
    # After JAX's own handlers, so that it runs before them.
    atexit.register(_at_exit)
    cleanup.register(partial(_stop, None, is_leaving_job=True))


def shutdown() -> None:
    """Finish this rank's queued programs, wait for the other ranks, and leave the job.

    It runs by itself when the process exits, and then first closes the process's other
    communicators. After a failure it waits for nothing. It does nothing before `initialize`, or a
    second time.
    """
    _stop(None)


def _start_jax(
    runtime: _Runtime, settings: Settings, local_device_ids: int | Sequence[int] | None
) -> None:
    heartbeat = min(max(2 * settings.heartbeat_timeout, _LEAST_JAX_SECONDS), _MOST_JAX_SECONDS)
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    jax.distributed.initialize(
        coordinator_address=runtime.relay.address,
        coordinator_bind_address=runtime.relay.address,
        num_processes=runtime.world.size,
        process_id=runtime.world.rank,
        local_device_ids=local_device_ids,
        cluster_detection_method="deactivate",
        **_compat.heartbeat_options(int(heartbeat)),
    )
    jax.devices("cpu")  # The ranks exchange their lists of devices.


def _watching(relay: Relay, start: Callable[[], None]) -> None:
    """Run `start` until it ends or a rank fails. JAX would wait for minutes, and then abort."""
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            start()
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    threading.Thread(target=run, name="commlib-jax-start", daemon=True).start()
    while relay.error is None:
        with suppress(queue.Empty):
            if (error := outcome.get(timeout=_POLL_SECONDS)) is not None:
                raise error
            return
    raise relay.error


def _check_devices(control: Communicator, timeout: float) -> None:
    # A rank that raised sooner would stop the relay under those that are still starting.
    control.ibarrier().wait(_limit(timeout))
    counts = Counter(device.process_index for device in jax.devices("cpu"))
    if crowded := [rank for rank, count in counts.items() if count > 1]:
        with suppress(CommError):  # It ends only when every rank has passed the first.
            control.ibarrier().wait(_limit(timeout))
        raise RuntimeError(
            f"commlib.jax.distributed needs one CPU device in each process, but there are more in "
            f"{name_ranks(crowded)}. Start more ranks, and set neither jax_num_cpu_devices nor "
            "--xla_force_host_platform_device_count"
        )


def _limit(timeout: float) -> float | None:
    return None if math.isinf(timeout) else timeout


def _at_exit() -> None:
    # The interpreter leaves an uncaught exception here.
    error = getattr(sys, "last_value", None)
    if error is not None:
        _add_cause(error)
    _stop(error, is_leaving_job=True)


def _add_cause(error: BaseException) -> None:
    """Let the launcher tell a failed collective from the first cause, as it does by `CommError`."""
    if (failure := _xla_mpi.failure()) and "MPI error: commlib: " in str(error):
        kind, ranks = failure
        if kind == "peer_lost":
            error.__cause__ = PeerLostError(str(error), ranks)
        else:
            error.__cause__ = (MismatchError if kind == "mismatch" else CommError)(str(error))


def _stop(error: BaseException | None, *, is_leaving_job: bool = False) -> None:
    global _runtime
    runtime, _runtime = _runtime, None
    if runtime is None:
        return
    if runtime.pid != os.getpid():
        _compat.abandon_coordinator()
        return
    try:
        if error is None:
            groups.wait_for_queue()
            if _xla_mpi.failure() is None:
                # First, so that a rank which still needs this one gets an error.
                _close_collectives(runtime)
                if is_leaving_job:
                    _close_other_communicators(runtime)
                _leave_together(runtime)
    except BaseException as interruption:
        error = interruption
        raise
    finally:
        if error is not None:
            reason = f"this rank ended with {type(error).__name__}"
            _xla_mpi.fail(reason)
            runtime.control._break(reason)
        _compat.abandon_coordinator()
        _close_collectives(runtime)
        runtime.relay.close()


def _close_other_communicators(runtime: _Runtime) -> None:
    """Do now what their own exit handlers would do only after the wait for the other ranks."""
    finish_queued()
    basics.shutdown()
    for communicator in all_communicators():
        if communicator is not runtime.control:
            communicator.close()


def _leave_together(runtime: _Runtime) -> None:
    timeout = _limit(runtime.timeout)
    # Another rank's failure is not this one's, which has finished its work.
    with suppress(CommError):
        runtime.control.ibarrier().wait(timeout)
        jax.distributed.shutdown()
        runtime.control.ibarrier().wait(timeout)  # Rank 0 relays until all have its answer.


def _close_collectives(runtime: _Runtime) -> None:
    _xla_mpi.close()
    runtime.world.close()
