"""One call, from its submission to its result."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from commlib.communicator import Communicator
from commlib.training.device_ops import HOST, DeviceOps, Tensor
from commlib.training.signatures import Signature

T = TypeVar("T")

_WITH_NAN = ("float", "bfloat", "complex")


class Executor(Protocol):
    def run_until_done(self, operation: "Operation[Any]") -> None: ...
    def wake(self) -> None: ...
    def await_device(self) -> None: ...


class Operation(Generic[T]):
    """A submitted call. Follow its submission with `wait` or `in_background`."""

    __slots__ = (
        "_body", "_device_ops", "_event", "_executor", "_result", "_tensors",
        "done", "error", "signature", "submitted", "warned",
    )  # fmt: skip

    def __init__(
        self,
        executor: Executor,
        signature: Signature,
        body: Callable[[Communicator], T],
        device_ops: DeviceOps,
        tensors: Sequence[Tensor],
    ) -> None:
        self.signature = signature
        self.submitted = time.monotonic()
        self.done = False
        self.warned: tuple[list[int], ...] = ()  # the missing ranks of each stall warning
        self.error: BaseException | None = None
        self._executor, self._device_ops, self._tensors = executor, device_ops, tensors
        self._body: Callable[[Communicator], T] | None = body
        self._event = device_ops.record_event()

    def in_background(self) -> Self:
        """Let it run while the caller computes."""
        self._executor.wake()
        return self

    def wait(self) -> T:
        """Return the result. For floats on a GPU, only the current stream waits for the data."""
        if not self.done:
            self._executor.run_until_done(self)
        if self.error:
            raise self.error
        if self._device_ops is not HOST:
            # An abort leaves NaN in floats, but any other dtype would pass for a good result.
            if not all(dtype.startswith(_WITH_NAN) for _, dtype, _ in self.signature.specs):
                self._executor.await_device()
            result = self._result
            self._device_ops.wait_event(
                self._event, result if isinstance(result, list) else [result]
            )
        return self._result

    # The executor calls the rest.

    def run(self, comm: Communicator) -> None:
        assert self._body is not None
        if self._device_ops is HOST:
            self._result: T = self._body(comm)
        else:
            with self._device_ops.side_stream(self._event, self._tensors):
                self._result = self._body(comm)
                self._event = self._device_ops.record_event()

    def resolve(self, result: T) -> None:
        self._result = result

    def finish(self, error: BaseException | None) -> None:
        self.error, self._body, self._tensors = error, None, ()
        self.done = True
