"""The replica check: noticing that the ranks' weights differ. docs/horovod.md describes it.

An optimizer that should keep the weights equal owns a `ReplicaCheck`, and in each step does

    if check.count_step():
        check.compare((variable.name, variable) for variable in shared_trained_variables)

`count_step` only counts. So a graph can call it from the host call that reduces the gradients,
and read the weights in a branch that runs only if the answer is true.

All exchanges are allreduces with `Max`, so a rank that has joined takes part and counts as absent.
"""

import ctypes
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib._util.text import counted, name_ranks
from commlib.errors import DivergenceError
from commlib.training import collectives
from commlib.training.device_ops import Tensor
from commlib.training.negotiator import Negotiator
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp

FIRST_STEP, INTERVAL = 10, 200

# Tolerances are fractions of a tensor's largest magnitude. Rounding may add a few last bits in
# each step of an interval. That would allow anything in a 16-bit type, which gets a fixed bound.
_ROUNDING, _ROUNDING_IN_16_BITS = 2.0**-14, 2.0**-5
# An optimizer can amplify rounding in a few elements, as when it takes the sign of a tiny value.
# In 16 bits, one rank may round all of an element's updates away while another takes them.
_OUTLIER, _OUTLIER_IN_16_BITS = 2.0**-6, 0.75
_PIECE = 1 << 17  # elements at a time, which bounds the memory of a comparison
_WORDS_IN_A_ROW = 1023  # odd, so that a change to all their highest bits does not cancel out
_MOST_VALUES_SHOWN = 4


class _Drift(NamedTuple):
    gap: float  # the largest difference between two ranks
    scale: float  # the largest magnitude so far, since a weight may pass through zero


class _Difference(NamedTuple):
    """How far this rank's tensor lies below the ranks' elementwise maximum."""

    drift: _Drift
    position: int  # of the largest gap
    differing: int  # elements
    beyond_rounding: int  # elements
    has_outlier: bool


class ReplicaCheck:
    """Compares the weights of a process set's ranks at the tenth step, and then every 200.

    Keep one object for as long as the weights are trained. It counts anew in a new job, after an
    elastic reset, and after a `join` in which a rank missed steps. It does nothing on a single
    rank, outside its process set, or with COMMLIB_REPLICA_CHECK=0. Do not use one where the ranks
    are meant to differ, as in the servers' asynchronous mode.

    Checks that may compare at the same time, from several threads, need different names.
    """

    def __init__(self, name: str = "weights", process_set: ProcessSet = global_process_set) -> None:
        self._name, self._process_set = f"replica check of {name}", process_set
        self._negotiator: Negotiator | None = None
        self._uneven_joins = 0
        # Compiled code may count it down to one. All other steps go through `count_step`.
        self.steps_left = ctypes.c_int64(FIRST_STEP)
        self._drifts: dict[int, _Drift] = {}  # by position, for the tensors that differ

    @property
    def is_on(self) -> bool:
        """Return whether this rank checks at present. An elastic reset can change that."""
        negotiator = self._process_set._negotiator
        return negotiator is not None and negotiator.size > 1 and negotiator.options.replica_check

    def count_step(self) -> bool:
        """Count a step, and tell whether to `compare` now. It does not communicate.

        All ranks that have not joined must count the same steps, and then get the same answers.
        """
        negotiator = self._process_set._negotiator
        if negotiator is None:
            return False
        if negotiator is not self._negotiator or negotiator.uneven_joins != self._uneven_joins:
            self._negotiator, self._uneven_joins = negotiator, negotiator.uneven_joins
            self.steps_left.value = FIRST_STEP
        self.steps_left.value -= 1
        if self.steps_left.value:
            return False
        self.steps_left.value = INTERVAL
        return self.is_on

    def compare(
        self,
        weights: Iterable[tuple[str, Tensor]],
        to_host: Callable[[Tensor], NDArray[Any]] = np.asarray,
    ) -> None:
        """Raise `DivergenceError` on every rank if the weights differ by more than rounding.

        `weights` are pairs of a name and a tensor, in the same order on all ranks. Leave out
        those that are local to a rank. The names are only for the error. `to_host` returns a
        tensor as a NumPy array, which is only read, and is held for one tensor at a time.
        """
        if not self.is_on:
            return
        named = list(weights)
        sums = np.array([_checksum(to_host(tensor)) for _, tensor in named], np.int64)
        highest, negated_lowest = self._max(np.stack([sums, -sums]))
        unequal = np.flatnonzero(highest + negated_lowest).tolist()
        if not unequal:
            self._drifts = {}
            return

        # From the other ranks too, since a newcomer has inherited the drift of one of them.
        earlier = self._max(np.array([self._drifts.get(i, (0.0, 0.0)) for i in unequal]))
        differences = [
            self._measure(to_host(named[i][1]), _Drift(*drift))
            for i, drift in zip(unequal, earlier.tolist(), strict=True)
        ]
        # Where processors round differently, most of the differences are small.
        is_rounding = 2 * sum(each.beyond_rounding for each in differences) <= sum(
            each.differing for each in differences
        )
        mine = [
            (*each.drift, each.has_outlier or (each.beyond_rounding and not is_rounding))
            for each in differences
        ]
        gaps, scales, faults = self._max(np.array(mine, np.float64)).T
        if not faults.any():
            self._drifts = dict(zip(unequal, map(_Drift, gaps, scales), strict=True))
            return
        first, *others = np.flatnonzero(faults).tolist()
        (name, tensor), difference = named[unequal[first]], differences[first]
        is_furthest = difference.drift.gap == gaps[first]
        (position,) = self._max(np.array([difference.position if is_furthest else -1]))
        raise self._error(name, to_host(tensor), int(position), len(others))

    def _max(self, values: NDArray[Any]) -> NDArray[Any]:
        result: NDArray[Any] = collectives.allreduce(
            [values], name=self._name, op=ReduceOp.Max, process_set=self._process_set
        ).wait()[0]
        return result

    def _measure(self, array: NDArray[Any], earlier: _Drift) -> _Difference:
        flat = _flat(array)
        scale = max([earlier.scale, *(_largest_finite(piece) for _, piece in _pieces(flat))])
        is_narrow = flat.itemsize <= 2
        # The last term is for a processor that flushes denormal numbers to zero.
        allowed = earlier.gap + float(np.finfo(np.float32).tiny)
        rounding = allowed + scale * (_ROUNDING_IN_16_BITS if is_narrow else _ROUNDING)
        outlier = allowed + scale * (_OUTLIER_IN_16_BITS if is_narrow else _OUTLIER)

        largest, position, differing, beyond_rounding = 0.0, 0, 0, 0
        for start, piece in _pieces(flat):
            gaps = self._gaps(piece, flat.dtype)
            at = int(gaps.argmax())
            if (gap := float(gaps[at])) > largest:
                largest, position = gap, start + at
            differing += int(np.count_nonzero(gaps > 0))
            if gap > rounding:
                beyond_rounding += int(np.count_nonzero(gaps > rounding))
        drift = _Drift(largest, scale)
        return _Difference(drift, position, differing, beyond_rounding, largest > outlier)

    def _gaps(self, piece: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        is_finite = bool(np.isfinite(piece).all())
        if not is_finite:
            # An infinity is one step from the largest number. A NaN is near only to another NaN.
            top = np.finfo(dtype if dtype.kind == "f" else piece.dtype).max
            piece = np.nan_to_num(piece, nan=np.inf, posinf=top, neginf=-top)
        highest = self._max(piece)
        with np.errstate(over="ignore", invalid="ignore"):
            gaps: NDArray[Any] = np.subtract(highest, piece, out=highest)
        if not is_finite:
            gaps[np.isnan(gaps)] = 0
        return gaps

    def _error(self, name: str, array: NDArray[Any], position: int, more: int) -> DivergenceError:
        negotiator = self._process_set.negotiator()
        # As bits, since the maximum of floats would spread a NaN.
        table = np.zeros((negotiator.size, 2), np.uint64)
        table[negotiator.rank] = 1, np.float64(_flat(array)[position]).view(np.uint64)
        is_here, bits = self._max(table).T.copy()
        pairs = zip(self._process_set.ranks or (), bits.view(np.float64).tolist(), strict=True)
        groups = _group([pair for pair, here in zip(pairs, is_here, strict=True) if here])

        is_complex = array.dtype.kind == "c"
        index = np.unravel_index(position // 2 if is_complex else position, array.shape)
        element = f"element {list(map(int, index))}" if index else "it"
        if is_complex:
            element = f"the {'imaginary' if position % 2 else 'real'} part of {element}"
        values = [f"{value:.7g} on {name_ranks(ranks)}" for value, ranks in groups]
        if rest := [rank for _, ranks in groups[_MOST_VALUES_SHOWN:] for rank in ranks]:
            values[_MOST_VALUES_SHOWN:] = [f"something else on {name_ranks(rest)}"]
        lines = [
            f"the ranks' replicas differ in {name!r}"
            + (f" and {counted(more, 'other tensor')}" if more else "")
            + f": {element} is {'; '.join(values)}.",
            "Broadcast the weights and the optimizer's state before training, and have every rank "
            "use the same learning rate and change the averaged gradients in the same way.",
        ]
        if negotiator.uneven_joins:
            lines.append("A rank that has joined misses steps: broadcast again after join().")
        lines.append("If the weights are meant to differ, set COMMLIB_REPLICA_CHECK=0.")
        odd = [rank for _, ranks in groups[1:] for rank in ranks]
        return DivergenceError("\n".join(lines), odd, name)


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    """Return the elements in C order, with a complex number as two real ones."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _checksum(array: NDArray[Any]) -> int:
    """Checksum the row and column sums of the array's 64-bit words, since a full CRC is slow."""
    data = _flat(array).view(np.uint8)
    end = data.size - data.size % (8 * _WORDS_IN_A_ROW)
    checksum = zlib.crc32(data[end:].data)
    if end:
        table = data[:end].view(np.uint64).reshape(-1, _WORDS_IN_A_ROW)
        for axis in (0, 1):
            checksum = zlib.crc32(table.sum(axis).data, checksum)
    return checksum


def _pieces(flat: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    wide = np.float64 if flat.itemsize > 4 else np.float32
    for start in range(0, flat.size, _PIECE):
        yield start, flat[start : start + _PIECE].astype(wide, copy=False)


def _largest_finite(piece: NDArray[Any]) -> float:
    largest = max(piece.max(), -piece.min())
    if not np.isfinite(largest):
        largest = np.abs(piece[np.isfinite(piece)]).max(initial=0)
    return float(largest)


def _group(values: Sequence[tuple[int, float]]) -> list[tuple[float, list[int]]]:
    """Sort ranks by their values into groups, the largest first, and in a tie the lowest rank's."""
    finite = [value for _, value in values if np.isfinite(value)]
    # Ranks that differ only by rounding belong together.
    near = (max(finite) - min(finite)) / 256 if len(finite) == len(values) else np.inf
    groups: list[tuple[float, list[int]]] = []
    for rank, value in values:
        for first, ranks in groups:
            if repr(first) == repr(value) or abs(first - value) < near:
                ranks.append(rank)
                break
        else:
            groups.append((value, [rank]))
    return sorted(groups, key=lambda group: -len(group[1]))
