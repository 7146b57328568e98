"""Moving `DistributedDataParallel` models to a new default group."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from commlib.communicator import Communicator
from commlib.torch_distributed.group import ProcessGroup
from commlib.torch_distributed.recovery import _compat, default_group

# A new reducer lays its buckets out again after this many passes at most.
_PASSES_TO_FINAL_BUCKETS = 2


def found_in(values: Iterable[Any]) -> list[DistributedDataParallel]:
    """Return the DDP models among `values` and inside them, each once."""
    modules = (m for each in values if isinstance(each, torch.nn.Module) for m in each.modules())
    return list(dict.fromkeys(m for m in modules if isinstance(m, DistributedDataParallel)))


def why_unmovable(model: DistributedDataParallel) -> str:
    """Return why a model cannot be moved, or nothing if it can."""
    group, name = model.process_group, type(model.module).__name__
    if not isinstance(group, ProcessGroup) or group.size() != (dist.group.WORLD or group).size():
        return (
            f"the DDP model of {name} is not on a commlib group of all ranks, so it cannot be "
            "moved to the new default group: wrap its module again after the ranks have changed"
        )
    if model.mixed_precision is not None or any(map(_compat.steps_in_backward, model.parameters())):
        return (
            f"the DDP model of {name} changes its weights during a pass, with mixed_precision or "
            "an optimizer in backward, so a failure may leave them half changed"
        )
    return ""


def move(models: list[DistributedDataParallel], comm: Communicator) -> None:
    """Make `comm` the default group, and the group of `models`. This is a collective."""
    old_groups = [dist.group.WORLD, *(model.process_group for model in models)]
    # A newcomer has other buckets, and so may a survivor of a failure in their rebuilding.
    keeps_reducers = all(comm.allgather_object(all(map(_compat.can_keep_reducer, models))))
    default_group.replace(comm)
    for model in models:
        model.zero_grad()  # A reduction that failed has left them undefined.
        for module in model.module.modules():  # such as SyncBatchNorm
            _with_new_group(module, old_groups)
        if keeps_reducers:
            _compat.keep_reducer(model)
            continue
        hooks = [
            (_with_new_group(hook, old_groups), _with_new_group(state, old_groups))
            for hook, state in _compat.comm_hooks(model)
        ]
        _compat.replace_reducer(model, hooks)
    _restart_power_sgd(models, comm)


def _with_new_group(value: Any, old_groups: list[dist.ProcessGroup]) -> Any:
    """Put the default group in the place of an old one that `value` is, or holds directly."""

    def is_old(item: Any) -> bool:
        return any(item is group for group in old_groups)

    def new(item: Any) -> Any:
        return dist.group.WORLD if is_old(item) else item

    if isinstance(value, tuple) and any(map(is_old, value)):
        return getattr(value, "_make", tuple)(map(new, value))
    if isinstance(value, list):
        value[:] = map(new, value)
    elif isinstance(value, dict):
        value.update({key: new(item) for key, item in value.items() if is_old(item)})
    elif isinstance(value, functools.partial):
        _with_new_group(value.keywords, old_groups)
    elif not is_old(value):
        for name in [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]:
            if is_old(getattr(value, name, None)):
                object.__setattr__(value, name, dist.group.WORLD)
    return new(value)


def _restart_power_sgd(models: list[DistributedDataParallel], comm: Communicator) -> None:
    """What it keeps is by bucket, and the ranks must agree on its count and its random numbers."""
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    for _, state in (hook for model in models for hook in _compat.comm_hooks(model)):
        if module and isinstance(state, module.PowerSGDState):
            count, state.rng = comm.broadcast_object((state.iter, state.rng))
            state.iter = min(count, max(0, state.start_powerSGD_iter - _PASSES_TO_FINAL_BUCKETS))
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()
