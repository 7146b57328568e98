"""Recognizes the calls in which PyTorch sends a pickle or its length as a tensor."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from commlib.communicator import Communicator
from commlib.communicator.privacy import PrivateCalls, spans_hosts, uses_ucx
from commlib.torch_distributed import _compat

_DTYPES = (torch.uint8, torch.int64)
_NO_GUARD = nullcontext()


class PickleGuard:
    """Makes those calls private, in a group whose tensors may take another way than our own."""

    def __init__(self, comm: Communicator) -> None:
        self._checks_cpu = uses_ucx(comm) or comm.backend != "auto"
        self._checks_gpu = self._checks_cpu or spans_hosts(comm)

    def around(
        self, comm: Communicator, tensors: Sequence[Tensor], on_gpu: bool, tag: int = 0
    ) -> AbstractContextManager[None]:
        """Return the block in which to start a call on `tensors`."""
        if (
            (self._checks_gpu if on_gpu else self._checks_cpu)
            and tensors
            and tensors[0].dtype in _DTYPES
            and _compat.is_moving_pickle(tag)
        ):
            return PrivateCalls(comm)
        return _NO_GUARD
