"""A group's two sequences of collectives: one for CPU tensors, and one for CUDA tensors.

The ranks agree on the order within each. So one thread can save a checkpoint with CPU collectives
while another trains on the GPU.
"""

import threading
from contextlib import ExitStack, suppress
from typing import Self

import torch

from commlib.communicator import Communicator
from commlib.errors import CommError, PeerLostError, StillPendingError
from commlib.torch_distributed.backlog import Backlog
from commlib.torch_distributed.calls import breaks_group


class CallSequence:
    def __init__(self, comm: Communicator, group: "Sequences") -> None:
        self.comm, self.group = comm, group
        self.backlog = Backlog()
        self.count = 0  # of the collectives that this rank has begun
        # By thread, the number of the collective for which it waits with no timeout.
        self.awaited: dict[int, int] = {}


class Sequences:
    """Both sequences, which fail together. Without `cuda_comm` they are the same one.

    Messages belong to `cuda`, since one may go between a CPU and a CUDA tensor.
    """

    def __init__(self, comm: Communicator, cuda_comm: Communicator | None) -> None:
        self.cpu = CallSequence(comm, self)
        self.cuda = CallSequence(cuda_comm, self) if cuda_comm else self.cpu
        self.all = [self.cpu, self.cuda] if cuda_comm else [self.cpu]
        self.has_used_gpu = False
        self.has_raised = False  # an error that broke the group

    @property
    def timeout(self) -> float:
        return self.cpu.comm._dispatcher.config.timeout

    def set_timeout(self, seconds: float) -> None:
        """Change it for the calls that this rank starts from now on."""
        for sequence in self.all:
            sequence.comm._set_timeout(seconds)

    @classmethod
    def open(cls, comm: Communicator, devices: list[str]) -> Self:
        """Add a communicator for CUDA tensors, if all ranks can have them. This is a collective."""
        cuda_comm = comm.split(0 if len(devices) > 1 and torch.cuda.device_count() else None)
        if cuda_comm and cuda_comm.size < comm.size:  # so no collective can be on GPUs
            cuda_comm.close()
            cuda_comm = None
        return cls(comm, cuda_comm)

    def for_barrier(self, names_a_gpu: bool) -> CallSequence:
        """A barrier of the training loop must not come among the collectives of a checkpoint."""
        if self.cuda.count and (
            names_a_gpu or threading.current_thread() is threading.main_thread()
        ):
            return self.cuda
        return self.cpu

    def await_device(self, timeout: float | None = None) -> None:
        """Wait for the calls that are queued on the GPU, and raise if any was ever aborted."""
        try:
            self.cuda.comm._await_device(timeout)
        except StillPendingError:
            raise
        except CommError as error:
            self.has_raised = True
            self.propagate(error)
            raise

    def propagate(self, error: BaseException) -> None:
        """Break both sequences, if `error` has broken one."""
        # A rank failure breaks both by itself, with an error that names the rank.
        if len(self.all) > 1 and breaks_group(error) and not isinstance(error, PeerLostError):
            for sequence in self.all:
                sequence.comm._break(str(error))

    def drain(self) -> None:
        """Complete all calls, and raise any abort that the program has not seen."""
        is_known = self.has_raised or self.cuda.comm._ignores_abort
        for sequence in self.all:
            sequence.backlog.drain()
        if self.has_used_gpu and not is_known:
            self.await_device()

    def abort(self) -> None:
        """Have `close` neither wait for the GPU nor raise."""
        self.has_raised = True
        if self.has_used_gpu:
            self.cuda.comm._break("the process group was aborted")

    def close(self) -> None:
        with suppress(*[CommError] if self.has_raised else []), ExitStack() as stack:
            for sequence in self.all:
                stack.callback(sequence.comm.close)
