"""The process group: PyTorch's names for each call and its arguments."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlib._core import ANY, TorchCalls, Wildcard
from commlib.torch_distributed import _compat, buffers, overloads, profiling, steps
from commlib.torch_distributed._compat import is_lone_scalar
from commlib.torch_distributed.deadlocks import DeadlockDetector
from commlib.torch_distributed.overloads import Options, one_of
from commlib.torch_distributed.reductions import ReduceSpec
from commlib.torch_distributed.runner import NAME, CallRunner, Tensors
from commlib.torch_distributed.sequences import Sequences
from commlib.torch_distributed.short_path import FINISHED, ShortPath
from commlib.torch_distributed.steps import Step
from commlib.torch_distributed.tensors import listed, sendable, single, single_list
from commlib.torch_distributed.work import Work
from commlib.training.thread_pool import DaemonThreadPool

__all__ = ["NAME", "ProcessGroup"]

_LONGEST = timedelta(days=36500)  # for an endless timeout, which no `timedelta` can hold


@_compat.with_private_aliases
@_compat.never_compiled
class ProcessGroup(dist.ProcessGroup, metaclass=_compat.EqualToProcessGroup):  # type: ignore[misc]
    """PyTorch's Python and C++ code both find these methods by name.

    A method takes the arguments of all its `overloads`.
    """

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, sequences: Sequences, devices: list[str], store: dist.Store) -> None:
        comm = sequences.cpu.comm
        super().__init__(comm.rank, comm.size)
        self._sequences, self._devices = sequences, devices
        self._rank, self._size = comm.rank, comm.size
        self._store = store
        self._name = self._description = ""
        self._short = ShortPath(sequences, takes_cpu_tensors="cpu" in devices)
        self._runner = CallRunner(sequences, devices)
        self._recent_counts: deque[Work] = deque(maxlen=256)
        detector = None
        if len(sequences.all) > 1 and comm.size > 1:
            detector = DeadlockDetector(sequences, store)
            detector.start()
        thread_pool = self._runner.completer.thread_pool
        self._close = weakref.finalize(self, _close, sequences, thread_pool, detector)
        _compat.replace_builtin_fp16_hook(ProcessGroup)
        _compat.allocate_fsdp_buffers_from(ProcessGroup)

    # ---- Reductions ----

    def allreduce(
        self,
        tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        tensor: Tensor | None = None,
        op: Any = None,
    ) -> dist.Work:
        if self._short.run(TorchCalls.all_reduce, tensors, None, opts):
            return FINISHED
        xs = listed(one_of(tensors=tensors, tensor=tensor))
        return self._all_reduce(xs, overloads.reducing(opts, op, timeout))

    def _all_reduce(self, xs: Tensors, opts: Any) -> Work:
        work = self._runner.run(
            "all_reduce",
            lambda: steps.all_reduce_together(xs, ReduceSpec.of(opts), self._size),
            opts,
            xs,
        )
        # DDP's join hands the work of such a count to C++, and drops it. Only its C++ half
        # would live on, and waiting for that never ends.
        if getattr(opts, "asyncOp", True) and is_lone_scalar(xs[0]):
            self._recent_counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._runner.each(
            "all_reduce",
            lambda x: steps.all_reduce(x, ReduceSpec.of(opts), self._size),
            opts,
            listed(tensors),
        )

    def reduce(
        self,
        tensors: Any = None,
        opts: Any = None,
        op: Any = None,
        timeout: timedelta | None = None,
        tensor: Tensor | None = None,
        root: int | None = None,
    ) -> Work:
        xs = listed(one_of(tensors=tensors, tensor=tensor))
        opts = overloads.rooted(opts, root, timeout, op)
        return self._runner.run(
            "reduce",
            lambda: steps.reduce(
                single(xs), ReduceSpec.of(opts), opts.rootRank, self._rank, self._size
            ),
            opts,
            xs,
        )

    def reduce_scatter(
        self,
        output_tensors: Any = None,
        input_tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        output: Tensor | None = None,
        input: Tensors | None = None,
        op: Any = None,
    ) -> dist.Work:
        if self._short.run(TorchCalls.reduce_scatter, output_tensors, input_tensors, opts):
            return FINISHED
        return self._reduce_scatter(
            listed(one_of(output_tensors=output_tensors, output=output)),
            single_list(one_of(input_tensors=input_tensors, input=input)),
            overloads.reducing(opts, op, timeout),
        )

    def _reduce_scatter(self, outs: Tensors, parts: Tensors, opts: Any) -> Work:
        return self._runner.run(
            "reduce_scatter",
            lambda: steps.reduce_scatter(
                single(outs), parts, ReduceSpec.of(opts), self._rank, self._size
            ),
            opts,
            outs,
            parts,
        )

    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = None
    ) -> dist.Work:
        if self._short.run(TorchCalls.reduce_scatter_single, outputTensor, inputTensor, opts):
            return FINISHED
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._runner.each(
            "reduce_scatter",
            lambda out, x: steps.reduce_scatter_single(out, x, ReduceSpec.of(opts), self._size),
            opts,
            outputs,
            inputs,
        )

    # ---- Collectives that only move data ----

    def broadcast(
        self,
        tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        tensor: Tensor | None = None,
        root: int | None = None,
    ) -> dist.Work:
        if self._short.run(TorchCalls.broadcast, tensors, None, opts):
            return FINISHED
        xs = listed(one_of(tensors=tensors, tensor=tensor))
        return self._broadcast(xs, overloads.rooted(opts, root, timeout))

    def _broadcast(self, xs: Tensors, opts: Any) -> Work:
        return self._runner.run(
            "broadcast",
            lambda: steps.broadcast(xs, opts.rootRank, opts.rootTensor, self._rank),
            opts,
            xs,
        )

    def allgather(
        self,
        output_tensors: Sequence[Any],
        input_tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        input_tensor: Tensor | None = None,
    ) -> dist.Work:
        if self._short.run(TorchCalls.all_gather, output_tensors, input_tensors, opts):
            return FINISHED
        xs = listed(one_of(input_tensors=input_tensors, input_tensor=input_tensor))
        return self._all_gather(output_tensors, xs, overloads.plain(opts, timeout))

    def _all_gather(self, lists: Sequence[Any], xs: Tensors, opts: Any) -> Work:
        if len(xs) > 1:
            return self._gather_into_lists(
                lambda: steps.all_gather_together(lists, xs, self._size), lists, xs, opts
            )
        outs = single_list(lists)
        return self._runner.run(
            "all_gather",
            lambda: steps.all_gather(outs, single(xs), self._rank, self._size),
            opts,
            outs,
            xs,
        )

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None
    ) -> Work:
        def plan() -> list[Step]:
            pairs = zip(zip(*output_lists, strict=True), input_list, strict=True)
            return [s for o, x in pairs for s in steps.all_gather(o, x, self._rank, self._size)]

        return self._gather_into_lists(plan, output_lists, input_list, opts)

    def _gather_into_lists(
        self, plan: Callable[[], list[Step]], lists: Sequence[Tensors], xs: Tensors, opts: Any
    ) -> Work:
        results = [out for outs in lists for out in outs]
        work = self._runner.run("all_gather", plan, opts, results, xs)
        if len(lists) > 1:
            work.nested_results = [list(outs) for outs in lists]
        return work

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        if self._short.run(TorchCalls.all_gather_single, output, input, opts):
            return FINISHED
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._runner.each(
            "all_gather",
            lambda out, x: steps.all_gather_single(out, x, self._size),
            opts,
            outputs,
            inputs,
        )

    def gather(
        self,
        output_tensors: Sequence[Any],
        input_tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        input_tensor: Tensor | None = None,
        root: int | None = None,
    ) -> Work:
        outs = single_list(output_tensors)
        xs = listed(one_of(input_tensors=input_tensors, input_tensor=input_tensor))
        opts = overloads.rooted(opts, root, timeout)
        return self._runner.run(
            "gather",
            lambda: steps.gather(outs, single(xs), opts.rootRank, self._rank, self._size),
            opts,
            outs,
            xs,
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = getattr(opts, "rootRank", 0)
        return self._runner.run(
            "gather",
            lambda: steps.gather_single(output, input, root, self._rank, self._size),
            opts,
            [output],
            [input],
        )

    def scatter(
        self,
        output_tensors: Any = None,
        input_tensors: Sequence[Any] = (),
        opts: Any = None,
        timeout: timedelta | None = None,
        output_tensor: Tensor | None = None,
        root: int | None = None,
    ) -> Work:
        outs = listed(one_of(output_tensors=output_tensors, output_tensor=output_tensor))
        parts, opts = single_list(input_tensors), overloads.rooted(opts, root, timeout)
        return self._runner.run(
            "scatter",
            lambda: steps.scatter(single(outs), parts, opts.rootRank, self._rank, self._size),
            opts,
            outs,
        )

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        return self._runner.run(
            "all_to_all",
            lambda: steps.all_to_all(output_tensors, input_tensors, self._size),
            opts,
            output_tensors,
            input_tensors,
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: timedelta | None = None,
    ) -> dist.Work:
        if len(input_split_sizes) == len(output_split_sizes) == 0 and self._short.run(
            TorchCalls.all_to_all_single, output, input, opts
        ):
            return FINISHED
        plan = functools.partial(
            steps.all_to_all_single,
            *(output, input, output_split_sizes, input_split_sizes, self._size),
        )
        opts = overloads.plain(opts, timeout)
        return self._runner.run("all_to_all", plan, opts, [output], [input])

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        opts = overloads.plain(opts, timeout)
        names_a_gpu = len(self._sequences.all) > 1 and bool(getattr(opts, "device_ids", None))
        with profiling.event("barrier"):
            if getattr(opts, "asyncOp", True) or overloads.seconds_of(opts) is None:
                return self._runner.barrier(opts, names_a_gpu=names_a_gpu)
            return self._timed_barrier(opts, names_a_gpu=names_a_gpu)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every rank, not only rank 0, learns of all that are late."""
        with profiling.event("barrier"):
            self._timed_barrier(overloads.plain(None, timeout), names_a_gpu=False)

    def _timed_barrier(self, opts: Any, *, names_a_gpu: bool) -> Work:
        """The barrier goes on when its timeout runs out, which may be longer than the group's."""
        seconds = overloads.seconds_of(opts) or 0
        is_long = 2 * seconds > self._sequences.timeout
        limit = Options(2 * min(opts.timeout, _LONGEST) if is_long else None)
        work = self._runner.barrier(limit, names_a_gpu=names_a_gpu)
        work.wait(min(opts.timeout, _LONGEST) if seconds else None)
        return work

    # The same calls under other names, most of them from before PyTorch 2.13.
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    # ---- Messages ----

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        step = Step("send", {"x": sendable(single(tensors)), "dst": dstRank, "tag": tag})
        return self._runner.post(step, tensors)

    def recv(self, tensors: Tensors, srcRank: int | Wildcard, tag: int) -> Work:
        step = Step("recv", {"out": sendable(single(tensors)), "src": srcRank, "tag": tag})
        return self._runner.post(step, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY, tag)

    def start_coalescing(self, device_type: torch.device) -> None:
        self._runner.begin_coalesced_block()
        self._short.is_suspended = True

    def end_coalescing(self, device_type: torch.device) -> Work:
        self._short.is_suspended = False
        return self._runner.end_coalesced_block()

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

    def backend_for_device(self, device: torch.device) -> Any:
        return _compat.as_backend(self)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return bool(device.type == "cpu")

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP2 takes its communication buffers from this, and never resizes them."""
        return buffers.empty([size], dtype, device)

    @property
    def options(self) -> object:
        seconds = min(self._sequences.timeout, _LONGEST.total_seconds())
        return _compat.backend_options(NAME, timedelta(seconds=seconds))

    def set_timeout(self, timeout: timedelta) -> None:
        """Change the timeout of the calls that this rank starts from now on."""
        seconds = overloads.seconds_of(overloads.plain(None, timeout))
        if seconds is None:
            raise ValueError(f"a group's timeout must be positive, not {timeout}")
        self._sequences.set_timeout(seconds)

    def collective_count(self) -> int:
        return sum(sequence.count for sequence in self._sequences.all)

    def has_hooks(self) -> bool:
        """Those are NCCL's, which run when a work completes."""
        return False

    def enable_timing(self) -> None:
        """As on Gloo, this does nothing."""

    def shutdown(self) -> None:
        try:
            if sys.exception() is None:  # or the others may never make those calls
                self._sequences.drain()
        finally:
            self._close()

    def abort(self) -> None:
        self._sequences.abort()
        self._close()


def _close(
    sequences: Sequences, thread_pool: DaemonThreadPool, detector: DeadlockDetector | None
) -> None:
    if detector is not None:
        detector.stop()
    try:
        sequences.close()  # First, since it ends the calls for which the threads wait.
    finally:
        thread_pool.close()
