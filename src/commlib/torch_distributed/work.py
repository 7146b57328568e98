"""The handle that PyTorch gets for a call."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor

from commlib._core import Wildcard
from commlib.torch_distributed import profiling
from commlib.torch_distributed._compat import (
    is_called_by_reducer,
    is_profiling,
    never_compiled,
    with_private_aliases,
)
from commlib.torch_distributed.calls import PendingCall
from commlib.torch_distributed.futures import (
    Completer,
    Future,
    check_after_backward,
    is_too_late_to_check,
)


@never_compiled
@with_private_aliases
class Work(dist.Work):  # type: ignore[misc]
    """One call, or the several of a coalescing block. `source` is a receive's `src`."""

    nested_results: list[list[Tensor]] | None = None
    """What the future holds in place of `result()`, for a call that fills several lists."""

    def __init__(
        self,
        calls: Sequence[PendingCall],
        completer: Completer,
        *,
        is_collective: bool = True,
        source: int | Wildcard | None = None,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._completer = completer
        self._is_collective = is_collective
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch a timeout of zero means none.
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else math.inf)
        for call in self._calls:
            if is_profiling() and not call.is_complete:
                with profiling.event("wait", call.results):
                    call.wait(deadline, on_host=bool(timeout))
            else:
                call.wait(deadline, on_host=bool(timeout))
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        for call in self._calls:
            if call.done() and call.error:
                call.report()
                return call.error
        return None

    def result(self) -> list[Tensor]:
        return [tensor for call in self._calls for tensor in call.results]

    def get_future(self) -> Future:
        device = next((call.device for call in self._calls if call.device), None)
        future = Future(
            self.wait,
            self.nested_results or self.result(),
            device,
            is_collective=self._is_collective,
            is_on_current_stream=any(call.is_blocking for call in self._calls),
        )
        if self._is_collective and is_too_late_to_check():
            self._wait_on_host()
        # Ahead of DDP's own wait, which ignores Ctrl-C and loses the type of an error.
        is_for_gradients = self._is_collective and check_after_backward(
            self._wait_on_host if device else partial(self._completer.wait_after_backward, future)
        )
        # A call on a GPU is settled once it is launched, which is too soon to be worth a thread.
        if (is_for_gradients and device) or all(call.is_complete for call in self._calls):
            future.complete()  # DDP's join waits for a work, and then reads its future at once.
        elif is_for_gradients and is_called_by_reducer():
            self._completer.complete_after_backward(future)
        else:
            self._completer.complete_soon(future)
        return future

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("only the work of a receive has a source rank")
        if not isinstance(self._source, Wildcard):
            return self._source
        call = self._calls[0]
        if not call.done() or call.source is None:
            raise RuntimeError("the receive has taken no message yet: wait for its work first")
        return call.source

    def _wait_on_host(self) -> None:
        """An optimizer comes next, and would step with the NaN of an aborted reduction."""
        for call in self._calls:
            call.wait(on_host=True)
