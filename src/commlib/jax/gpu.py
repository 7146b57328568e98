"""The training engine's operations on JAX's GPU arrays, for calls outside `jit` and for `join`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from commlib import _core
from commlib.training.device_ops import DeviceOps, Shape, Tensor


def scaled(x: Tensor, factor: float) -> Tensor:
    """Return floats times `factor`."""
    if factor == 1:
        return x
    # In its own type, a 16-bit float would round the factor first.
    wide = jnp.float32 if x.dtype.itemsize == 2 else x.dtype
    return (x.astype(wide) * factor).astype(x.dtype)


class GpuOps(DeviceOps):
    """For plain calls only. Outside `jit` JAX hides its stream, so each call waits for the GPU."""

    device = "cuda"
    is_mutable = False

    def __init__(self, gpu: Any) -> None:
        self.gpu = gpu

    def from_host(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        return jax.device_put(array, self.gpu)

    def scaled(self, x: Tensor, factor: float, out: Tensor = None) -> Tensor:
        return scaled(x, factor)

    def pack(self, parts: Sequence[Tensor], factor: float) -> Tensor:
        return _pack(list(parts), factor)

    def unpack(
        self, flat: Tensor, shapes: Sequence[Shape], factor: float, outs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        return list(_unpack(flat, tuple(shapes), factor))


def _concatenate(parts: list[Tensor], factor: float) -> Tensor:
    return scaled(jnp.concatenate([part.ravel() for part in parts]), factor)


def _split(flat: Tensor, shapes: Sequence[Shape], factor: float) -> list[Tensor]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    parts = jnp.split(scaled(flat, factor), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


_pack = jax.jit(_concatenate, static_argnums=1)
_unpack = jax.jit(_split, static_argnums=(1, 2))

# By device, in the order of their first use.
_ops: dict[Any, GpuOps] = {}


def ops_for(device: Any) -> GpuOps | None:
    """Return None if the core cannot use this device's memory."""
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    return _ops.setdefault(device, GpuOps(device)) if _has_plugin() else None


def ops_for_join() -> dict[str, DeviceOps]:
    """Return those of the GPU that this rank's collectives use, or else of the default one."""
    ops = next(reversed(_ops.values()), None) or ops_for(*jnp.zeros(()).devices())
    return {ops.device: ops} if ops else {}


@functools.cache
def _has_plugin() -> bool:
    return _core.check_plugin("cuda")[1] is None
