"""Tells the shim the ranks of each communicator that XLA will ask for.

XLA calls MPI_Comm_split when a group first communicates, and passes only the group's first device
and the caller's position. That cannot tell two sub-meshes apart, and ranks outside a sub-mesh make
no call at all. XLA keeps each communicator, though. So before a program with a new group is
loaded, its ranks are declared, and a warm-up program asks for that group and no other.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from commlib import _xla_mpi
from commlib.jax.distributed import _compat
from commlib.jax.ordering import on_shared_queue

_known: set[tuple[int, ...]] = set()
_lock = threading.Lock()


def register(devices: Sequence[Any]) -> None:
    """Make XLA's communicator of these devices, in this order. No other rank takes part."""
    ids = tuple(device.id for device in devices)
    if len(ids) == 1 or ids in _known:
        return
    # On a new thread, which is outside the caller's trace, mesh and transfer guard.
    with _lock, ThreadPoolExecutor(1, "commlib-jax-warm-up") as thread:
        if ids not in _known:
            try:
                thread.submit(_warm_up, devices).result()
            except BaseException as error:
                _xla_mpi.fail(f"{type(error).__name__} while a program was loaded")
                raise
            _known.add(ids)


def wait_for_queue() -> None:
    """Wait for the programs of several ranks that any thread has called. They run in order."""
    with on_shared_queue():
        _empty_program()().block_until_ready()


@functools.cache
def _empty_program() -> Callable[[], Any]:
    """Compile it once, so that a mesh which the program sets later cannot affect it."""
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        zero = jax.device_put(np.int32(0), jax.local_devices(backend="cpu")[0])
        return functools.partial(jax.jit(lambda x: x + 1).lower(zero).compile(), zero)


def _warm_up(devices: Sequence[Any]) -> None:
    mesh, whole = Mesh(np.array(devices), "all"), PartitionSpec("all")
    reduce = jax.shard_map(
        lambda x: jax.lax.pmax(x, "all"), mesh=mesh, in_specs=whole, out_specs=whole
    )
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        x = jax.make_array_from_callback(
            (len(devices),), NamedSharding(mesh, whole), lambda _: np.zeros(1, np.uint16)
        )
        with _compat.unobserved():
            program = jax.jit(reduce).lower(x).compile()
        wait_for_queue()  # A queued program may yet ask for the group of this process alone.
        _xla_mpi.declare([device.process_index for device in devices], devices[0].id)
        # The shim answers this one call by itself, with the size of the group.
        answer = program(x).addressable_data(0).item()
    if answer != len(devices) % 2**16:
        raise RuntimeError(f"JAX {jax.__version__} does not make its groups as commlib expects")
