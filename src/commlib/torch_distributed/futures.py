"""Futures whose errors stay commlib's, even inside DDP's backward pass.

The callbacks of a DDP hook may start collectives, as PowerSGD's do. They run on another thread,
where those would race with the next bucket's, and come in a different order on each rank. So the
callbacks that a thread adds during a backward pass are *ordered*: the thread goes on computing,
but lets them end before it communicates again, or adds a callback to another future.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from commlib.torch_distributed import _compat
from commlib.torch_distributed._compat import in_backward, set_unwrap_function
from commlib.training.thread_pool import DaemonThreadPool

# By thread, the future whose ordered callbacks may not have ended.
unfinished: dict[int, "Future"] = {}


class _Thread(threading.local):
    publishing: tuple["Future", ...] = ()  # the futures whose callbacks it is running


_thread = _Thread()


def finish_ordered_callbacks() -> None:
    """Wait for those that this thread has added, unless it is running them."""
    if not unfinished or _ordering_future():
        return
    if future := unfinished.pop(threading.get_ident(), None):
        future._finish_callbacks()


def check_after_backward(check: Callable[[], object]) -> bool:
    """Have `check` run at the end of the backward pass, and return whether there is one."""
    if future := _ordering_future():
        future._checks.append(check)
    elif in_backward():
        _compat.after_backward(check)
    else:
        return False
    return True


def is_too_late_to_check() -> bool:
    """In a static graph's first step, DDP reduces and waits before such a check could run."""
    return not _thread.publishing and _compat.is_ending_backward()


def _ordering_future() -> "Future | None":
    """Return the future whose ordered callbacks this thread is running."""
    for future in _thread.publishing:
        if future._is_ordered:
            return future
    return None


@_compat.never_compiled
class Future(torch.futures.Future):  # type: ignore[misc]
    """Holds `results` once `wait_for_call` has returned.

    With `is_on_current_stream`, that stream has waited for the call already, and no other can.
    """

    def __init__(
        self,
        wait_for_call: Callable[[], object],
        results: list[Tensor] | list[list[Tensor]],
        device: torch.device | None,
        *,
        is_collective: bool,
        is_on_current_stream: bool,
    ) -> None:
        super().__init__(devices=[device] if device else None)
        self._wait_for_call = wait_for_call
        self._results = results
        self._device = device
        self._is_collective = is_collective
        self._is_on_current_stream = is_on_current_stream
        self._publishing = threading.Lock()
        self._error: Exception | None = None
        self._is_ordered = False
        self._checks: list[Callable[[], object]] = []  # of the calls that its callbacks have made

    def complete(self) -> None:
        """Wait for the call, and publish its outcome unless another thread does."""
        if self._device is None:
            self._complete()
            return
        # The device first, or leaving the stream would make a context on this thread's device.
        with torch.cuda.device(self._device):
            # No stream of the program's may wait for the call before it asks to.
            side = None if self._is_on_current_stream else _side_stream(self._device)
            with torch.cuda.stream(side):
                self._complete()

    def complete_on_own_thread(self) -> None:
        """The device of a new thread is 0, where even freeing a future would make a context."""
        if self._device is not None:
            torch.cuda.set_device(self._device)
        self.complete()

    def wait(self) -> Any:
        # PyTorch's own wait misses Ctrl-C, and an abort that came after the launch.
        if self.done():
            self._complete()
        else:
            self.complete()
        if self._error is not None:
            raise self._error
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._before_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._before_callback()
        super().add_done_callback(callback)

    def _before_callback(self) -> None:
        if not self._is_collective:
            return
        if _ordering_future() or _compat.in_ddp_join():
            if not self.done():
                self.complete()  # so that the callback runs at once, on this thread
        elif in_backward() and unfinished.get(thread := threading.get_ident()) is not self:
            finish_ordered_callbacks()
            if not self.done():
                self._is_ordered, unfinished[thread] = True, self
                _compat.after_backward(functools.partial(self._check_callbacks, thread))

    def _finish_callbacks(self) -> None:
        if not self.done():
            self.complete()
        with self._publishing:
            pass

    def _check_callbacks(self, thread: int) -> None:
        if unfinished.get(thread) is self:
            del unfinished[thread]
        self._finish_callbacks()
        for check in self._checks:
            check()

    def _complete(self) -> None:
        outcome: object = self._results
        try:
            self._wait_for_call()
        except Exception as error:
            self._error, outcome = error, _Failure(error)
        if self.done():  # Callbacks come here, while their publisher holds the lock.
            return
        with self._publishing:
            if not self.done():
                if isinstance(outcome, _Failure):
                    set_unwrap_function(self, _Failure.raise_error)
                outer = _thread.publishing
                try:
                    _thread.publishing = (*outer, self)
                    self.set_result(outcome)
                finally:
                    _thread.publishing = outer


class Completer:
    """Completes a group's futures, for those who wait for them in C++ or through a callback."""

    def __init__(self) -> None:
        self.thread_pool = DaemonThreadPool()
        self._deferred: deque[Future] = deque()

    def complete_soon(self, future: Future) -> None:
        self.thread_pool.submit(future.complete_on_own_thread)

    def complete_after_backward(self, future: Future) -> None:
        """This saves waking a thread, which takes longer than a small bucket's reduction."""
        self._deferred.append(future)

    def wait_after_backward(self, future: Future) -> None:
        # DDP may end in a nested pass, such as a checkpoint's, and need the outer one's futures.
        with suppress(IndexError):
            while True:
                self._deferred.popleft().complete()
        future.wait()


class _Failure:
    """The value of a future that failed.

    `set_exception` only stores the exception as the value. DDP's C++ code pickles a value to
    find its tensors, and crashes if it finds none, so this one raises when it is pickled.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def raise_error(self) -> NoReturn:
        raise self._error

    __reduce__ = raise_error


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
