"""A worker's program: jitted sums of JAX's arrays, by commlib or by mpi4jax.

mpi4jax's environment has no commlib, so this takes the harness from the worker's copy of it.
"""

import importlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from timeit import Timer
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from benchmarks.jax_calls import LOOP_LENGTH

_rank, _devices, _libraries = (
    importlib.import_module(f"commlib_worker.bench.worker.collectives.{name}")
    for name in ("rank", "devices", "libraries")
)

_CALL = "x.array = {}(x.array).block_until_ready()"


@dataclass
class _Variable:
    """Stands for a tensor that calls change in place, which a JAX array cannot be."""

    array: Any

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, part: slice) -> "_Variable":
        return _Variable(self.array[part])


class _JaxArrays(_devices.Arrays):  # type: ignore[name-defined,misc]
    def place(self, host: NDArray[Any]) -> Any:
        return _devices.Buffer(host, _Variable(jax.numpy.array(host)))

    def upload(self, buffer: Any) -> None:
        buffer.tensor.array = jax.numpy.array(buffer.host).block_until_ready()

    def download(self, tensor: _Variable, host: NDArray[Any]) -> None:
        host[...] = tensor.array


class _Jitted(_libraries.Library):  # type: ignore[name-defined,misc]
    def __init__(self, total: Callable[[Any], Any], barrier: Callable[[], None]) -> None:
        def loop(x: Any) -> Any:
            return jax.lax.fori_loop(0, LOOP_LENGTH, lambda *_: total(x), x)

        self.names = {"once": jax.jit(total), "loop": jax.jit(loop), "barrier": barrier}
        self.calls = {"allreduce": _CALL.format("once"), "barrier": "barrier()"}


class _Commlib(_Jitted):
    @staticmethod
    def load(spec: Any) -> str:
        return f"commlib {importlib.metadata.version('commlib')} with JAX {jax.__version__}"

    def __init__(self, spec: Any) -> None:
        import commlib.jax as hvd

        hvd.init()
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
        super().__init__(lambda x: hvd.allreduce(x, hvd.Sum), hvd.barrier)

    def close(self) -> None:
        importlib.import_module("commlib.jax").shutdown()


class _Mpi4jax(_Jitted):
    @staticmethod
    def load(spec: Any) -> str:
        mpi = _libraries.Mpi.load(spec)
        return f"mpi4jax {importlib.metadata.version('mpi4jax')} with JAX {jax.__version__}, {mpi}"

    def __init__(self, spec: Any) -> None:
        from mpi4py import MPI

        # XLA may make the calls on a thread of its own, but never two at once.
        MPI.Init_thread(MPI.THREAD_SERIALIZED)
        mpi4jax, world = importlib.import_module("mpi4jax"), MPI.COMM_WORLD
        self.rank = self.local_rank = world.rank
        self.size = world.size
        super().__init__(lambda x: mpi4jax.allreduce(x, MPI.SUM, comm=world), world.Barrier)

    def close(self) -> None:
        jax.effects_barrier()
        importlib.import_module("mpi4py.MPI").Finalize()


_libraries.LIBRARIES.update({"commlib.jax": _Commlib, "mpi4jax": _Mpi4jax})
load_library = _rank.load_library


class Rank(_rank.Rank):  # type: ignore[name-defined,misc]
    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self._device = _JaxArrays()
        self._shared = self._device.place(np.zeros(1, np.float32))
        names = {**self._library.names, "x": self._shared.tensor}
        self._allreduce_shared = Timer(self._library.calls["allreduce"], globals=names)

    def prepare(
        self, benchmark: str, size: int, dtype: str, host_time: bool, variant: str = ""
    ) -> Any:
        self._library.calls["allreduce"] = _CALL.format(variant or "once")
        return super().prepare(benchmark, size, dtype, host_time)
