"""The communicator: the compiled collectives, and the calls that are built on them."""

import atexit
import functools
import operator
import pickle
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from commlib import _core
from commlib._util import checks
from commlib.communicator.backends.dispatcher import COLLECTIVES, Dispatcher
from commlib.communicator.backends.interface import BackendConfig
from commlib.communicator.buffer_pool import pool
from commlib.communicator.guards import breaking_on_failure, rejecting_on_failure
from commlib.communicator.privacy import PrivateCalls
from commlib.communicator.tensors import Label, dtype_code, restore, torch_dtype_name
from commlib.errors import CommError
from commlib.settings import Settings

if TYPE_CHECKING:
    import torch

# No user's tensor has this shape, so an object is never matched with a tensor by mistake.
_OBJECT_AXES = (1,) * 9


class Communicator(_core.Communicator):
    """A group of ranks that exchange tensors. Get one from `commlib.init`, `split` or `shrink`.

    All ranks must make the same collectives in the same order. A tensor is a NumPy array or scalar,
    a Python number, a PyTorch, TensorFlow or JAX tensor, or any object with DLPack or the buffer
    protocol. A new result has the type of the input.

    `MismatchError` and `StillPendingError` leave the communicator usable, as does a bad argument.
    After any other `CommError`, only `shrink` and `close` work. A `with` block closes it.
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

    def __exit__(self, *_: object) -> None:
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
            color = None if color is None else _integer(color, "color")
            key = _integer(key, "key")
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
        shape = [_integer(extent, "each extent of shape") for extent in extents]
        if (name := torch_dtype_name(dtype)) is None:
            return self._empty(shape, dtype_code(dtype))
        is_bfloat16 = name == "bfloat16"  # which NumPy has only with ml_dtypes
        array = self._empty(shape, dtype_code("int16" if is_bfloat16 else name))
        return restore(array, is_bfloat16, Label.TORCH)

    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """Send a picklable object from the root to every rank.

        Args:
            obj: The object. It is ignored on the other ranks.
            root: The rank that sends.

        Returns:
            `obj` itself on the root, and a copy of it elsewhere.

        Raises:
            TypeError, ValueError: `obj` cannot be pickled, or `root` is not a rank.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            is_root = _integer(root, "root") == self.rank
            pickled = _pickle(obj) if is_root else b""
        # The first call raises ValueError for a root that is out of range.
        with breaking_on_failure(self, CommError, ValueError), PrivateCalls(self):
            length = self.broadcast(np.full(_OBJECT_AXES, len(pickled)), root=root).item()
            data = np.frombuffer(pickled, np.uint8) if is_root else np.empty(length, np.uint8)
            self.broadcast(data, root=root)
        return obj if is_root else pickle.loads(data.data)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Collect a picklable object from every rank.

        Args:
            obj: This rank's object.

        Returns:
            A copy of every rank's object, in rank order.

        Raises:
            TypeError: `obj` cannot be pickled.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            pickled = _pickle(obj)
        with breaking_on_failure(self, CommError), PrivateCalls(self):
            lengths = self.allgather(np.full(_OBJECT_AXES, len(pickled))).ravel()
            data = self.allgather(np.frombuffer(pickled, np.uint8))
        return [pickle.loads(part.data) for part in np.split(data, lengths.cumsum()[:-1])]

    def _set_timeout(self, timeout: float, /) -> None:
        """Change it in the core, and in the settings that external back ends get."""
        super()._set_timeout(timeout)
        self._dispatcher.config = replace(self._dispatcher.config, timeout=timeout)

    def _derive(self, handle: _core.Handle) -> Self:
        """Return the communicator of a group that comes from this one."""
        return type(self)(handle, self._dispatcher.config, self._zero_copy)

    def _dispatch(self, method: str, args: Any, kwargs: Any) -> Any:
        """The compiled methods call this for a tensor on a device that has no plugin."""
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


def _integer(value: SupportsIndex, name: str) -> int:
    """Accept what the compiled methods do. That includes a bool, as in `split(rank < 2)`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but is {number}")
    return number


def _pickle(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"obj cannot be pickled: {error}") from error


_open: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


def await_devices() -> None:
    """Wait for the GPU calls of every open communicator, and raise if any was ever aborted."""
    for communicator in list(_open):
        if not communicator._ignores_abort:
            communicator._await_device()


def ignore_past_aborts() -> None:
    """For a program that goes back to an earlier state, and may leave broken communicators open."""
    for communicator in list(_open):
        try:
            communicator._await_device()
        except CommError:
            communicator._ignores_abort = True


@atexit.register
def _close_all() -> None:
    # A rank that ends without closing would look as if it had crashed.
    communicators = list(_open)
    with ExitStack() as stack:  # which goes on if one of them raises
        stack.callback(_core.stop_log_forwarding)
        stack.callback(_await_callers, communicators)
        for communicator in communicators:
            stack.callback(communicator.close)


def _await_callers(communicators: list[Communicator]) -> None:
    # A daemon thread that came back from a call later would be killed inside C++ code.
    deadline = time.monotonic() + 1
    while any(each._callers for each in communicators) and time.monotonic() < deadline:
        time.sleep(0.001)
