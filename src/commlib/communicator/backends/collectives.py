"""Each collective in terms of a back end's four primitives, once the ranks have agreed on it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from commlib.communicator.backends.interface import Backend, Flat, Poll
from commlib.communicator.backends.placement import HostPlacement


@dataclass(frozen=True)
class BackendCollectives:
    """A collective is a generator, which goes on when the transfer that it yielded is over."""

    backend: Backend
    placement: HostPlacement
    rank: int
    rows: Sequence[int]
    """By rank, those that come from it in allgather, gather and alltoall."""
    op: str = "sum"
    root: int = 0
    splits: Sequence[int] | None = None
    sums_in_float32: bool = False
    """For a float16 mean, whose sum could overflow in its own dtype."""

    def run(self, name: str, x: Any, out: Any, is_new: bool) -> Iterator[Poll]:
        """`x` and `out` are views of any layout, or None where this rank has none.

        A back end's transfer cannot be cancelled, and may keep writing after an error. So it gets
        `out` only if that `is_new`: the caller sees a new result only if the call succeeds.
        """
        like = out if x is None else x
        source = self._flat(x) if x is not None else self.placement.empty(0, like)
        if is_new:
            target = out.reshape(-1)
        else:
            target = self.placement.empty(0 if out is None else math.prod(out.shape), like)
        yield from getattr(self, name)(source, target, like.shape)
        if out is not None and not is_new:
            out[...] = target.reshape(out.shape)

    def allreduce(self, source: Flat, target: Flat, _: Sequence[int]) -> Iterator[Poll]:
        total = self.placement.empty_float32(len(source)) if self.sums_in_float32 else target
        total[...] = source
        if len(total):
            yield self.backend.allreduce(total, "sum" if self.op == "mean" else self.op)
        if self.op == "mean":
            total /= len(self.rows)
        if total is not target:
            target[...] = total

    def reduce(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        total = target if self.rank == self.root else self.placement.empty(len(source), source)
        yield from self.allreduce(source, total, shape)

    def reduce_scatter(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        total = self.placement.empty(len(source), source)
        yield from self.allreduce(source, total, shape)
        start = sum(self._shares(shape[0])[: self.rank]) * math.prod(shape[1:])
        target[...] = total[start : start + len(target)]

    def broadcast(self, source: Flat, target: Flat, _: Sequence[int]) -> Iterator[Poll]:
        if self.rank == self.root and len(target):
            target[...] = source
        data = source if self.rank == self.root else target
        if len(data):
            yield self.backend.broadcast(self.placement.as_bytes(data), self.root)

    def allgather(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        counts = [rows * math.prod(shape[1:]) for rows in self.rows]
        longest = max(counts)
        if min(counts) == longest:
            if longest:
                yield self.backend.allgather(*map(self.placement.as_bytes, (source, target)))
            return
        mine, padded = (self.placement.empty(longest * n, source) for n in (1, len(counts)))
        mine[: len(source)] = source
        yield self.backend.allgather(*map(self.placement.as_bytes, (mine, padded)))
        at = 0
        for rank, count in enumerate(counts):
            target[at : at + count] = padded[rank * longest : rank * longest + count]
            at += count

    def gather(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        received = self.rows if self.rank == self.root else self._only_root(0)
        yield self._exchange(source, self._only_root(self.rows[self.rank]), target, received, shape)

    def scatter(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        at_root = self.rank == self.root
        sent = self._shares(shape[0]) if at_root else self._only_root(0)
        received = self._only_root(sent[self.rank] if at_root else shape[0])
        yield self._exchange(source, sent, target, received, shape)

    def alltoall(self, source: Flat, target: Flat, shape: Sequence[int]) -> Iterator[Poll]:
        yield self._exchange(source, self._shares(shape[0]), target, self.rows, shape)

    def _exchange(
        self,
        source: Flat,
        sent: Sequence[int],
        target: Flat,
        received: Sequence[int],
        shape: Sequence[int],
    ) -> Poll:
        row = math.prod(shape[1:]) * source.itemsize
        return self.backend.alltoall(
            self.placement.as_bytes(source),
            [rows * row for rows in sent],
            self.placement.as_bytes(target),
            [rows * row for rows in received],
        )

    def _shares(self, rows: int) -> Sequence[int]:
        if self.splits is not None:
            return self.splits
        size = len(self.rows)
        return [rows // size + (rank < rows % size) for rank in range(size)]

    def _only_root(self, rows: int) -> list[int]:
        return [rows * (rank == self.root) for rank in range(len(self.rows))]

    def _flat(self, view: Any) -> Flat:
        if self.placement.is_dense(view):
            return view.reshape(-1)
        flat = self.placement.empty(math.prod(view.shape), view)
        flat.reshape(view.shape)[...] = view
        return flat
