"""The communicator: the compiled collectives, and the calls that are built on them."""

import atexit
import functools
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from commlib import _core
from commlib._util import checks, cleanup
from commlib.communicator.backends.dispatcher import COLLECTIVES, Dispatcher
from commlib.communicator.backends.interface import BackendConfig
from commlib.communicator.buffer_pool import pool
from commlib.communicator.dtypes import code_of, torch_dtype_name
from commlib.communicator.guards import rejecting_on_failure
from commlib.communicator.messages import sendrecv_as_batch
from commlib.communicator.objects import ObjectCollectives
from commlib.communicator.tensors import Label, restore
from commlib.errors import CommError
from commlib.settings import Settings

if TYPE_CHECKING:
    import torch


class Communicator(ObjectCollectives):
    """A group of ranks that exchange tensors. Get one from `commlib.init`, `split` or `shrink`.

    All ranks must make the same collectives in the same order. A tensor is a NumPy array or scalar,
    a Python number, a PyTorch, TensorFlow or JAX tensor, or any object with DLPack or the buffer
    protocol. A new result has the type of the input.

    `MismatchError`, `StillPendingError` and `CancelledError` leave the communicator usable, as does
    a bad argument. After any other `CommError`, only `shrink` and `close` work. A `with` block
    closes it.
    """

    def __init__(
        self, handle: _core.Handle, config: BackendConfig | None = None, zero_copy: bool = True
    ) -> None:
        super().__init__(handle)
        self._dispatcher = Dispatcher(config or BackendConfig())
        # Set once the program relies on no result of an aborted call: see `await_devices`.
        self._ignores_abort = False
        self._zero_copy = zero_copy
        _open.add(self)
        if zero_copy and self.local_size > 1 and "shm" in self.transport:
            pool.attach(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_success = isinstance(error, SystemExit) and not error.code
        if error is not None and not is_success and not isinstance(error, GeneratorExit):
            self._note_failure()
        self.close()

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size} over {self.transport}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot leave its process: each rank calls commlib.init()")

    @property
    def backend(self) -> str:
        """The `backend` setting: which library runs the collectives on CPU tensors."""
        return self._dispatcher.config.backend

    def close(self) -> None:
        """Leave the group. Requests that are not done fail. Closing again does nothing.

        Raises:
            CommError: Calls on a GPU were aborted, and no earlier call has reported it.
        """
        self._ignores_abort = True
        try:
            super().close()
        finally:
            pool.detach(self)
            self._dispatcher.close()

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Divide the ranks into groups. This is a collective.

        Args:
            color: Ranks that pass the same color form one group. None joins no group.
            key: Orders the ranks of a group. Ties are broken by the rank in this communicator.

        Returns:
            This rank's group, which may outlive this communicator; None if `color` is None.

        Raises:
            TypeError, ValueError: `color` or `key` is not a 64-bit integer.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            color = None if color is None else checks.index("color", color)
            key = checks.index("key", key)
        handle = self._split(color, key)
        return None if handle is None else self._derive(handle)

    def shrink(self) -> "Communicator":
        """Close this communicator, and continue with the surviving ranks.

        Every surviving rank must call `shrink` or `close`, usually after a `PeerLostError`.

        Returns:
            A communicator of the survivors, in their old order. If another rank fails meanwhile,
            it may be broken from the start, and can be shrunk again.

        Raises:
            ExcludedError: The other ranks continue without this one.
            CommTimeoutError: A living rank called neither `shrink` nor `close` in time.
            CommError: The communicator is closed.
        """
        self._ignores_abort = True
        try:
            return self._derive(self._shrink())
        finally:
            pool.detach(self)
            self._dispatcher.close()

    def set_streams(self, streams: int) -> None:
        """Change the `streams` setting for later collectives. This is a collective.

        Args:
            streams: How many TCP connections carry a large message to one peer, from 1 to 16.

        Raises:
            TypeError, ValueError: `streams` is not such a number.
            CommError: The ranks passed different numbers, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            count = checks.integer("streams", streams, 1, 16)
        self._set_streams(count)

    @overload
    def empty(self, shape: int | Iterable[int], dtype: DTypeLike = ...) -> NDArray[Any]: ...

    @overload
    def empty(self, shape: int | Iterable[int], dtype: "torch.dtype") -> "torch.Tensor": ...

    def empty(self, shape: int | Iterable[int], dtype: Any = np.float64) -> Any:
        """Allocate a tensor of zeros that the host's other ranks read and write directly.

        This is not a collective. Any contiguous part of the tensor needs no staging copy, in any
        call on any communicator of this process. Allocating is slow, so use the tensor many times.

        Args:
            shape: The tensor's shape.
            dtype: A dtype of NumPy's or of PyTorch's.

        Returns:
            A NumPy array, or a CPU tensor for a dtype of PyTorch's. Neither can be resized.

        Raises:
            TypeError, ValueError: The shape or dtype is invalid, or too large for this host.
        """
        extents = shape if isinstance(shape, Iterable) else [shape]
        shape = [checks.index("each extent of shape", extent) for extent in extents]
        if (name := torch_dtype_name(dtype)) is None:
            return self._empty(shape, code_of(dtype, "the array"))
        is_bfloat16 = name == "bfloat16"  # which NumPy has only with ml_dtypes
        array = self._empty(shape, code_of("int16" if is_bfloat16 else name, "the tensor"))
        return restore(array, is_bfloat16, Label.TORCH)

    def _set_timeout(self, timeout: float, /) -> None:
        """Change it in the core, and in the settings that external back ends get."""
        super()._set_timeout(timeout)
        self._dispatcher.config = replace(self._dispatcher.config, timeout=timeout)

    def _derive(self, handle: _core.Handle) -> Self:
        """Return the communicator of a group that comes from this one."""
        return type(self)(handle, self._dispatcher.config, self._zero_copy)

    def _dispatch(self, method: str, args: Any, kwargs: Any) -> Any:
        """The compiled methods call this for a tensor on a device that they cannot serve."""
        if method == "sendrecv":
            return sendrecv_as_batch(self, *args, **kwargs)
        return self._dispatcher.call(self, method, args, kwargs)


class DispatchingCommunicator(Communicator):
    """Routes every collective through the dispatcher, which costs some Python on each call."""


def _dispatching(method: str) -> Any:
    @functools.wraps(getattr(_core.Communicator, method))
    def call(self: Communicator, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(method, args, kwargs)

    return call


for _method in (*COLLECTIVES, *(f"i{name}" for name in COLLECTIVES)):
    setattr(DispatchingCommunicator, _method, _dispatching(_method))


def subgroup(
    parent: Communicator,
    ranks: Sequence[int],
    name: str,
    settings: Settings,
    global_ranks: Sequence[int] | None = None,
) -> Communicator:
    """Make a group of some of `parent`'s ranks. Only they call this, and `parent` may be broken.

    Its errors and warnings give `name`, and call the ranks `global_ranks`, or else `ranks`. It
    takes its timeout and its stall warning from `settings`, and all else from `parent`.
    """
    shown = ranks if global_ranks is None else global_ranks
    handle = parent._subgroup(ranks, name, shown, settings.timeout, settings.stall_warning)
    config = replace(parent._dispatcher.config, timeout=settings.timeout)
    return type(parent)(handle, config, parent._zero_copy)


_open: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


def all_communicators() -> list[Communicator]:
    """Return those of this process that still exist. Some may be closed."""
    return list(_open)


def await_devices() -> None:
    """Wait for the GPU calls of every open communicator, and raise if any was ever aborted."""
    for communicator in all_communicators():
        if not communicator._ignores_abort:
            communicator._await_device()


def ignore_past_aborts() -> None:
    """For a program that goes back to an earlier state, and may leave broken communicators open."""
    for communicator in all_communicators():
        try:
            communicator._await_device()
        except CommError:
            communicator._ignores_abort = True


@atexit.register
def _close_all() -> None:
    # A rank that ends without closing would look as if it had crashed.
    communicators = all_communicators()
    with ExitStack() as stack:  # which goes on if one of them raises
        stack.callback(_core.stop_log_forwarding)
        stack.callback(_await_callers, communicators)
        for communicator in communicators:
            if cleanup.has_uncaught_exception():
                communicator._note_failure()
            stack.callback(communicator.close)


def _await_callers(communicators: list[Communicator]) -> None:
    # A daemon thread that came back from a call later would be killed inside C++ code.
    deadline = time.monotonic() + 1
    while any(each._callers for each in communicators) and time.monotonic() < deadline:
        time.sleep(0.001)
