"""One rank's residuals and momentum for each tensor, and their saved form."""

import copy
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.training.compression.codecs import Floats

_VERSION = 1
_RESIDUAL, _OWNED, _MOMENTUM = "residual", "owned", "momentum"


@dataclass
class TensorRecord:
    count: int
    rank: int
    size: int
    step: int = 0
    arrays: dict[str, Floats] = field(default_factory=dict)
    # These are of use only to the process that made the arrays, and are not saved.
    op: str | None = None
    owned_from: int = 0
    may_reshard: bool = False

    def reshard(self, size: int) -> None:
        """Adapt the residuals to a job of `size` ranks, without losing any."""
        is_mean = self.op == "mean"
        if is_mean and _RESIDUAL in self.arrays:
            self.arrays[_RESIDUAL] *= np.float32(size / self.size)
        if (owned := self.arrays.pop(_OWNED, None)) is not None:
            # Another rank may own that shard now, so it is sent again.
            self.residual()[self.owned_from :][: owned.size] += owned * (size if is_mean else 1)

    def residual(self) -> Floats:
        """Return what this rank has yet to send."""
        return self._array(_RESIDUAL, self.count)

    def owned(self, count: int) -> Floats:
        """Return the residual of the sum, in the shard that this rank owns."""
        return self._array(_OWNED, count)

    def momentum(self) -> Floats:
        return self._array(_MOMENTUM, self.count)

    def _array(self, kind: str, count: int) -> Floats:
        if kind not in self.arrays or self.arrays[kind].size != count:
            self.arrays[kind] = np.zeros(count, np.float32)
        return self.arrays[kind]


class ResidualStore:
    def __init__(self) -> None:
        self._records: dict[str, TensorRecord] = {}
        _stores.add(self)

    def __len__(self) -> int:
        return len(self._records)

    def get(self, name: str, count: int, rank: int, size: int) -> TensorRecord:
        record = self._records.get(name)
        if record is None or record.count != count:
            if record and record.arrays:
                _warn(f"{name} had {record.count} values and now has {count}")
            record = self._records[name] = TensorRecord(count, rank, size)
        elif (record.rank, record.size) != (rank, size) and record.may_reshard:
            record.reshard(size)
            record.rank, record.size = rank, size
        elif (record.rank, record.size) != (rank, size):
            # The shards have moved, or another rank holds these too and would send them again.
            if record.arrays.keys() - {_MOMENTUM}:
                was = f"rank {record.rank} of {record.size}"
                _warn(f"they were made on {was}, and this is rank {rank} of {size}")
            record.arrays = {kind: x for kind, x in record.arrays.items() if kind == _MOMENTUM}
            record.rank, record.size = rank, size
        return record

    def save(self) -> dict[str, NDArray[Any]]:
        state = {"version": np.array(_VERSION)}
        for name, record in self._records.items():
            state[f"place/{name}"] = np.array([record.count, record.rank, record.size, record.step])
            state.update({f"{kind}/{name}": x.copy() for kind, x in record.arrays.items()})
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        """Replace everything, or raise and change nothing."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not what a compressor's state_dict() returns: no 'version'")
        if (version := np.asarray(state["version"]).tolist()) != _VERSION:
            raise ValueError(
                f"the compressor's state has version {version}, but this commlib reads {_VERSION}"
            )
        records = {}
        entries = [(*key.partition("/")[::2], key) for key in state if key != "version"]
        for kind, name, key in sorted(entries, key=lambda entry: entry[0] != "place"):
            x = np.asarray(state[key])
            if kind == "place" and x.shape == (4,) and x.dtype.kind in "iu" and x.min() >= 0:
                records[name] = TensorRecord(*x.tolist())
            elif name in records and _fits(kind, x, records[name].count):
                records[name].arrays[kind] = x.copy()
            else:
                raise ValueError(f"the compressor's state is damaged at {key!r}")
        self._records = records


_stores: weakref.WeakSet[ResidualStore] = weakref.WeakSet()
Copies = Mapping[ResidualStore, dict[str, TensorRecord]]


def copy_all() -> Copies:
    """Copy every compressor's records, for an elastic commit. Wrappers hide them from a State."""
    return weakref.WeakKeyDictionary({each: copy.deepcopy(each._records) for each in _stores})


def restore_all(copies: Copies) -> None:
    """No other rank has these residuals, so they are kept even if this one is renumbered."""
    for each in _stores:
        each._records = copy.deepcopy(copies.get(each, {}))
        for record in each._records.values():
            record.may_reshard = record.op is not None


def _fits(kind: str, x: NDArray[Any], count: int) -> bool:
    has_size = x.size <= count if kind == _OWNED else x.size == count
    is_known = kind in (_RESIDUAL, _OWNED, _MOMENTUM) and x.dtype == np.float32 and x.ndim == 1
    return is_known and has_size and bool(np.isfinite(x).all())


def _warn(reason: str) -> None:
    warnings.warn(f"the compressor's residuals start again from zero: {reason}", stacklevel=2)
