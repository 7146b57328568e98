"""BytePS's `push_pull`, and the step of its asynchronous mode on each of Keras's back ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from commlib.keras.compression import Compression
from commlib.keras.rejection import rejects_on_failure
from commlib.keras.values import as_array, reduce_value
from commlib.training.device_ops import Tensor
from commlib.training.push_pull import PushPull
from commlib.training.servers.weights import SharedWeights


@rejects_on_failure("allreduce")
def push_pull(
    value: Any,
    name: str | None = None,
    average: bool = True,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Tensor:
    """Average or sum a value between steps, through the parameter servers if there are any.

    Args:
        value: This rank's tensor, array or number.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        average: True for the average, and False for the sum.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.

    Returns:
        The result, as a tensor of the back end.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    call = PushPull(name, average, priority, compression)
    return reduce_value(value, call.cast, call.submit)


@contextmanager
def pushing_step(shared: SharedWeights, variables: Sequence[Any]) -> Iterator[None]:
    """Add what the block does to `variables` to the servers' weights, and assign them those."""
    before = [keras.ops.copy(variable) for variable in variables]
    yield
    after = [keras.ops.convert_to_tensor(variable) for variable in variables]
    for variable, newest in zip(variables, _backend_add_step()(shared, before, after), strict=True):
        variable.assign(newest)


def _backend_add_step() -> Callable[
    [SharedWeights, Sequence[Tensor], Sequence[Tensor]], list[Tensor]
]:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from commlib.tensorflow import byteps as of_tensorflow

        return of_tensorflow.add_step
    if backend == "jax":
        from commlib.jax import byteps as of_jax

        return of_jax.add_step
    import torch

    def add_step(shared: SharedWeights, *both: Sequence[Tensor]) -> list[Tensor]:
        return shared.step(*([as_array(x) for x in tensors] for tensors in both))

    return torch.compiler.disable(add_step)  # type: ignore[no-any-return]
