"""A serialized copy of a value, which can be restored or sent to other ranks."""

import copyreg
import io
import pickle
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator
from commlib.training.elastic import frameworks


class Serialized(NamedTuple):
    """A pickle with out-of-band buffers, so that each is copied once."""

    pickled: bytes
    buffers: list[NDArray[np.uint8]]
    read_only: list[bool]
    """Such a buffer is read-only after `load` too, so the loaded value can share it."""

    @classmethod
    def of(cls, value: Any) -> Self:
        try:
            return cls._by(pickle.Pickler, value)
        except (pickle.PicklingError, AttributeError):
            # Only as a fallback, since it also copies the script's classes, which every rank has.
            import cloudpickle

            return cls._by(cloudpickle.Pickler, value)

    @classmethod
    def _by(cls, kind: type[pickle.Pickler], value: Any) -> Self:
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = kind(file, 5, buffer_callback=buffers.append)
        if kind is pickle.Pickler:
            pickler.dispatch_table = copyreg.dispatch_table | frameworks.reducers
        pickler.dump(value)
        views = [buffer.raw() for buffer in buffers]
        copies = [np.array(view, np.uint8) for view in views]
        return cls(file.getvalue(), copies, [view.readonly for view in views])

    def load(self) -> Any:
        pairs = zip(self.buffers, self.read_only, strict=True)
        buffers = [buffer if is_read_only else buffer.copy() for buffer, is_read_only in pairs]
        return pickle.loads(self.pickled, buffers=buffers)


def broadcast(
    comm: Communicator, values: dict[str, Serialized], root: int
) -> dict[str, Serialized]:
    """Return the root's `values`."""
    sizes = {
        name: (x.pickled, [len(each) for each in x.buffers], x.read_only)
        for name, x in values.items()
    }
    sizes = comm.broadcast_object(sizes, root)
    if comm.rank != root:
        values = {
            name: Serialized(pickled, [np.empty(length, np.uint8) for length in lengths], read_only)
            for name, (pickled, lengths, read_only) in sizes.items()
        }
    for value in values.values():
        for buffer in value.buffers:
            comm.broadcast(buffer, root=root)
    return values
