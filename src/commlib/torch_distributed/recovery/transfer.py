"""Sending a value that holds tensors, and comparing tensors without sending them."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlib.communicator import Communicator
from commlib.communicator.guards import rejecting_on_failure
from commlib.communicator.tensors import torch_bytes


def broadcast(comm: Communicator, read: Callable[[], Any], root: int) -> Any:
    """Return a copy of what `read` returns on the root, with its dense tensors on the CPU.

    The root gets None. The others have all of it before they change anything, because the root
    may die on the way.
    """
    file, tensors = io.BytesIO(), list[Tensor]()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not _is_dense(value):
                return None
            tensors.append(value)
            return len(tensors) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    if comm.rank == root:
        with rejecting_on_failure(comm):
            Pickler(file).dump(read())
    forms = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    pickled, forms = comm.broadcast_object((file.getvalue(), forms), root)
    if comm.rank != root:
        tensors += [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in forms]
    for tensor in tensors:
        comm.broadcast(torch_bytes(tensor), root=root)
    return None if comm.rank == root else Unpickler(io.BytesIO(pickled)).load()


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return the sum of each one's 64-bit words, which takes no longer than to read it."""
    sums = []
    for data in map(torch_bytes, tensors):
        whole = data.size - data.size % 8
        sums.append(int(data[:whole].view(np.uint64).sum()) + int.from_bytes(bytes(data[whole:])))
    return sums


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized
