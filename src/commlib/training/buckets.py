"""Buckets: gradients that lie side by side in one buffer, and are reduced in one call."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from commlib.training.device_ops import DeviceOps, Shape, Tensor, numpy_dtype

# The bucket that fills last cannot overlap any computation, so it is small. The others grow
# towards a size at which a call's fixed cost is negligible.
_LAST_BUCKET, _GROWTH, LARGEST_BUCKET = 2 << 20, 4, 24 << 20
# Vector kernels want each gradient to start on such a boundary.
_ALIGNMENT = 64


class Gradient(Protocol):
    """One parameter's gradient, as an adapter presents it. `device_ops` handles its tensors."""

    name: str
    dtype: str
    shape: Shape
    device_ops: DeviceOps
    group: int | None  # the bucket that the user chose for it

    def is_expected(self) -> bool:
        """Return whether a backward pass could produce it."""

    def sparse_axes(self) -> int | None:
        """Return its number of sparse axes: 0 if it is dense, and None if there is no gradient."""

    def attach(self, slot: Tensor | None) -> None:
        """Use this flat part of a bucket as its slot. None gives the slot up."""

    def is_aliased(self) -> bool:
        """Return whether the program holds a view of the slot, other than the current gradient."""

    def redirect(self, slot: Tensor | None) -> None:
        """Write to this slot instead, and give the program only copies of it. None undoes that."""

    def stage(self) -> bool:
        """Copy the gradient into its slot and return True. If there is none, write zeros."""

    def collect(self) -> None:
        """Do what `stage` does, right after a backward pass has added to it."""

    def publish(self, sparse_axes: int) -> None:
        """Make the slot's contents the parameter's gradient."""

    def exchange_sparse(self, name: str, sparse_axes: int) -> Callable[[], None]:
        """Start to reduce it outside any bucket, and return a function that finishes that."""


class Bucket:
    def __init__(self, name: str, members: Sequence[Gradient]) -> None:
        first = members[0]
        self.name = f"{name}: {first.name}" + f" and {len(members) - 1} more" * (len(members) > 1)
        self.members, self.dtype, self.device_ops = members, first.dtype, first.device_ops
        self.flat: Tensor = None
        self._own_flat: Tensor = None
        step = _ALIGNMENT // numpy_dtype(self.dtype).itemsize
        rounded = (-(-math.prod(member.shape) // step) * step for member in members)
        *self._starts, self.count = itertools.accumulate(rounded, initial=0)

    def layout(self) -> list[tuple[str, Shape]]:
        """Return names and shapes that add up to `count` elements."""
        named = [(member.name, member.shape) for member in self.members]
        return [*named, ("padding", (self.count - sum(math.prod(s) for _, s in named),))]

    def assign(self, flat: Tensor) -> None:
        self.flat = self._own_flat = flat
        for member, slot in zip(self.members, self.slots(), strict=True):
            member.attach(slot)

    def open(self) -> None:
        """Prepare for a step's writes. Use a new buffer if the program still views this one."""
        if any(member.is_aliased() for member in self.members):
            self.flat = self.device_ops.zeros(self.count, self.dtype)
            for member, slot in zip(self.members, self.slots(), strict=True):
                member.redirect(slot)

    def close(self) -> None:
        if self.flat is not self._own_flat:
            self.flat = self._own_flat
            for member in self.members:
                member.redirect(None)

    def slots(self) -> list[Tensor]:
        """Return each member's part of the flat buffer."""
        pairs = zip(self.members, self._starts, strict=True)
        return [self.flat[start : start + math.prod(member.shape)] for member, start in pairs]

    def release(self) -> None:
        self.flat = self._own_flat = None
        for member in self.members:
            member.attach(None)


def plan(gradients: Sequence[Gradient], threshold: int, count: int = 0) -> list[list[Gradient]]:
    """Divide gradients, which are in the order of their arrival, into buckets.

    A `count` asks for that many of each dtype. Otherwise none exceeds `threshold` bytes, unless it
    is a single gradient or a group of the user's.
    """
    kinds: dict[tuple[object, ...], list[Gradient]] = {}
    for gradient in gradients:
        kinds.setdefault((gradient.device_ops, gradient.dtype, gradient.group), []).append(gradient)
    buckets = []
    for members in kinds.values():
        if members[0].group is not None:
            buckets.append(members)
        elif count:
            cuts = sorted({len(members) * part // count for part in range(count + 1)})
            buckets += [members[start:end] for start, end in itertools.pairwise(cuts)]
        else:
            buckets += reversed(list(_fill_backwards(members, min(threshold, LARGEST_BUCKET))))
    return buckets


def _fill_backwards(members: Sequence[Gradient], largest: int) -> Iterator[list[Gradient]]:
    bucket: list[Gradient] = []
    filled, room = 0, min(_LAST_BUCKET, largest)
    for member in reversed(members):
        size = math.prod(member.shape) * numpy_dtype(member.dtype).itemsize
        if bucket and filled + size > room:
            yield bucket[::-1]
            bucket, filled, room = [], 0, min(room * _GROWTH, largest)
        bucket.append(member)
        filled += size
    yield bucket[::-1]
