"""Passes that write each input before the call and read each result after it, as programs do."""

from __future__ import annotations

import re
from timeit import Timer
from typing import Any

import numpy as np

from .timing import TimingLoop


class RewritingLoop:
    """Times the passes of `loop` with those writes and reads, and the writes and reads alone.

    The arrays are those of `loop`, or with `fresh` new ones for each pass.
    """

    def __init__(self, loop: TimingLoop, fresh: bool) -> None:
        self._loop = loop
        x, y, values = loop.x.host, loop.y.host, loop.values
        # NumPy has vector code for integers of every width, but not for 16-bit floats.
        integer = np.dtype(f"i{x.itemsize}")
        self._names: dict[str, Any] = {
            **loop.names,
            "inputs": x.view(integer),
            "outputs": y.view(integer),
            "value": np.array(values.constant(loop.role.rank), x.dtype).view(integer).item(),
            "allocate": self._allocate,
            "blocks": loop.blocks,
            "argument": loop.argument,
            "integer": integer,
        }
        before = self._allocation() if fresh else []
        before += ["inputs.fill(value)"] if len(x) else []
        after = []
        if loop.origins:
            is_allocated = loop.names["result"][0] is not None
            after = [f"{'result[0].numpy().view(integer)' if is_allocated else 'outputs'}.argmax()"]
        self._gross = self._timer([*before, *loop.body.splitlines(), *after])
        self._baseline = self._timer([*before, *after, "pass"])

    def batch(self, passes: int) -> float:
        """Return the seconds for one of `passes` that follow each other with no pause."""
        self._names["passes"] = passes
        return self._gross.timeit(1) / passes

    def baseline(self, passes: int) -> float:
        """Return the same for passes that leave out the call."""
        self._names["passes"] = passes
        return self._baseline.timeit(1) / passes

    def check_timed(self) -> int:
        """Return how many elements are wrong, right after a `batch`."""
        loop = self._loop
        if not loop.origins:
            return 0
        allocated = loop.names["result"][0]
        output = self._names["outputs"] if allocated is None else allocated.numpy()
        output = output.view(loop.values.dtype)
        sums = [sum(loop.values.constant(rank) for rank, _ in each) for each in loop.origins]
        return sum(int(np.count_nonzero(b != sums[i])) for i, b in enumerate(loop.blocks(output)))

    def _allocate(self, count: int) -> tuple[Any, Any]:
        """Return a new tensor, and a view of it as integers."""
        buffer = self._loop.allocate(count)
        return buffer.tensor, buffer.host.view(self._names["integer"])

    def _allocation(self) -> list[str]:
        loop = self._loop
        lines = [f"new_x, inputs = new_y, outputs = allocate({len(loop.x.host)})"]
        if loop.y is not loop.x:
            lines.append(f"new_y, outputs = allocate({len(loop.y.host)})")
        if "x_column" in loop.body:
            lines.append("x_column, y_column = new_x, new_y")
        for name in sorted(set(re.findall(r"\b[xy]s?\b", loop.body))):
            tensor = f"new_{name[0]}"
            each = f"[argument(part) for part in blocks({tensor})]"
            lines.append(f"{name} = {each if name.endswith('s') else f'argument({tensor})'}")
        return lines

    def _timer(self, lines: list[str]) -> Timer:
        barrier = self._loop.barrier
        # The last barrier makes the time that of all ranks, even of those that share a core.
        source = ["for _ in range(passes):", *(f"    {line}" for line in lines), barrier]
        setup = f"global outputs\n{barrier}"  # `check_timed` reads the last result.
        return Timer("\n".join(source), setup, self._loop.names["clock"], self._names)
