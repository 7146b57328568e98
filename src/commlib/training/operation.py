"""One call, from its submission to its result."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from commlib.communicator import Communicator
from commlib.training.signatures import Signature
from commlib.training.spaces import HOST, Space, Tensor

T = TypeVar("T")

_WITH_NAN = ("float", "bfloat", "complex")


class Runner(Protocol):
    def run_until_done(self, operation: "Operation[Any]") -> None: ...
    def wake(self) -> None: ...
    def await_device(self) -> None: ...


class Operation(Generic[T]):
    """It is queued when it is made. Follow that with `wait` or `in_background`."""

    __slots__ = (
        "_body", "_mark", "_result", "_runner", "_space", "_tensors",
        "done", "error", "signature", "submitted", "warned",
    )  # fmt: skip

    def __init__(
        self,
        runner: Runner,
        signature: Signature,
        body: Callable[[Communicator], T],
        space: Space,
        tensors: Sequence[Tensor],
    ) -> None:
        self.signature = signature
        self.submitted = time.monotonic()
        self.done = False
        self.warned: tuple[list[int], ...] = ()  # the missing ranks of each stall warning
        self.error: BaseException | None = None
        self._runner, self._space, self._tensors = runner, space, tensors
        self._body: Callable[[Communicator], T] | None = body
        self._mark = space.mark()

    def in_background(self) -> Self:
        """Have it advance while the caller computes."""
        self._runner.wake()
        return self

    def wait(self) -> T:
        """Return the result. On a GPU floats may be on their way, ahead of the current stream."""
        if not self.done:
            self._runner.run_until_done(self)
        if self.error:
            raise self.error
        if self._space is not HOST:
            # An abort leaves NaN in floats, but any other dtype would pass for a good result.
            if not all(dtype.startswith(_WITH_NAN) for _, dtype, _ in self.signature.specs):
                self._runner.await_device()
            result = self._result
            self._space.follow(self._mark, result if isinstance(result, list) else [result])
        return self._result

    # The rest is the runner's.

    def run(self, comm: Communicator) -> None:
        assert self._body is not None
        if self._space is HOST:
            self._result: T = self._body(comm)
        else:
            with self._space.working(self._mark, self._tensors):
                self._result = self._body(comm)
                self._mark = self._space.mark()

    def resolve(self, result: T) -> None:
        self._result = result

    def finish(self, error: BaseException | None) -> None:
        self.error, self._body, self._tensors = error, None, ()
        self.done = True
