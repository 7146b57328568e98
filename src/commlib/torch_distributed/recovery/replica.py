"""The parts of a rank's training state that must be the same on all ranks."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from commlib.torch_distributed.recovery import _compat, wrappers
from commlib.torch_distributed.recovery.progress import steps_of


class Part(NamedTuple):
    name: str
    """The same on all ranks."""
    read: Callable[[], Any]
    write: Callable[[Any], object]
    """Takes what `read` has returned on another rank, with its tensors on the CPU."""


class Replica:
    """The arguments of `shrink`, and what belongs to them."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = arguments
        for each in arguments:
            _check_argument(each)
        self.wrappers = wrappers.found_in(arguments)
        modules = [each for each in arguments if isinstance(each, Module)]
        if modules and not self.wrappers:
            raise TypeError(
                f"shrink got a {type(modules[0]).__name__}, and no DistributedDataParallel model: "
                "pass the wrapper, and not the module inside it"
            )
        for model in self.wrappers:
            if reason := wrappers.why_unmovable(model):
                raise ValueError(reason)

        local = {id(tensor) for model in self.wrappers for tensor in _local_tensors(model)}
        parameters = [p for module in modules for p in module.parameters()]
        parameters += [
            p for each in arguments if isinstance(each, Optimizer) for p in _trained(each)
        ]
        self.weights = [p for p in dict.fromkeys(parameters) if id(p) not in local]
        self._buffers = [b for module in modules for b in module.buffers() if id(b) not in local]
        self._positions = {id(p): position for position, p in enumerate(self.weights)}
        if any(_is_sharded(each) and self.holds_part_of(each) for each in steps_of):
            raise ValueError(
                "a ZeroRedundancyOptimizer has lost the failed rank's part of its state: call "
                "shrink with no model, make the DDP model and the optimizer again, and load a "
                "checkpoint"
            )

    def description(self) -> list[Any]:
        """Return what all ranks must agree on."""
        kinds = [type(each).__name__ for each in self._arguments]
        return [kinds, len(self._buffers), [(tuple(p.shape), p.dtype) for p in self.weights]]

    def holds_part_of(self, optimizer: Optimizer) -> bool:
        return any(id(p) in self._positions for p in _trained(optimizer))

    def drop_gradients(self) -> None:
        for parameter in self.weights:
            parameter.grad = None

    def parts_to_copy_always(self) -> list[Part]:
        """Buffers differ between the ranks even when all have stopped at the same point."""
        parts = [Part("buffers", lambda: self._buffers, partial(_fill_all, self._buffers))]
        return parts + [
            Part(f"argument {number}", each.state_dict, each.load_state_dict)
            for number, each in enumerate(self._arguments)
            if not isinstance(each, Module | Optimizer)
        ]

    def other_parts(self) -> tuple[list[Part], list[Optimizer]]:
        """Search the process for them, which takes tens of milliseconds."""
        found = _instances_of((Optimizer, LRScheduler, torch.amp.GradScaler), self._arguments)
        optimizers = [x for x in found if isinstance(x, Optimizer) and self.holds_part_of(x)]
        schedulers = [
            x
            for x in found
            if isinstance(x, LRScheduler) and getattr(x, "optimizer", None) in optimizers
        ]
        inner = [x for scheduler in schedulers for x in _compat.inner_schedulers(scheduler)]
        scalers = [x for x in found if isinstance(x, torch.amp.GradScaler) and x.is_enabled()]

        parts = [Part("weights", lambda: self.weights, partial(_fill_all, self.weights))]
        parts += [
            Part(self._name(x), partial(self._read_optimizer, x), partial(self._write_optimizer, x))
            for x in optimizers
        ]
        parts += [
            Part(self._name(x), x.state_dict, x.load_state_dict)
            for x in schedulers + scalers
            if x not in inner and self._argument_number(x) is None
        ]
        return sorted(parts, key=lambda part: part.name), optimizers

    def _argument_number(self, value: Any) -> int | None:
        return next((n for n, each in enumerate(self._arguments) if each is value), None)

    def _name(self, value: Any) -> str:
        kind = type(value).__name__
        if (number := self._argument_number(value)) is not None:
            return f"{kind} (argument {number})"
        if isinstance(value, LRScheduler):
            return f"{kind} of {self._name(value.optimizer)}"
        if isinstance(value, Optimizer):
            positions = sorted(position for position, _ in self._shared(value))
            return f"{kind} ({len(positions)} of parameters {positions[0]} to {positions[-1]})"
        return kind

    def _shared(self, optimizer: Optimizer) -> list[tuple[int, Tensor]]:
        known = self._positions
        return [(known[id(p)], p) for p in _trained(optimizer) if id(p) in known]

    # `load_state_dict` would cast the state, and also replace that of a rank's own parameters.

    def _read_optimizer(self, optimizer: Optimizer) -> Any:
        options = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        states = {n: optimizer.state[p] for n, p in self._shared(optimizer) if p in optimizer.state}
        on_host = {
            (position, key)
            for position, state in states.items()
            for key, value in state.items()
            if isinstance(value, Tensor) and value.is_cpu
        }
        return steps_of.get(optimizer), options, states, on_host

    def _write_optimizer(self, optimizer: Optimizer, content: Any) -> None:
        steps, options, states, on_host = content
        if steps is not None:
            steps_of[optimizer] = steps
        for group, theirs in zip(optimizer.param_groups, options, strict=True):
            group.update({key: _refilled(group.get(key), value) for key, value in theirs.items()})
        for position, parameter in self._shared(optimizer):
            old = optimizer.state.pop(parameter, {})
            for key, value in states.get(position, {}).items():
                device = "cpu" if (position, key) in on_host else parameter.device
                value = _laid_out_like(parameter, value, device)
                optimizer.state[parameter][key] = _refilled(old.get(key), value)


def _check_argument(value: Any) -> None:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    if not all(map(callable, methods)):
        advice = "Pass each as an argument of its own, and a count of steps as `step=`."
        raise TypeError(
            "shrink takes DistributedDataParallel models, and objects that have state_dict and "
            f"load_state_dict, but got {type(value).__name__}. {advice}"
        )


def _is_sharded(optimizer: Optimizer) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def _trained(optimizer: Optimizer) -> Iterator[Tensor]:
    # One whose constructor has raised has no groups.
    return (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])


def _local_tensors(model: Module) -> Iterator[Tensor]:
    """Yield the parameters and buffers that DDP lets differ between the ranks."""
    names, module = _compat.local_names(model), model.module
    yield from (p for name, p in module.named_parameters() if name in names)
    yield from (
        b for name, b in module.named_buffers() if name in names or not model.broadcast_buffers
    )


def _instances_of(kinds: tuple[type, ...], witnesses: Sequence[Any]) -> list[Any]:
    """Nothing leads from a model to its optimizer, or from that to its scheduler.

    `witnesses` are objects of the program's. If the search misses one, `gc.freeze` has hidden it.
    """
    objects = gc.get_objects()
    if set(map(id, witnesses)).difference(map(id, objects)):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # By type, since `isinstance` would run the code of lazy modules and of proxies.
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return [each for each in objects if type(each) in wanted]


def _fill_all(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        if _refilled(tensor, value) is not tensor:  # a buffer that has changed its shape
            tensor.data = value.to(tensor.device)


def _refilled(old: Any, new: Any) -> Any:
    """Return `new`, or `old` with its content if both are such tensors: others may hold that."""
    if not all(isinstance(x, Tensor) and x.layout == torch.strided for x in (old, new)):
        return new
    # An expanded tensor has fewer memory locations than elements.
    is_expanded = any(n > 1 and not step for n, step in zip(old.shape, old.stride(), strict=True))
    if (old.shape, old.dtype) != (new.shape, new.dtype) or is_expanded:
        return new
    with torch.inference_mode(old.is_inference()):
        old.detach().copy_(new)
    return old


def _laid_out_like(parameter: Tensor, value: Any, device: torch.device | str) -> Any:
    """Fused optimizers need a parameter's state to have its strides."""
    if type(value) in (list, tuple):
        return type(value)(_laid_out_like(parameter, each, device) for each in value)
    if not isinstance(value, Tensor):
        return value
    if value.is_sparse or value.shape != parameter.shape or parameter.is_contiguous():
        return value.to(device)
    return torch.empty_like(parameter, dtype=value.dtype, device=device).copy_(value)
