"""The asynchronous mode: the servers hold the weights, and each worker adds its own steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator
from commlib.training.casting import NoneCompressor
from commlib.training.device_ops import HOST
from commlib.training.negotiator import Negotiator
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.servers.client import ServerClient
from commlib.training.servers.protocol import Opcode, Tag
from commlib.training.servers.sums import push_and_pull
from commlib.training.signatures import Signature, Spec

Array = NDArray[Any]


def is_asynchronous(process_set: ProcessSet = global_process_set) -> bool:
    """Return whether this set's optimizers are asynchronous. Only the global set has servers."""
    negotiator = process_set._negotiator
    return bool(negotiator and negotiator.servers and negotiator.servers.is_asynchronous)


def check(compression: Any, op: int = ReduceOp.Average) -> None:
    """Raise if an optimizer's arguments do not suit the mode."""
    if compression is not NoneCompressor:
        raise ValueError("the asynchronous mode cannot be combined with compression")
    if op != ReduceOp.Average:
        raise ValueError(f"the asynchronous mode needs op=Average, not {ReduceOp(op).name}")


class SharedVector:
    """A vector on the servers. Making one is collective, and stores rank 0's `values` there."""

    def __init__(
        self, negotiator: Negotiator, name: str, values: Array, specs: Sequence[Spec]
    ) -> None:
        if not (negotiator.servers and negotiator.servers.is_asynchronous):
            raise ValueError(f"{name} needs parameter servers, and BYTEPS_ENABLE_ASYNC=1")
        self._client: ServerClient = negotiator.servers
        self._description = name, values.size, values.dtype.name

        def store(comm: Communicator) -> None:
            if comm.rank == 0:
                self._exchange(Tag.COLLECTIVE, Opcode.STORE, values.copy())
            comm.barrier()

        signature = Signature(name, 0, "store on the servers", "cpu", (), tuple(specs))
        negotiator.submit(signature, store).wait()

    def add(self, change: Array) -> Array:
        """Add `change` to the vector, and return the newest values, which overwrite `change`."""
        return self._exchange(Tag.WORKER, Opcode.ADD, change)

    def _exchange(self, tag: Tag, opcode: Opcode, flat: Array) -> Array:
        with self._client.using(tag):
            push_and_pull(self._client, tag, (opcode, *self._description), flat, flat)
        return flat


class SharedWeights:
    """Several arrays as one `SharedVector`. A step is collective if it has new shapes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._made_for: tuple[Negotiator, list[Spec]] | None = None

    def step(self, before: Sequence[Array], after: Sequence[Array]) -> list[Array]:
        """Add this rank's step to the servers' weights, and return those."""
        negotiator = global_process_set.negotiator()
        specs: list[Spec] = [("", *HOST.describe(x)) for x in before]
        for _, dtype, _ in specs:
            if "float" not in dtype:
                raise TypeError(f"the asynchronous mode needs real floats, not {dtype}")
        wide = np.float64 if any(x.dtype == np.float64 for x in before) else np.float32
        start, end = (
            np.concatenate([np.empty(0, wide), *(np.ravel(x).astype(wide, copy=False) for x in xs)])
            for xs in (before, after)
        )
        if self._made_for != (negotiator, specs):
            name = f"{self._name} {next(negotiator.optimizer_numbers)}"
            self._vector = SharedVector(negotiator, name, start, specs)
            self._made_for = negotiator, specs
        newest = self._vector.add(np.subtract(end, start, out=end))
        parts = np.split(newest, np.cumsum([math.prod(x.shape) for x in before[:-1]], dtype=int))
        return [
            part.reshape(x.shape).astype(x.dtype, copy=False)
            for part, x in zip(parts, before, strict=False)
        ]
