"""The process group: PyTorch's names for each call, over its communicators."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from commlib._core import TorchCalls
from commlib.communicator.guards import rejecting_on_failure
from commlib.errors import StillPendingError
from commlib.torch_distributed import _compat, backlog, profiling, steps
from commlib.torch_distributed._compat import is_lone_scalar
from commlib.torch_distributed.batches import P2PBatches
from commlib.torch_distributed.calls import PendingCall, seconds_left
from commlib.torch_distributed.deadlocks import DeadlockDetector
from commlib.torch_distributed.reductions import ReduceSpec
from commlib.torch_distributed.sequences import CallSequence, Sequences
from commlib.torch_distributed.short_path import ShortPath
from commlib.torch_distributed.steps import Step
from commlib.torch_distributed.tensors import (
    gpu_of,
    listed,
    sendable,
    single,
    single_list,
)
from commlib.torch_distributed.work import Work
from commlib.training.thread_pool import DaemonThreadPool

NAME = "commlib"

Tensors = Sequence[Tensor]

_ASYNC = SimpleNamespace(asyncOp=True)


@_compat.with_private_aliases
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch's Python and C++ code both find these methods by name."""

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, sequences: Sequences, devices: list[str], store: dist.Store) -> None:
        comm = sequences.cpu.comm
        super().__init__(comm.rank, comm.size)
        self._sequences, self._devices = sequences, devices
        self._rank, self._size = comm.rank, comm.size
        self._store = store
        self._name = self._description = ""
        self._coalesced: list[PendingCall] | None = None
        self._short = ShortPath(sequences, takes_cpu_tensors="cpu" in devices)
        self._batches = P2PBatches()
        self._recent_counts: deque[Work] = deque(maxlen=256)
        self._thread_pool = DaemonThreadPool()
        closed = threading.Event()
        self._close = weakref.finalize(self, _close, sequences, self._thread_pool, closed)
        if len(sequences.all) > 1 and comm.size > 1:
            detector = DeadlockDetector(sequences, store)
            self._thread_pool.submit(lambda: detector.run(closed))

    # ---- Reductions ----

    def allreduce(
        self, tensors: Tensor | Tensors, opts: Any = None, *, op: Any = None
    ) -> dist.Work:
        return self._short.run(TorchCalls.all_reduce, tensors, None, opts) or self._all_reduce(
            tensors, opts, op
        )

    def _all_reduce(self, tensors: Tensor | Tensors, opts: Any, op: Any) -> Work:
        reduction = opts if op is None else op
        xs = listed(tensors)
        work = self._each(
            "all_reduce",
            lambda x: steps.all_reduce(x, ReduceSpec.of(reduction), self._size),
            opts,
            xs,
        )
        # DDP's join hands the work of such a count to C++, and drops it. Only its C++ half
        # would live on, and waiting for that never ends.
        if getattr(opts, "asyncOp", True) and all(map(is_lone_scalar, xs)):
            self._recent_counts.append(work)
        return work

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._each(
            "reduce",
            lambda x: steps.reduce(x, ReduceSpec.of(opts), _root(opts), self._rank, self._size),
            opts,
            listed(tensors),
        )

    def reduce_scatter(
        self, outs: Tensors, lists: Sequence[Tensors], opts: Any = None
    ) -> dist.Work:
        return self._short.run(TorchCalls.reduce_scatter, outs, lists, opts) or self._run(
            "reduce_scatter",
            lambda: steps.reduce_scatter(
                single(outs), single_list(lists), ReduceSpec.of(opts), self._rank, self._size
            ),
            opts,
            listed(outs),
            single_list(lists),
        )

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> dist.Work:
        return self._short.run(
            TorchCalls.reduce_scatter_single, out, x, opts
        ) or self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Work:
        return self._each(
            "reduce_scatter",
            lambda out, x: steps.reduce_scatter_single(out, x, ReduceSpec.of(opts), self._size),
            opts,
            outs,
            xs,
        )

    # ---- Collectives that only move data ----

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> dist.Work:
        return self._short.run(TorchCalls.broadcast, tensors, None, opts) or self._each(
            "broadcast", lambda x: steps.broadcast(x, _root(opts)), opts, listed(tensors)
        )

    def allgather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any = None) -> dist.Work:
        return self._short.run(TorchCalls.all_gather, lists, xs, opts) or self._all_gather(
            lists, xs, opts
        )

    def _all_gather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        outs = single_list(lists)
        return self._run(
            "all_gather",
            lambda: steps.all_gather(outs, single(xs), self._rank, self._size),
            opts,
            outs,
            listed(xs),
        )

    def allgather_coalesced(self, lists: Sequence[Tensors], xs: Tensors, opts: Any = None) -> Work:
        def plan() -> list[Step]:
            pairs = zip(zip(*lists, strict=True), xs, strict=True)
            return [s for o, x in pairs for s in steps.all_gather(o, x, self._rank, self._size)]

        return self._run("all_gather", plan, opts, [out for outs in lists for out in outs])

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> dist.Work:
        return self._short.run(
            TorchCalls.all_gather_single, out, x, opts
        ) or self.all_gather_single_coalesced([out], [x], opts)

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Work:
        return self._each(
            "all_gather", lambda out, x: steps.all_gather_single(out, x, self._size), opts, outs, xs
        )

    def gather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        outs = single_list(lists)
        return self._run(
            "gather",
            lambda: steps.gather(outs, single(xs), _root(opts), self._rank, self._size),
            opts,
            outs,
            listed(xs),
        )

    def gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._run(
            "gather",
            lambda: steps.gather_single(out, x, _root(opts), self._rank, self._size),
            opts,
            [out],
            [x],
        )

    def scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        parts = single_list(lists)
        return self._run(
            "scatter",
            lambda: steps.scatter(single(outs), parts, _root(opts), self._rank, self._size),
            opts,
            listed(outs),
        )

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Work:
        return self._run(
            "all_to_all", lambda: steps.all_to_all(outs, xs, self._size), opts, outs, xs
        )

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int], opts: Any = None
    ) -> dist.Work:
        is_even = len(rows) == len(out_rows) == 0
        return (
            is_even and self._short.run(TorchCalls.all_to_all_single, out, x, opts)
        ) or self._run(
            "all_to_all",
            lambda: steps.all_to_all_single(out, x, out_rows, rows, self._size),
            opts,
            [out],
            [x],
        )

    def barrier(self, opts: Any = None) -> Work:
        sequences = self._sequences
        earlier = [call for sequence in sequences.all for call in sequence.backlog.calls()]

        def wait(deadline: float) -> None:
            backlog.complete(earlier, deadline)
            sequences.cuda.comm._await_device(seconds_left(deadline))

        step = Step("barrier", {}, wait=wait if earlier or sequences.has_used_gpu else None)
        sequence = sequences.for_barrier(len(sequences.all) > 1 and _names_a_gpu(opts))
        # Without a timeout of the program's, PyTorch passes a negative one.
        with profiling.event("barrier"):
            if getattr(opts, "asyncOp", True) or (timeout := opts.timeout) <= timedelta():
                return self._run_in(sequence, None, lambda: [step], opts, [])
            work = self._run_in(sequence, None, lambda: [step], _ASYNC, [])
            work.wait(timeout)
        return work

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Every rank, not only rank 0, learns of all that are late."""
        self.barrier(_ASYNC).wait(timeout)

    # The same calls under other names, most of them from before PyTorch 2.13.
    allreduce_coalesced = allreduce
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    # ---- Messages ----

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        step = Step("send", {"x": sendable(single(tensors)), "dst": dst, "tag": tag})
        with profiling.event("send", tensors):
            return Work([self._post(step, tensors)], self._thread_pool, is_collective=False)

    def recv(self, tensors: Tensors, src: int, tag: int) -> Work:
        step = Step("recv", {"out": sendable(single(tensors)), "src": src, "tag": tag})
        with profiling.event("recv", tensors):
            return Work(
                [self._post(step, tensors)], self._thread_pool, is_collective=False, source=src
            )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("commlib cannot receive from any source: pass src")

    def begin_coalesced_block(self, device: torch.device) -> None:
        if self._coalesced is None:  # unless an exception has kept the last block from ending
            self._sequences.cuda.comm._start_batch()
        self._coalesced, self._short.is_suspended = [], True

    def end_coalesced_block(self, device: torch.device) -> Work:
        calls, self._coalesced = self._coalesced or [], None
        self._short.is_suspended = False
        self._sequences.cuda.comm._end_batch()
        return Work(calls, self._thread_pool, is_collective=False)

    # ---- What PyTorch's own groups delegate to a C++ back end ----

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def served_devices(self) -> list[torch.device]:
        return [torch.device(device) for device in self._devices]

    def backend_for_device(self, device: torch.device) -> Self:
        return self

    def shutdown(self) -> None:
        try:
            if sys.exception() is None:  # or the others may never make those calls
                self._sequences.drain()
        finally:
            self._close()

    def abort(self) -> None:
        self._sequences.abort()
        self._close()

    # ---- Running a call ----

    def _each(
        self, name: str, plan: Callable[..., list[Step]], opts: Any, outs: Tensors, *more: Tensors
    ) -> Work:
        """Run `plan` for each of `outs`, with the tensors at the same place in `more`."""
        groups = zip(outs, *more, strict=True)
        return self._run(
            name, lambda: [step for each in groups for step in plan(*each)], opts, outs, *more[:1]
        )

    def _run(
        self,
        name: str,
        plan: Callable[[], list[Step]],
        opts: Any,
        results: Tensors,
        inputs: Tensors = (),
    ) -> Work:
        """`name` is for the profiler. A call with no `inputs` is known by its `results`."""
        device = gpu_of(inputs or results)
        sequence = self._sequences.cpu if device is None else self._sequences.cuda
        with profiling.event(name, inputs or results):
            return self._run_in(sequence, device, plan, opts, results)

    def _run_in(
        self,
        sequence: CallSequence,
        device: torch.device | None,
        plan: Callable[[], list[Step]],
        opts: Any,
        results: Tensors,
    ) -> Work:
        if self._sequences.has_used_gpu and sequence is not self._sequences.cuda:
            # Or this call could carry an aborted result, or declare a checkpoint of one complete.
            # An async call only checks: the GPU has finished any call whose result is on the host.
            with rejecting_on_failure(sequence.comm, wait=False), suppress(StillPendingError):
                self._sequences.await_device(0 if getattr(opts, "asyncOp", False) else None)
        # A blocking call runs on this thread, with no hand-off to the core's.
        blocking = not getattr(opts, "asyncOp", True) and self._coalesced is None
        thread = threading.get_ident()
        sequence.awaited[thread] = sequence.count = number = sequence.count + 1
        try:
            with rejecting_on_failure(sequence.comm):
                # First, since this call may read or overwrite their results.
                sequence.backlog.advance(wait=blocking)
                planned = plan()
                if len(self._devices) == 1 and planned and planned[0].call != "barrier":
                    self._check_device(device)
            call = PendingCall(
                sequence, planned, list(results), device, number=number, blocking=blocking
            )
        finally:
            sequence.awaited.pop(thread, None)
        sequence.backlog.add(call)
        if self._coalesced is not None:
            self._coalesced.append(call)
        return Work([call], self._thread_pool)

    def _post(self, step: Step, tensors: Tensors) -> PendingCall:
        sequence, device = self._sequences.cuda, gpu_of(tensors)
        if len(self._devices) == 1:
            self._check_device(device)
        if device is not None and self._coalesced is None:
            with self._batches.posting(sequence.comm):
                return PendingCall(sequence, [step], list(tensors), device)
        call = PendingCall(sequence, [step], list(tensors), device)
        if self._coalesced is not None:
            self._coalesced.append(call)
        return call

    def _check_device(self, gpu: torch.device | None) -> None:
        if (kind := "cpu" if gpu is None else "cuda") not in self._devices:
            raise TypeError(
                f"the group's back end is '{self._devices[0]}:{NAME}', so it takes no {kind} "
                f"tensor: pass {NAME!r} for a group that takes both kinds"
            )


def _names_a_gpu(barrier_options: Any) -> bool:
    return bool(getattr(barrier_options, "device_ids", None))


def _root(opts: Any) -> int:
    root: int = getattr(opts, "rootRank", opts)
    return root


def _close(sequences: Sequences, thread_pool: DaemonThreadPool, closed: threading.Event) -> None:
    closed.set()
    try:
        sequences.close()  # First, since it ends the calls for which the threads wait.
    finally:
        thread_pool.close()
