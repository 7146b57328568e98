"""Elastic training for PyTorch: `hvd.elastic`. See docs/elastic.md."""

import ctypes
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from commlib.communicator.tensors import torch_bytes
from commlib.torch import elastic_ddp
from commlib.torch.loading import read_optimizer, write_optimizer
from commlib.torch.state import strides_like
from commlib.training import elastic
from commlib.training.elastic import *  # noqa: F403
from commlib.training.elastic import frameworks
from commlib.training.elastic.frameworks import StateHandler

__all__ = ["TorchState"]
__all__ += elastic.__all__

_THIS_PROCESS = uuid.uuid4()


class TorchState(elastic.ObjectState):
    """The elastic state of a model and its optimizer. Commits are kept in the host's memory.

    Args:
        model: The module, which is restored in place. A `DistributedDataParallel` model on the
            commlib back end is also moved to the new ranks after each change.
        optimizer: Its optimizer, which is restored in place.
        **values: Further values to keep, which become attributes.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **values: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)


class ElasticSampler(elastic.ElasticSampler, torch.utils.data.Sampler[int]):  # type: ignore[misc,no-redef]
    __doc__ = elastic.ElasticSampler.__doc__


def _on_host(value: Any) -> Any:
    """Move a tensor to the CPU, so that a GPU never needs room for a second model."""
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _read_module(module: torch.nn.Module) -> Any:
    content = module.state_dict()  # kept, for the layers' versions that it carries
    content.update({key: _on_host(value) for key, value in content.items()})
    return content


def _write_module(module: torch.nn.Module, content: Any) -> None:
    module.load_state_dict(content)
    _drop_gradients(module.parameters())


def _write_optimizer(optimizer: torch.optim.Optimizer, content: Any) -> None:
    write_optimizer(optimizer, content)
    _drop_gradients(p for group in optimizer.param_groups for p in group["params"])


def _write_parameter(parameter: torch.Tensor, content: torch.Tensor) -> None:
    parameter.detach().copy_(content)
    _drop_gradients([parameter])


def _drop_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Drop the gradients of a step that was rolled back: a failed reduction left them undefined."""
    for parameter in parameters:
        parameter.grad = None


def _reduce(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return tensor.__reduce_ex__(2)
    data = torch_bytes(tensor)
    data.flags.writeable = False  # which saves a copy, since `_rebuild` makes its own
    form = tuple(tensor.shape), strides_like(tensor), tensor.dtype, tensor.requires_grad
    return _rebuild, (data, *form, tensor.device, _THIS_PROCESS)


def _rebuild(
    data: NDArray[np.uint8],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    requires_grad: bool,
    device: torch.device,
    process: uuid.UUID,
) -> torch.Tensor:
    # A tensor from another rank's GPU goes to this rank's current GPU.
    place = device if process == _THIS_PROCESS else device.type
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=place)
    if tensor.is_cpu and tensor.is_contiguous():
        # Not through `numpy()`, after which its storage could not be resized.
        ctypes.memmove(tensor.data_ptr(), data.ctypes.data, data.size)
    elif data.size:
        tensor.copy_(torch.from_numpy(data.copy()).view(dtype).view(shape))
    return tensor.requires_grad_(requires_grad)


elastic_ddp.register()
frameworks.reducers[torch.Tensor] = _reduce
frameworks.handlers += [
    StateHandler(lambda x: isinstance(x, torch.nn.Module), _read_module, _write_module),
    StateHandler(
        lambda x: isinstance(x, torch.optim.Optimizer),
        lambda optimizer: read_optimizer(optimizer, _on_host),
        _write_optimizer,
    ),
    StateHandler(
        lambda x: isinstance(x, torch.Tensor) and x.is_leaf and x.requires_grad,
        lambda parameter: parameter.detach().cpu(),
        _write_parameter,
    ),
]
