"""Every use of PyTorch's private names by this adapter."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from commlib._util.compat import PrivateNames

F = TypeVar("F", bound=Callable[..., Any])

_private = PrivateNames("torch", "2.5 to 2.14")

# These run for each gradient, so they are PyTorch's own functions with no wrapper.
# A number for the backward pass that is running on this thread. A nested one has its own.
current_pass: Callable[[], int] = _private.resolve_or_stub("torch._C:_current_graph_task_id")
# How often a tensor has been changed in place.
version_of: Callable[[torch.Tensor], int] = _private.resolve_or_stub(
    "torch:Tensor._version.__get__"
)
storage_address = _private.resolve_or_stub("torch:UntypedStorage._cdata.__get__")
# The parts of a sparse tensor. The public methods refuse one that is not coalesced.
sparse_indices = _private.resolve_or_stub("torch:Tensor._indices")
sparse_values = _private.resolve_or_stub("torch:Tensor._values")
tree_leaves = _private.resolve_or_stub("torch.utils._pytree:tree_leaves")

# Keeps `torch.compile` out of a function. The public decorator imports Dynamo at once, which takes
# seconds, and the private one only when the function is first called.
not_traced: Callable[[F], F] = getattr(torch, "_disable_dynamo", torch.compiler.disable)


def _read_refcount(address: int) -> int:
    """In the releases that need this, the count follows the pointer to the virtual functions."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


# How many tensors view the storage at an address. Older releases have it only with CUDA.
use_count: Callable[[int], int] = (
    _read_refcount
    if torch.__version__ < "2.10" and not hasattr(torch._C, "_storage_Use_Count")
    else _private.resolve_or_stub("torch._C:_storage_Use_Count")
)


def current_autograd_node() -> Any:
    return _private.get(torch._C, "_current_autograd_node")()


def queue_after_pass(callback: Callable[[], None]) -> None:
    """Have autograd call it when the running backward pass ends."""
    _private.get(torch.autograd.Variable, "_execution_engine").queue_callback(callback)


def accelerator_type() -> str:
    """Return the type of device that this build is for, such as "cuda", or else "cpu"."""
    return str(_private.resolve("torch._C:_get_accelerator")().type)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep the optimizer's schedulers from warning that they stepped before it did."""
    optimizer._opt_called = True


def skip_step_hooks(step: Any) -> None:
    """Keep PyTorch from making this `step` method run the optimizer's step hooks."""
    step.hooked = True


def unscales_itself(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `GradScaler` leaves unscaling and the check for overflow to the optimizer."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


class ScalerAwareOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Answers the question that `GradScaler.step` asks before it looks for an overflow."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._before_scaler_step()

    def _before_scaler_step(self) -> bool:
        """Return what `unscales_itself` should."""
        raise NotImplementedError


_BatchNorm = _private.resolve_or_stub("torch.nn.modules.batchnorm:_BatchNorm")


class BatchNorm(_BatchNorm):  # type: ignore[misc,valid-type]
    """The base by which PyTorch and other libraries recognize batch normalization."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        self._check_shape(input)
