"""Events for `torch.profiler`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from commlib.torch_distributed import _compat

_NO_EVENT = nullcontext()


def event(name: str, tensors: Any = ()) -> AbstractContextManager[object]:
    """Return an event whose inputs are `tensors`, which may be nested in lists."""
    if not _compat.is_profiling():
        return _NO_EVENT
    return _compat.recording(f"commlib:{name}", _flattened(tensors))


def _flattened(tensors: Any) -> Iterator[Tensor]:
    if isinstance(tensors, Tensor):
        yield tensors
    elif isinstance(tensors, list | tuple):
        for each in tensors:
            yield from _flattened(each)
