"""One rank's part in one benchmark at one size: its tensors, their check, and the timing loop."""

import time
from timeit import Timer
from typing import Any

import numpy as np

from ..protocol import UnsupportedError
from .benchmarks import Benchmark, Role
from .devices import Arrays, Buffer
from .libraries.base import Library
from .values import Values


class TimingLoop:
    def __init__(
        self,
        library: Library,
        device: Arrays,
        benchmark: Benchmark,
        role: Role,
        size: int,
        dtype: str,
        host_time: bool = False,
        variant: str = "",
    ) -> None:
        """`variant` selects another of the library's calls for the same operation."""
        if benchmark.needed_call not in library.calls:
            raise UnsupportedError(f"has no {benchmark.needed_call}")
        self._library, self._device, self._benchmark = library, device, benchmark
        self.role, self._dtype = role, dtype
        self.values = values = Values(dtype, role.ranks)
        self.origins = benchmark.result(role)
        self._block = block = benchmark.block(size, values.dtype.itemsize, role.ranks)
        self._generation = 0
        #: How many more calls the values can take before they could overflow.
        self._headroom = 0

        argument = self.argument
        # First, so that a missing type is found on ranks that have no tensor too.
        receipt = argument(device.place(np.zeros(1, values.dtype)).tensor)
        self.x = self.y = self.allocate(benchmark.inputs(role) * block)
        if not benchmark.in_place:
            self.y = self.allocate(len(self.origins) * block)
        self._result: list[Any] = [None]
        self._singles: list[float] = []
        waits = device.is_asynchronous and not host_time
        #: What `body` and `barrier` use. They are the source of one pass, and of a barrier.
        self.names = names = {
            **library.names,
            "x": argument(self.x.tensor),
            "y": argument(self.y.tensor),
            "xs": [argument(part) for part in self.blocks(self.x.tensor)],
            "ys": [argument(part) for part in self.blocks(self.y.tensor)],
            "receipt": receipt,
            **(self._packing() if benchmark.columns > 1 else {}),
            "result": self._result,
            "partner": role.partner,
            "is_root": role.is_root,
            "counts": [block] * role.ranks,
            "clock": self._synchronized if waits else time.perf_counter,
            "synchronize": device.synchronize,
            "record": self._singles.append,
        }
        steps = [_source(library, step, variant) for step in benchmark.script(role)]
        barrier, body = library.calls["barrier"], "\n".join(steps) or "pass"
        if device.is_asynchronous and host_time:
            # Behind a long queue of earlier passes, a call would wait for the device after all.
            barrier = f"synchronize()\n{barrier}"
        self.body, self.barrier = body, barrier
        # The setup runs before the clock starts: no rank times another's preparations.
        self._batch = Timer(body, barrier, names["clock"], names)
        alone = f"{barrier}\nstart = clock()\n{body}\nrecord(clock() - start)"
        self._alone = Timer(alone, globals=names)

    def allocate(self, count: int) -> Buffer:
        columns = self._benchmark.columns
        grid = self._library.empty(count * columns, self.values.dtype)
        return self._device.place(grid[::columns] if columns > 1 else grid)

    def argument(self, tensor: Any) -> Any:
        return self._library.argument(tensor, self._dtype) if len(tensor) else None

    def blocks(self, tensor: Any) -> list[Any]:
        return [tensor[at : at + self._block] for at in range(0, len(tensor), self._block or 1)]

    def check(self) -> int:
        """Make one pass with inputs not used before, and return how many elements are wrong."""
        self._generation += 1
        self._headroom = 0
        self.y.host.fill(0)
        for number, block in enumerate(self.blocks(self.x.host)):
            self.values.fill(block, (self.role.rank, number), self._generation)
        self._device.upload(self.y)
        self._device.upload(self.x)
        if self._benchmark.is_pickled:
            self.names["task"] = {"number": self._generation, "data": self.x.host.tobytes()}
        self._batch.timeit(1)
        return self._count_wrong()

    def check_timed(self) -> int:
        """Return how many elements the timed passes left wrong."""
        if not self._benchmark.grows:
            return self._count_wrong()
        # These have been summed over and over, and are no longer exact.
        output = self._output().host if self.origins else np.zeros(0)
        return int(np.count_nonzero(~np.isfinite(output)))

    def batch(self, passes: int) -> float:
        """Return the seconds for one of `passes` that follow each other with no pause."""
        return self._run(self._batch, passes) / passes

    def singles(self, passes: int) -> list[float]:
        """Return the seconds of each of `passes`, with a barrier before each."""
        self._singles.clear()
        self._run(self._alone, passes)
        return self._singles.copy()

    def _run(self, loop: Timer, passes: int) -> float:
        seconds = 0.0
        while passes:
            now = min(passes, self.values.headroom) if self._benchmark.grows else passes
            if self._benchmark.grows and now > self._headroom:
                self.x.host.fill(self.values.seed)
                self._device.upload(self.x)
                self._headroom = self.values.headroom
            seconds += loop.timeit(now)
            self._headroom -= now
            passes -= now
        return seconds

    def _count_wrong(self) -> int:
        blocks = self.blocks(self._output().host) if self.origins else []
        return sum(
            self.values.count_wrong(blocks[index], origins, self._generation)
            for index, origins in enumerate(self.origins)
        )

    def _output(self) -> Buffer:
        allocated = self._result[0]
        if self._benchmark.is_pickled:
            self.y.host[:] = np.frombuffer(allocated["data"], self.values.dtype)
        else:
            self._device.download(self.y.tensor if allocated is None else allocated, self.y.host)
        return self.y

    def _packing(self) -> dict[str, Any]:
        """Return the names for a library that copies a column to and from a dense array."""
        dense_x, dense_y = self.x.host.copy(), self.y.host.copy()
        return {
            "x_column": self.x.host,
            "y_column": self.y.host,
            "dense_x": dense_x,
            "dense_y": dense_y,
            "packed_x": self.argument(dense_x),
            "packed_y": self.argument(dense_y),
        }

    def _synchronized(self) -> float:
        self._device.synchronize()
        return time.perf_counter()


def _source(library: Library, step: str, variant: str) -> str:
    """Return a step of `Benchmark.script` in the library's own calls."""
    calls = library.calls
    if "send" not in calls:
        return calls[step]
    sends = f"[{calls['isend'].format('part')} for part in xs]"
    receives = f"[{calls['irecv'].format('part')} for part in ys]"
    of_messages = {
        "send": calls["send"].format("x"),
        "recv": calls["recv"].format("y"),
        "send_receipt": calls["send"].format("receipt"),
        "recv_receipt": calls["recv"].format("receipt"),
        "send_all": calls["wait"].format(sends),
        "recv_all": calls["wait"].format(receives),
        "swap_all": calls["wait"].format(f"{receives} + {sends}"),
    }
    return of_messages.get(step) or calls.get(f"{step}/{variant}") or calls[step]
