"""The common blocking collectives on CPU tensors, which need no steps and no pending call."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from threading import get_ident
from typing import Any

import torch.distributed as dist
from torch.distributed import ReduceOp, distributed_c10d

from commlib._core import TorchCalls
from commlib.communicator.privacy import uses_ucx
from commlib.errors import CommError
from commlib.torch_distributed import profiling
from commlib.torch_distributed._compat import is_moving_pickle, is_profiling
from commlib.torch_distributed.calls import breaks_group
from commlib.torch_distributed.futures import unfinished
from commlib.torch_distributed.sequences import Sequences

# In the order of commlib_op.
_CORE_OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
_CORE_OPS += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
_MOVES = (TorchCalls.broadcast, TorchCalls.all_gather, TorchCalls.all_gather_single)
_PYTORCH_GLOBALS = vars(distributed_c10d)
# PyTorch 2.7 leaves it out of some calls' options, or leaves it unset.
_OPTIONS_HAVE_ASYNC_OP = hasattr(dist.AllreduceOptions, "asyncOp")


class _FinishedWork(dist.Work):  # type: ignore[misc]
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


FINISHED: dist.Work = None if _OPTIONS_HAVE_ASYNC_OP else _FinishedWork()
"""What a call returns once it is made. From 2.8 on, PyTorch takes None for a finished call."""


class ShortPath:
    """Takes calls that come straight from a function such as `dist.all_reduce`, and that block.

    Those functions set no timeout, and show nobody the work. A rank may take this path or the
    general one, whatever the others do. This path cannot wait for earlier asynchronous calls or for
    the `unfinished` callbacks of a DDP hook, so it is closed while there are any.
    """

    def __init__(self, sequences: Sequences, *, takes_cpu_tensors: bool) -> None:
        self._sequences, self._sequence = sequences, sequences.cpu
        self._backlog = sequences.cpu.backlog.pending
        self._has_deadlock_detector = len(sequences.all) > 1
        comm = sequences.cpu.comm
        self._is_usable = takes_cpu_tensors and comm.backend == "auto"
        self._has_fabric = uses_ucx(comm)
        self.calls = TorchCalls(comm, [ReduceOp(kind) for kind in _CORE_OPS])
        self.is_suspended = False

    def run(self, call: Callable[..., bool], out: Any, x: Any, opts: Any) -> bool:
        """Make a call with a method of `TorchCalls`. Only a method of the group may call this.

        Return False, having done nothing, if the call must take the general path.
        """
        try:
            caller = sys._getframe(2)
        except ValueError:  # on a thread of PyTorch's C++ code
            return False
        if (
            caller.f_globals is not _PYTORCH_GLOBALS
            or not self._is_usable
            or self.is_suspended
            or self._backlog
            or unfinished
            or self._sequences.has_used_gpu
            or (self._has_fabric and call in _MOVES and is_moving_pickle())
        ):
            return False
        if not _OPTIONS_HAVE_ASYNC_OP:
            if caller.f_locals.get("async_op", True):
                return False
        elif opts is None or opts.asyncOp:
            return False
        try:
            if self._has_deadlock_detector or is_profiling():
                return self._run_observed(call, out, x, opts)
            if not call(self.calls, out, x, opts, None):
                return False
            self._sequence.count += 1
            return True
        except CommError as error:
            self._sequences.has_raised |= breaks_group(error)
            self._sequences.propagate(error)
            raise

    def _run_observed(self, call: Callable[..., bool], out: Any, x: Any, opts: Any) -> bool:
        sequence, thread = self._sequence, get_ident()
        sequence.awaited[thread] = sequence.count = sequence.count + 1
        try:
            if is_profiling():
                name = call.__name__.removesuffix("_single")
                event = profiling.event(name, out if x is None else x)
                with ExitStack() as stack:
                    is_made = call(self.calls, out, x, opts, lambda: stack.enter_context(event))
            else:
                is_made = call(self.calls, out, x, opts, None)
        finally:
            sequence.awaited.pop(thread, None)
        if not is_made:
            sequence.count -= 1
        return is_made
