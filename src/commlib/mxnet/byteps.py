"""BytePS's `push_pull`, its `compression_params`, and the step of its asynchronous mode."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from commlib.mxnet.arrays import Array, HostViews, copy_like
from commlib.mxnet.compression import CompressedViews, Compression
from commlib.training import byteps
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.push_pull import PushPull
from commlib.training.rejection import rejects_on_failure
from commlib.training.servers.weights import SharedWeights

byteps_declare_tensor = byteps.declare


@rejects_on_failure("allreduce")
def push_pull(
    tensor: Array,
    average: bool = True,
    name: str | None = None,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Average or sum a tensor over the ranks, through the parameter servers if there are any.

    Args:
        tensor: This rank's dense NDArray.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        A new array.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    copy = copy_like(tensor, *HostViews([tensor]).arrays)
    return push_pull_inplace(copy, average, name, priority, compression, process_set)


@rejects_on_failure("allreduce")
def push_pull_inplace(
    tensor: Array,
    average: bool = True,
    name: str | None = None,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """Do `push_pull` in place.

    Args:
        tensor: This rank's dense NDArray.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        `tensor`, which now holds the result.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    call = PushPull(name, average, priority, compression, process_set)
    views = CompressedViews(call.cast, [tensor])
    call.submit(views.arrays, views.arrays).wait()
    views.write_back()
    return tensor


def byteps_push_pull(
    tensor: Array,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
) -> None:
    """Do `push_pull_inplace`, with BytePS's signature.

    Args:
        tensor: This rank's dense NDArray.
        version: Has no effect.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        is_average: True for the average, and False for the sum.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    push_pull_inplace(tensor, is_average, name, priority)


def read_compression(
    compression_params: Mapping[str, Any], optimizer_params: Mapping[str, Any] | None
) -> tuple[Any, dict[str, Any] | None]:
    """Return the compression, and the optimizer's parameters less a momentum that it takes over."""
    if not isinstance(compression_params, Mapping):
        raise TypeError(f"compression_params must be a dict, not {compression_params!r}")
    rest = dict(optimizer_params or {})
    compressor = byteps.compressor_from(compression_params, rest.get("momentum"))
    if compressor and compression_params.get("momentum"):
        del rest["momentum"]
    cast = Compression.fp16 if compression_params.get("fp16") else Compression.none
    return compressor or cast, rest or None


@contextmanager
def pushing_step(shared: SharedWeights, tensors: Sequence[Array]) -> Iterator[None]:
    """Add what the block does to `tensors` to the servers' weights, and store those in them."""
    before = [array.copy() for array in HostViews(tensors).arrays]
    yield
    views = HostViews(tensors, writable=True)
    for array, newest in zip(views.arrays, shared.step(before, views.arrays), strict=True):
        array[...] = newest
    views.write_back()
