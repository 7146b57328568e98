"""A worker's program: JAX's own multi-process collectives, on commlib or on Gloo."""

import socket
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import commlib
import commlib.jax.distributed
from commlib.bench.worker.protocol import ProgramSpec

_ROWS = PartitionSpec("ranks")


class Rank:
    def __init__(self, spec: ProgramSpec) -> None:
        jax.config.update("jax_platforms", "cpu")
        self._comm = commlib.init()
        if spec.library == "commlib":
            commlib.jax.distributed.initialize()
        else:
            self._start_gloo()
        self._mesh = Mesh(np.array(jax.devices()), "ranks")
        self._programs: dict[tuple[int, int], tuple[Any, Any]] = {}

    def _start_gloo(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = self._comm.broadcast_object(f"127.0.0.1:{free.getsockname()[1]}")
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address,
            self._comm.size,
            self._comm.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )

    def hello(self) -> dict[str, Any]:
        return {"rank": self._comm.rank, "size": self._comm.size, "version": jax.__version__}

    def measure(self, size: int, sums: int, seconds: float) -> tuple[float, bool]:
        """Return the seconds of one sum in a program that makes `sums`, and whether it is right."""
        if (size, sums) not in self._programs:
            self._programs[size, sums] = self._compile(size, sums)
        program, x = self._programs[size, sums]
        expected = (self._comm.size - 1) / 2 * self._comm.size**sums
        is_right = bool((np.asarray(program(x).addressable_data(0)) == expected).all())
        calls = max(2, round(seconds / self._time(lambda: program(x), 2)))
        return self._time(lambda: program(x), calls) / sums, is_right

    def _compile(self, size: int, sums: int) -> tuple[Any, Any]:
        def repeated(x: Any) -> Any:
            for _ in range(sums):
                x = jax.lax.psum(x, "ranks")
            return x

        mine = np.full(size // 4, self._comm.rank, np.float32)
        x = jax.make_array_from_process_local_data(NamedSharding(self._mesh, _ROWS), mine)
        return jax.jit(jax.shard_map(repeated, mesh=self._mesh, in_specs=_ROWS, out_specs=_ROWS)), x

    def _time(self, call: Callable[[], Any], calls: int) -> float:
        """Return the slowest rank's seconds for one call."""
        self._comm.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call().block_until_ready()
        return float(self._comm.allreduce(time.perf_counter() - start, "max")) / calls
