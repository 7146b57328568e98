"""Calls that are under way, which any thread may bring to their end."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commlib import Request
from commlib.communicator import Communicator
from commlib.errors import StillPendingError
from commlib.torch_distributed.steps import Step


class Progress:
    """The steps of one call of PyTorch's. `results` are the tensors that they write."""

    def __init__(
        self, comm: Communicator, steps: Sequence[Step], results: list[Tensor], *, blocking: bool
    ) -> None:
        self.results = results
        self.error: BaseException | None = None
        self.is_reported = self.has_timed_out = False
        self.on_report: Callable[[Progress], None] | None = None
        # The calls whose results must be in place first, since this one may overwrite them.
        self.earlier: Callable[[Progress], list[Progress]] = lambda _: []
        self._lock = threading.Lock()
        self._pending: deque[tuple[Step, Request[Any]]] = deque()
        self._cuda = _CudaOrder.of(steps)
        # A rank that fails in one of several steps may not take its turn in the others, which
        # would then pair with its next calls.
        self._closed_by_an_error = comm if len(steps) > 1 else None
        try:
            for step in steps:
                if self._pending:
                    comm._require_last()  # which may fail long before anybody waits for it
                if blocking:
                    self._finish(step, getattr(comm, step.call)(**step.arguments))
                else:
                    self._pending.append((step, getattr(comm, f"i{step.call}")(**step.arguments)))
        except BaseException as error:
            self._fail(error)
            raise
        if self._cuda and not self._pending:
            self._cuda.mark_end()

    @property
    def device(self) -> torch.device | None:
        """The GPU, if the call runs on one."""
        return self._cuda.device if self._cuda else None

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left for the host to do."""
        return not self._pending

    def done(self) -> bool:
        if not all(request.done() for _, request in tuple(self._pending)):
            return False
        try:
            self._advance(0)
        except StillPendingError:
            return False
        return self.error is not None or self._cuda is None or self._cuda.has_ended()

    def wait(self, seconds: float = math.inf) -> None:
        """On a GPU, it is the current stream that waits for the data."""
        try:
            self._advance(seconds)
        except StillPendingError:
            self.has_timed_out = True
            raise
        self.report()
        if self.error is not None:
            raise self.error
        if self._cuda:
            self._cuda.follow_end()

    def settle(self) -> None:
        """Put the results in place, and keep any error for `wait`."""
        self._advance(math.inf)

    def report(self) -> None:
        """Note that the program has been given the outcome."""
        self.is_reported = True
        if self.on_report is not None:
            self.on_report(self)

    def _advance(self, seconds: float) -> None:
        if self.is_settled:  # though a waiter may yet hold the lock
            return
        deadline = time.monotonic() + seconds
        for call in (*self.earlier(self), self):
            if not call.is_settled:
                call._finish_steps(deadline)

    def _finish_steps(self, deadline: float) -> None:
        seconds = max(0, deadline - time.monotonic())
        if not self._lock.acquire(timeout=-1 if seconds == math.inf else seconds):
            raise StillPendingError(f"the call is not done after {seconds:.3g} s, and goes on")
        try:
            while self._pending:
                step, request = self._pending[0]
                left = None if seconds == math.inf else max(0, deadline - time.monotonic())
                try:
                    self._finish(step, request.wait(left))
                except StillPendingError:
                    raise
                except Exception as error:
                    self._fail(error)
                    return
                if self._cuda:
                    self._cuda.mark_end(step)
                self._pending.popleft()
        finally:
            self._lock.release()

    def _fail(self, error: BaseException) -> None:
        if self._closed_by_an_error is not None:
            self._closed_by_an_error.close()
            error.add_note("This was one of several collectives in a call, so the group is closed.")
        self.error = error
        self._pending.clear()

    def _finish(self, step: Step, result: Tensor) -> None:
        if step.finish is not None:
            # The waiter may be in another mode than the caller was.
            inference = any(tensor.is_inference() for tensor in self.results)
            with torch.inference_mode(inference), torch.no_grad():
                step.finish(result)


class _CudaOrder:
    """Lets any stream wait for a call, whichever stream finished it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._origin = torch.cuda.current_stream(device)
        self._end = torch.cuda.Event()

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "_CudaOrder | None":
        tensors = (tensor for step in steps for tensor in _tensors(step))
        return next((cls(tensor.device) for tensor in tensors if tensor.is_cuda), None)

    def mark_end(self, step: Step | None = None) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._end)  # Another stream may have finished the step before.
        self._end.record(stream)
        if step is not None and stream != self._origin:
            # Or the allocator may give a freed tensor to the caller's stream, which has not waited.
            for tensor in _tensors(step):
                tensor.record_stream(stream)

    def follow_end(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self._end)

    def has_ended(self) -> bool:
        return bool(self._end.query())


def _tensors(step: Step) -> list[Tensor]:
    return [value for value in step.arguments.values() if isinstance(value, Tensor)]
