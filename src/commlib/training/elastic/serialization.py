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
        return cls(file.getvalue(), [np.array(buffer.raw(), np.uint8) for buffer in buffers])

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=[buffer.copy() for buffer in self.buffers])


def broadcast(
    comm: Communicator, values: dict[str, Serialized], root: int
) -> dict[str, Serialized]:
    """Return the root's `values`."""
    sizes = {name: (x.pickled, [len(each) for each in x.buffers]) for name, x in values.items()}
    sizes = comm.broadcast_object(sizes, root)
    if comm.rank != root:
        values = {
            name: Serialized(pickled, [np.empty(length, np.uint8) for length in lengths])
            for name, (pickled, lengths) in sizes.items()
        }
    for value in values.values():
        for buffer in value.buffers:
            comm.broadcast(buffer, root=root)
    return values
