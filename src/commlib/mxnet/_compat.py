"""Every use of MXNet's private names."""

import ctypes
from collections.abc import Callable
from typing import Any

from commlib._util.compat import PrivateNames
from commlib.mxnet.framework import mx

_private = PrivateNames("mxnet", "1.9")


def address_when_ready(tensor: Any, writable: bool) -> int:
    """Wait until MXNet's engine is done with an array, and return the address of its data."""
    library, check, address = _private.get(mx.base, "_LIB"), mx.base.check_call, ctypes.c_void_p()
    wait = library.MXNDArrayWaitToWrite if writable else library.MXNDArrayWaitToRead
    check(wait(tensor.handle))
    # This also takes the array out of any blocked layout that oneDNN has given it.
    check(library.MXNDArrayGetData(tensor.handle, ctypes.byref(address)))
    return address.value or 0


def call_when_initialized(param: Any, callback: Callable[[], object]) -> None:
    """Gluon has no hook for this, so the method that makes the data is wrapped for one call."""

    def initialize(*args: Any, **kwargs: Any) -> None:
        del param._init_impl
        param._init_impl(*args, **kwargs)
        callback()

    _private.set(param, "_init_impl", initialize)


class HookedTrainer(mx.gluon.Trainer):  # type: ignore[misc]
    """A Trainer with no key-value store, whose subclass has `_reduce` and `_around_update`."""

    def __init__(self, params: Any, optimizer: Any, optimizer_params: Any) -> None:
        # If Trainer no longer called these, the ranks would silently train alone.
        for name in "_allreduce_grads", "_update":
            _private.get(mx.gluon.Trainer, name)
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        self._parameters = _private.get(self, "_params")

    def _allreduce_grads(self) -> None:
        self._reduce()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        with self._around_update():
            super()._update(ignore_stale_grad)
