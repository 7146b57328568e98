"""Running code when a backward pass ends, before `backward()` returns."""

import weakref
from typing import Protocol

from commlib.torch import _compat
from commlib.torch._compat import current_pass, not_traced


class Listener(Protocol):
    @property
    def order(self) -> tuple[bool, bool, int]:
        """The sort key that has all ranks reduce in one order. It is read after `end_pass`."""

    def end_pass(self) -> None: ...

    def try_to_reduce(self) -> bool:
        """Reduce, or return False to postpone that because another rank waits for this one."""


class _EndOfPass:
    def __init__(self) -> None:
        self.listeners: set[Listener] = set()

    @not_traced
    def __call__(self) -> None:
        # Reentrant checkpointing runs a backward pass within a node of the outer pass.
        if (node := _compat.current_autograd_node()) is not None:
            node.register_hook(self._defer_to_outer_pass)
            return
        for listener in self.listeners:
            listener.end_pass()
        waiting = sorted(self.listeners, key=lambda listener: listener.order)
        # What another rank was waiting for may be the reduction of a later listener.
        while waiting and (left := [x for x in waiting if not x.try_to_reduce()]) != waiting:
            waiting = left

    def _defer_to_outer_pass(self, *_: object) -> None:
        while self.listeners:
            call_at_end(self.listeners.pop())


# Only autograd holds them, so a pass that fails leaves nothing behind.
_callbacks: weakref.WeakValueDictionary[int, _EndOfPass] = weakref.WeakValueDictionary()


def call_at_end(listener: Listener) -> None:
    """Notify `listener` once, when the running backward pass ends."""
    number = current_pass()
    if (callback := _callbacks.get(number)) is None:
        callback = _callbacks[number] = _EndOfPass()
        _compat.queue_after_pass(callback)
    callback.listeners.add(listener)
