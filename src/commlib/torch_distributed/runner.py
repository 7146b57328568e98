"""Starting a group's calls, each in its sequence."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from commlib.communicator.guards import rejecting_on_failure
from commlib.errors import StillPendingError
from commlib.torch_distributed import _compat, backlog, overloads, profiling
from commlib.torch_distributed.batches import P2PBatches
from commlib.torch_distributed.calls import PendingCall, seconds_left
from commlib.torch_distributed.futures import Completer, finish_ordered_callbacks
from commlib.torch_distributed.pickles import PickleGuard
from commlib.torch_distributed.sequences import CallSequence, Sequences
from commlib.torch_distributed.steps import Step
from commlib.torch_distributed.tensors import gpu_of, listed
from commlib.torch_distributed.work import Work

NAME = "commlib"

Tensors = Sequence[Tensor]


class CallRunner:
    """A `plan` returns a call's steps, or raises for a bad argument. `name` is for the profiler."""

    def __init__(self, sequences: Sequences, devices: list[str]) -> None:
        self._sequences, self._devices = sequences, devices
        self._coalesced: list[PendingCall] | None = None
        self._batches = P2PBatches()
        self._pickles = PickleGuard(sequences.cpu.comm)
        self.completer = Completer()

    def each(
        self, name: str, plan: Callable[..., list[Step]], opts: Any, outs: Tensors, *more: Tensors
    ) -> Work:
        """Run `plan` for each of `outs`, with the tensors at the same place in `more`."""
        groups = zip(outs, *more, strict=True)
        return self.run(
            name, lambda: [step for each in groups for step in plan(*each)], opts, outs, *more[:1]
        )

    def run(
        self,
        name: str,
        plan: Callable[[], list[Step]],
        opts: Any,
        results: Tensors,
        inputs: Tensors = (),
    ) -> Work:
        """A call with no `inputs` is known by its `results`."""
        finish_ordered_callbacks()
        device = gpu_of(inputs or results)
        sequence = self._sequences.cpu if device is None else self._sequences.cuda
        guard = self._pickles.around(sequence.comm, inputs or results, device is not None)
        with profiling.event(name, inputs or results), guard:
            return self._run_in(sequence, device, plan, opts, results)

    def barrier(self, opts: Any, *, names_a_gpu: bool) -> Work:
        finish_ordered_callbacks()
        sequences = self._sequences
        earlier = [call for sequence in sequences.all for call in sequence.backlog.calls()]

        def wait(deadline: float) -> None:
            backlog.complete(earlier, deadline)
            sequences.cuda.comm._await_device(seconds_left(deadline))

        step = Step("barrier", {}, wait=wait if earlier or sequences.has_used_gpu else None)
        return self._run_in(sequences.for_barrier(names_a_gpu), None, lambda: [step], opts, [])

    def post(self, step: Step, tensors: Tensors) -> Work:
        """Start a message."""
        finish_ordered_callbacks()
        sequence, device = self._sequences.cuda, gpu_of(tensors)
        if len(self._devices) == 1:
            self._check_device(device)
        tag = step.arguments["tag"]
        guard = self._pickles.around(sequence.comm, listed(tensors), device is not None, tag)
        with profiling.event(step.call, tensors), guard:
            if device is not None and self._coalesced is None:
                with self._batches.posting(sequence.comm):
                    call = PendingCall(sequence, [step], list(tensors), device)
            else:
                # As on Gloo, an `irecv` or `isend` may stay posted for as long as nobody waits.
                is_timed = device is not None or _compat.in_blocking(step.call)
                timeout = None if is_timed else math.inf
                call = PendingCall(sequence, [step], list(tensors), device, timeout=timeout)
        if self._coalesced is not None:
            self._coalesced.append(call)
        return Work([call], self.completer, is_collective=False, source=step.arguments.get("src"))

    def begin_coalesced_block(self) -> None:
        if self._coalesced is None:  # unless an exception has kept the last block from ending
            self._sequences.cuda.comm._start_batch()
        self._coalesced = []

    def end_coalesced_block(self) -> Work:
        calls, self._coalesced = self._coalesced or [], None
        self._sequences.cuda.comm._end_batch()
        return Work(calls, self.completer, is_collective=False)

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
                sequence,
                planned,
                list(results),
                device,
                number=number,
                blocking=blocking,
                timeout=overloads.seconds_of(opts),
            )
        finally:
            sequence.awaited.pop(thread, None)
        sequence.backlog.add(call)
        if self._coalesced is not None:
            self._coalesced.append(call)
        return Work([call], self.completer)

    def _check_device(self, gpu: torch.device | None) -> None:
        if (kind := "cpu" if gpu is None else "cuda") not in self._devices:
            raise TypeError(
                f"the group's back end is '{self._devices[0]}:{NAME}', so it takes no {kind} "
                f"tensor: pass {NAME!r} for a group that takes both kinds"
            )
