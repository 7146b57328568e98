"""Loading an optimizer's state bit for bit, into the objects that it already has.

`load_state_dict` alone casts the state to each parameter's dtype, and makes new groups, dicts and
tensors, which leaves a scheduler or a wrapper with the old ones.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from commlib.torch.wrappers import Wrapper


class OptimizerContent(NamedTuple):
    state_dict: dict[str, Any]
    # By a parameter's position, the keys of its state that `state_dict` holds unchanged.
    # A subclass may save the others in another form, which only it can load.
    verbatim: dict[int, list[Any]]


def read_optimizer(
    optimizer: torch.optim.Optimizer, change: Callable[[Any], Any]
) -> OptimizerContent:
    """Return what `write_optimizer` takes, with `change` applied to each leaf."""
    state_dict = optimizer.state_dict()
    saved, verbatim = state_dict.get("state", {}), {}
    for position, parameter in enumerate(_parameters(optimizer)):
        if isinstance(theirs := saved.get(position), dict) and parameter in optimizer.state:
            own = optimizer.state[parameter]
            verbatim[position] = [key for key in own if key in theirs and theirs[key] is own[key]]
    return OptimizerContent(map_leaves(change, state_dict), verbatim)


def write_optimizer(optimizer: torch.optim.Optimizer, content: OptimizerContent) -> None:
    groups, state = optimizer.param_groups, optimizer.state
    old_groups, old_state = list(groups), dict(state)
    optimizer.load_state_dict(content.state_dict)
    new_groups, new_state = optimizer.param_groups, optimizer.state

    parameters = _parameters(optimizer)
    for position, keys in content.verbatim.items():
        loaded, saved = new_state[parameters[position]], content.state_dict["state"][position]
        loaded.update({key: _uncast(loaded.get(key), saved[key]) for key in keys})
    filled: set[int] = set()
    # The new containers get the old objects too, since a subclass may have handed them on.
    for key in new_state.keys() & old_state.keys():
        new_state[key] = _refill(filled, old_state[key], new_state[key])
    for number, (old, new) in enumerate(zip(old_groups, list(new_groups), strict=False)):
        new_groups[number] = _refill(filled, old, new)
    groups[:], entries = new_groups, dict(new_state)
    state.clear()
    state.update(entries)
    with suppress(AttributeError):  # read-only, in a proxy for another optimizer
        optimizer.param_groups, optimizer.state = groups, state
    if isinstance(optimizer, Wrapper):
        optimizer.share_with_wrapped()


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # of the same class
        changed.update({key: map_leaves(change, each) for key, each in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, each) for each in value)
    return change(value)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _uncast(loaded: Any, saved: Any) -> Any:
    """Return `saved`, with each tensor on the device to which loading has moved it."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        saved.update({key: _uncast(loaded.get(key), each) for key, each in saved.items()})
    elif type(saved) in (list, tuple) and type(loaded) is type(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved


def _refill(filled: set[int], old: Any, new: Any) -> Any:
    """Return `old` with the content of `new`, or `new` itself if `old` cannot hold that.

    `filled` has the ids of what has been filled. Groups may share a tensor, and get two values.
    """
    if old is new:
        return old
    is_free = id(old) not in filled
    filled.add(id(old))
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        if is_free:
            return _refill_tensor(old, new)
        return old if old.dtype == new.dtype and torch.equal(old, new.to(old.device)) else new
    refill = functools.partial(_refill, filled)
    if type(old) is tuple and type(new) is tuple:
        return (*map(refill, old, new), *new[len(old) :])
    if is_free and isinstance(old, list) and isinstance(new, list):
        old[:] = *map(refill, old, new), *new[len(old) :]
        return old
    if is_free and isinstance(old, dict) and isinstance(new, dict):
        entries = {key: refill(old.get(key), each) for key, each in new.items()}
        old.clear()
        old.update(entries)
        return old
    return new


def _refill_tensor(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if old.layout != new.layout or old.is_inference():
        return new
    is_dense = old.layout is torch.strided
    # An expanded tensor has fewer memory locations than elements.
    if is_dense and (old.dtype, old.shape) == (new.dtype, new.shape) and all(old.stride()):
        old.detach().copy_(new)  # which also reaches the views that others hold
    else:
        old.data = new.detach().to(old.device)
    return old
