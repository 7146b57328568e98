"""Giving every rank the root's weights and optimizer state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from commlib.torch import submission
from commlib.torch.arrays import dtype_name
from commlib.torch.loading import map_leaves, read_optimizer, write_optimizer
from commlib.torch.tensors import device_ops_of
from commlib.torch.wrappers import Wrapper
from commlib.training import basics, collectives
from commlib.training.device_ops import DeviceOps
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.rejection import rejects_on_failure


@rejects_on_failure("check", lambda _: "parameters")
def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite a model's tensors with the root's.

    Args:
        params: A `state_dict()`, `named_parameters()` or `parameters()`.
        root_rank: The rank that sends, as a rank of the whole job.
        process_set: The ranks that take part.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    if isinstance(params, Mapping):
        # A module's extra state is a copy, so there is nothing to overwrite.
        named = [(k, v) for k, v in sorted(params.items()) if not str(k).endswith("_extra_state")]
    elif isinstance(params, Iterable) and not isinstance(params, torch.Tensor | torch.nn.Module):
        named = [p if isinstance(p, tuple) else (f"tensor {i}", p) for i, p in enumerate(params)]
    else:
        raise ValueError(
            f"params must be a state_dict() or named_parameters(), not a {type(params).__name__}"
        )
    _broadcast(named, root_rank, "parameters", process_set)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Load the root's optimizer state and hyperparameters, even before this rank's first step.

    The groups, dicts and tensors stay the same objects, and take the root's dtypes and bits.

    Args:
        optimizer: This rank's optimizer, distributed or not.
        root_rank: The rank that sends, as a rank of the whole job.
        model: Supplies the parameters' names for an error.
        process_set: The ranks that take part.

    Raises:
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    if isinstance(optimizer, Wrapper):
        optimizer.end_step()  # which loading would do on all ranks but the root
    names = {} if model is None else {p: name for name, p in model.named_parameters()}
    parameters = [
        (names.get(parameter, f"parameter {position} of group {number}"), parameter)
        for number, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
    ]
    specs = [(name, dtype_name(p.dtype), tuple(p.shape)) for name, p in parameters]
    collectives.agree("the optimizer's parameters", specs, process_set).wait()

    # The root's tensors are sent separately, so that none is copied into a pickle.
    tensors: list[torch.Tensor] = []
    gpu = next((p.device for _, p in parameters if not p.is_cpu), "cuda")

    def take(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_sparse:
            return value.cpu()
        tensors.append(value)
        return _Placeholder(value.shape, value.dtype, value.is_cpu, strides_like(value))

    def make(value: Any) -> Any:
        if not isinstance(value, _Placeholder):
            return value
        device = "cpu" if value.is_cpu else gpu
        tensors.append(
            torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
        )
        return tensors[-1]

    is_root = basics.rank() == root_rank
    skeleton: Any = read_optimizer(optimizer, take) if is_root else None
    skeleton = basics.broadcast_object(skeleton, root_rank, "optimizer state", process_set)
    state = None if is_root else map_leaves(make, skeleton.state_dict)
    named = [(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)]
    _broadcast(named, root_rank, "optimizer state", process_set)
    if not is_root:
        write_optimizer(optimizer, skeleton._replace(state_dict=state))


@dataclass(frozen=True)
class _Placeholder:
    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool
    strides: tuple[int, ...]


def strides_like(tensor: torch.Tensor) -> Any:
    """Return dense strides in the tensor's order: fused optimizers need the parameter's layout."""
    return torch.empty_like(tensor, device="meta").stride()


def _broadcast(
    named: Iterable[tuple[str, torch.Tensor]], root: int, what: str, process_set: ProcessSet
) -> None:
    by_device: dict[DeviceOps, list[tuple[str, torch.Tensor]]] = {}
    specs = []
    for name, tensor in named:
        by_device.setdefault(device_ops_of(tensor, name), []).append((name, tensor))
        specs.append((str(name), dtype_name(tensor.dtype), tuple(tensor.shape)))
    # First of all, so that a mismatch leaves the tensors on every device as they were.
    collectives.agree(what, specs, process_set).wait()
    for pairs in by_device.values():
        names, tensors = zip(*pairs, strict=True)
        submission.broadcast(tensors, root, what, process_set, in_place=True, names=names).tensors()
