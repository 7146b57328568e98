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
        if (needed := "send" if benchmark.pairs else benchmark.name) not in library.calls:
            raise UnsupportedError(f"has no {needed}")
        self._device, self._benchmark, self._role = device, benchmark, role
        self._values = values = Values(dtype, role.ranks)
        self._origins = benchmark.result(role)
        self._block = block = benchmark.block(size, values.dtype.itemsize, role.ranks)
        self._generation = 0
        #: How many more calls the values can take before they could overflow.
        self._headroom = 0

        def argument(tensor: Any) -> Any:
            return library.argument(tensor, dtype) if len(tensor) else None

        # First, so that a missing type is found on ranks that have no tensor too.
        receipt = argument(device.place(np.zeros(1, values.dtype)).tensor)
        self._x = self._y = device.place(
            library.empty(benchmark.inputs(role) * block, values.dtype)
        )
        if not benchmark.in_place:
            self._y = device.place(library.empty(len(self._origins) * block, values.dtype))
        self._result: list[Any] = [None]
        self._singles: list[float] = []
        waits = device.is_asynchronous and not host_time
        names = {
            **library.names,
            "x": argument(self._x.tensor),
            "y": argument(self._y.tensor),
            "xs": [argument(part) for part in self._blocks(self._x.tensor)],
            "ys": [argument(part) for part in self._blocks(self._y.tensor)],
            "receipt": receipt,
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
        # The setup runs before the clock starts: no rank times another's preparations.
        self._batch = Timer(body, barrier, names["clock"], names)
        alone = f"{barrier}\nstart = clock()\n{body}\nrecord(clock() - start)"
        self._alone = Timer(alone, globals=names)

    def check(self) -> int:
        """Make one pass with inputs not used before, and return how many elements are wrong."""
        self._generation += 1
        self._headroom = 0
        self._y.host.fill(0)
        for number, block in enumerate(self._blocks(self._x.host)):
            self._values.fill(block, (self._role.rank, number), self._generation)
        self._device.upload(self._y)
        self._device.upload(self._x)
        self._batch.timeit(1)
        return self._count_wrong()

    def check_timed(self) -> int:
        """Return how many elements the timed passes left wrong."""
        if not self._benchmark.grows:
            return self._count_wrong()
        # These have been summed over and over, and are no longer exact.
        output = self._output().host if self._origins else np.zeros(0)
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
            now = min(passes, self._values.headroom) if self._benchmark.grows else passes
            if self._benchmark.grows and now > self._headroom:
                self._x.host.fill(self._values.seed)
                self._device.upload(self._x)
                self._headroom = self._values.headroom
            seconds += loop.timeit(now)
            self._headroom -= now
            passes -= now
        return seconds

    def _count_wrong(self) -> int:
        blocks = self._blocks(self._output().host) if self._origins else []
        return sum(
            self._values.count_wrong(blocks[index], origins, self._generation)
            for index, origins in enumerate(self._origins)
        )

    def _output(self) -> Buffer:
        allocated = self._result[0]
        self._device.download(self._y.tensor if allocated is None else allocated, self._y.host)
        return self._y

    def _blocks(self, tensor: Any) -> list[Any]:
        return [tensor[at : at + self._block] for at in range(0, len(tensor), self._block or 1)]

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
