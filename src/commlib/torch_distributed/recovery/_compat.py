"""Every use of PyTorch's private names by this package."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from commlib._util.compat import PrivateNames

F = TypeVar("F", bound=Callable[..., Any])

_private = PrivateNames("torch", "2.7 to 2.14")
_C10D = "torch.distributed.distributed_c10d"

# Keeps `torch.compile` out of a function. The public decorator imports Dynamo at once, which takes
# seconds, and the private one only when the function is first called.
not_traced: Callable[[F], F] = getattr(torch, "_disable_dynamo", torch.compiler.disable)


def inner_schedulers(scheduler: LRScheduler) -> list[LRScheduler]:
    """Return those whose state is part of this one's."""
    is_composite = isinstance(scheduler, ChainedScheduler | SequentialLR)
    return list(_private.get(scheduler, "_schedulers")) if is_composite else []


# ---- The table of process groups ----


def all_groups() -> list[dist.ProcessGroup]:
    return list(_private.resolve(f"{_C10D}:_world.pg_names"))


def set_default_group(
    group: dist.ProcessGroup, store: dist.Store, backend: str, backend_config: str
) -> None:
    """Record a group that exists as `init_process_group` records the one that it has made."""
    name = _private.resolve(f"{_C10D}:_process_group_name")([], use_hashed_name=False)
    _private.get(group, "_set_group_name")(name)
    _private.get(group, "_set_group_desc")("default_pg")
    world, tag = _private.resolve(f"{_C10D}:_world"), f"ptd:{name}"
    entries = {
        "pg_map": (backend, store),
        "pg_names": name,
        "pg_group_ranks": {rank: rank for rank in range(group.size())},
        "pg_backend_config": backend_config,
        "pg_to_tag": tag,
    }
    for table, entry in entries.items():
        _private.get(world, table)[group] = entry
    _private.get(world, "tags_to_pg").update({"": [group], tag: [group]})
    _private.resolve(f"{_C10D}:_register_process_group")(name, group)
    _private.resolve(f"{_C10D}:_update_default_pg")(group)


# ---- DistributedDataParallel ----


def local_names(model: DistributedDataParallel) -> set[str]:
    """Return the names of the parameters and buffers that DDP was told to leave alone."""
    delayed = set(map(id, _private.get(model, "_delay_all_reduce_params")))
    reduced_later = {name for name, p in model.module.named_parameters() if id(p) in delayed}
    return set(model.parameters_to_ignore) - reduced_later


def steps_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def comm_hooks(model: DistributedDataParallel) -> list[tuple[Callable[..., Any], Any]]:
    """Return the hook that is written in Python and its state, if there is one."""
    return list(_private.get(model, "_comm_hooks"))


def can_keep_reducer(model: DistributedDataParallel) -> bool:
    """Return whether its buckets are the ones that the ranks have agreed on, and it has no more.

    On a CPU, the page faults of new buckets can take longer than a step.
    """
    return bool(
        model.device_type == "cpu"
        and _private.get(model, "_has_rebuilt_buckets")
        and not (model.static_graph or _hook_name(model) or hasattr(model, "buffer_hook"))
        and not _private.get(model, "_join_config").enable
    )


def keep_reducer(model: DistributedDataParallel) -> None:
    """Give a model the default group, and have its reducer forget a pass that has failed."""
    _private.get(model, "_update_process_group")(dist.group.WORLD)
    model.require_forward_param_sync = True


def replace_reducer(
    model: DistributedDataParallel, hooks: list[tuple[Callable[..., Any], Any]]
) -> None:
    """Give a model the default group, and the reducer of one that has not run yet."""
    hook_name = _hook_name(model)
    _private.get(model, "_remove_autograd_hooks")()
    del model.reducer, model.logger  # first, so that its buckets can be freed
    model.__setstate__({"require_forward_param_sync": True})
    _private.set(model, "_has_rebuilt_buckets", False)
    _private.set(model, "_comm_hooks", [])
    if model.static_graph:
        _private.set(model, "_static_graph_delay_allreduce_enqueued", False)
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    for built_in in dist.BuiltinCommHookType.__members__.values():
        if not hooks and hook_name == str(built_in):
            _private.get(model, "_register_builtin_comm_hook")(built_in)


def _hook_name(model: DistributedDataParallel) -> str | None:
    name: str | None = _private.get(model, "_get_ddp_logging_data")().get("comm_hook")
    return name
