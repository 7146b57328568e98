"""Running a call in Python, through the training engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from commlib.jax import gpu
from commlib.jax._compat import uncommitted
from commlib.jax.calls import Array, Arrays, Call, CallSite, ReduceOptions
from commlib.jax.ordering import finish_queued
from commlib.training import collectives
from commlib.training.device_ops import HOST, DeviceOps
from commlib.training.replicas import ReplicaCheck


def run(*arrays: Array, call: Call) -> Arrays:
    """Run a call outside `jit`: its errors keep their types."""
    finish_queued()
    # A result that is committed where its input was not would have jit compile again.
    places = {i: x.sharding for i, x in enumerate(arrays) if getattr(x, "committed", False)}
    if ops := _gpu_ops(call, arrays):
        results = call.run([jax.device_put(x, ops.gpu) for x in arrays], Engine(ops))
        results = [uncommitted(x) if isinstance(x, jax.Array) else x for x in results]
    else:
        results = call.run([np.asarray(x) for x in arrays], Engine(HOST))
    return [jax.device_put(result, places.get(i)) for i, result in enumerate(results)]


def _gpu_ops(call: Call, arrays: Sequence[Array]) -> gpu.GpuOps | None:
    placed = [x for x in arrays if isinstance(x, jax.Array)]
    # As in `jit`, a committed array chooses the device.
    first = next((x for x in placed if x.committed), placed[0] if placed else None)
    if first is None or len(devices := first.devices()) > 1:
        return None
    ops = gpu.ops_for(*devices)
    return ops if ops and call.is_plain([np.result_type(x).name for x in arrays]) else None


@dataclass(frozen=True)
class Engine:
    """The `Executor` that communicates at once."""

    device_ops: DeviceOps

    def allreduce(
        self,
        site: CallSite,
        arrays: Arrays,
        options: ReduceOptions,
        check: ReplicaCheck | None = None,
    ) -> Arrays:
        results = collectives.allreduce(
            arrays, names=site.leaves, **vars(options), **self._keywords(site)
        ).wait()
        return [*results, np.array(check.count_step())] if check else results

    def reducescatter(self, site: CallSite, arrays: Arrays, options: ReduceOptions) -> Arrays:
        return collectives.reducescatter(arrays, **vars(options), **self._keywords(site)).wait()

    def allgather(
        self, site: CallSite, arrays: Arrays, rows: Sequence[int], is_even: bool = False
    ) -> Arrays:
        # Another rank's call may be traced, unless this one's rows are known to be uneven.
        kind: collectives.Rows = "even" if is_even else "hidden" if rows else "shown"
        return collectives.allgather(arrays, rows=kind, **self._keywords(site)).wait()

    def broadcast(self, site: CallSite, arrays: Arrays, root: int) -> Arrays:
        return collectives.broadcast(arrays, root, names=site.leaves, **self._keywords(site)).wait()

    def alltoall(self, site: CallSite, array: Array, splits: Sequence[int] | None) -> Arrays:
        return collectives.alltoall(array, splits, **self._keywords(site)).wait()

    def zeros_like(self, array: Array) -> Array:
        return (np if self.device_ops is HOST else jnp).zeros_like(array)

    def _keywords(self, site: CallSite) -> dict[str, Any]:
        return {**site.keywords, "device_ops": self.device_ops}
