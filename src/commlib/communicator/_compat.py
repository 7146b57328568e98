"""What the compiled module needs of PyTorch to take a CPU tensor with no Python frame."""

from collections.abc import Callable
from typing import Any, NamedTuple


class TorchInterface(NamedTuple):
    """Every callable here is compiled."""

    tensor: type
    parameter: type
    exchange_api: object
    """The capsule of DLPack's C exchange API, which PyTorch has from 2.10 on, or None."""
    to_dlpack: Callable[[Any], object]
    is_neg: Callable[[Any], bool]
    is_conj: Callable[[Any], bool]
    untyped_storage: Callable[[Any], object]
    increment_version: Callable[[tuple[Any]], None]


def torch_interface() -> TorchInterface | None:
    """Return None if all tensors must take the general path, which needs no private name."""
    import torch

    # Earlier releases give it another argument, or raise for an inference tensor.
    increment_version = getattr(torch._C, "_increment_version", None)
    if increment_version is None or torch.__version__ < (2, 7):
        return None
    return TorchInterface(
        tensor=torch.Tensor,
        parameter=torch.nn.Parameter,
        exchange_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        to_dlpack=torch.utils.dlpack.to_dlpack,
        is_neg=torch.Tensor.is_neg,
        is_conj=torch.Tensor.is_conj,
        untyped_storage=torch.Tensor.untyped_storage,
        increment_version=increment_version,
    )
