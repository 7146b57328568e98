"""Every use of PyTorch's private names by this package.

Each is looked up when it is used. Those on a call's path are read directly inside `try`, which
costs nothing until one has moved.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import P2POp, distributed_c10d
from torch.nn.parallel import distributed as ddp_module

from commlib._util.compat import PrivateNames
from commlib._util.imports import when_imported

T = TypeVar("T")

_private = PrivateNames("torch", "2.7 to 2.14")
_MOST_FRAMES = 12

# PyTorch calls a process group or a work by the names on the left.
_ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "_start_coalescing": "start_coalescing",
    "_end_coalescing": "end_coalescing",
    "_device_types": "served_devices",
    "_get_backend": "backend_for_device",
    "_source_rank": "source_rank",
    "_set_default_timeout": "set_timeout",
    "_get_sequence_number_for_group": "collective_count",
    "_has_hooks": "has_hooks",
    "_enable_collectives_timing": "enable_timing",
}


def with_private_aliases(kind: type[T]) -> type[T]:
    """Decorate a class, to give its methods the private names by which PyTorch calls them."""
    for private, ours in _ALIASES.items():
        if ours in vars(kind):
            setattr(kind, private, vars(kind)[ours])
    return kind


is_profiling: Callable[[], bool] = _private.resolve_or_stub("torch.autograd:_profiler_enabled")


@contextmanager
def recording(name: str, inputs: Iterable[Tensor]) -> Iterator[None]:
    """As `torch.profiler.record_function`, but with the shapes and dtypes of `inputs`."""
    with _private.resolve("torch._C._profiler:_RecordFunctionFast")(name, list(inputs)):
        yield


def never_compiled(kind: type[T]) -> type[T]:
    """Decorate a class, to have `torch.compile` run its methods and all that they call as they are.

    `torch.compiler.disable` would import the compiler, which takes seconds, and wrap each call.
    """
    # If these have moved, only a compiled program may fail, and not the import of this package.
    with suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for method in vars(kind).values():
            if isinstance(method, FunctionType):
                frames.set_code_exec_strategy(method.__code__, skip)  # for a call from C++
                vars(method)["_torchdynamo_disable"] = True  # for one from code that is traced
    return kind


class EqualToProcessGroup(type(distributed_c10d.ProcessGroup)):  # type: ignore[misc]
    """A metaclass. In 2.7 and 2.10, `torch.compile` knows a group by `==` on its type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is distributed_c10d.ProcessGroup

    __hash__ = type.__hash__


@functools.cache
def replace_builtin_fp16_hook(kind: type) -> None:
    """Give DDP on a group of this kind PyTorch's Python hook, which computes the same.

    The C++ hook needs a future of a C++ list of tensors, which no `torch.futures.Future` holds.
    """
    ddp = ddp_module.DistributedDataParallel
    with suppress(AttributeError):  # and then no program can ask for that hook
        register = ddp._register_builtin_comm_hook

        @functools.wraps(register)
        def register_hook(model: Any, comm_hook_type: Any) -> None:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            group = model.process_group
            if isinstance(group, kind) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
                # A model whose hook holds a group could not be pickled.
                state = None if group is dist.group.WORLD else group
                model.register_comm_hook(state, fp16_compress_hook)
            else:
                register(model, comm_hook_type)

        ddp._register_builtin_comm_hook = register_hook


@functools.cache
def allocate_fsdp_buffers_from(kind: type) -> None:
    """Have FSDP2 on the CPU take its communication buffers from a group of this kind.

    It is as if the program had called `set_allocate_memory_from_process_group_for_comm(True)` right
    after `fully_shard`, so a choice that the program makes still wins. Where a release lacks these
    names, as 2.7 does, PyTorch allocates the buffers.
    """

    def change_default(module: ModuleType) -> None:
        with suppress(AttributeError):
            parameter_group = module.FSDPParamGroup
            construct = parameter_group.__init__
            allocate_from_group = parameter_group.set_allocate_memory_from_process_group

            @functools.wraps(construct)
            def construct_and_choose(self: Any, *args: Any, **kwargs: Any) -> None:
                construct(self, *args, **kwargs)
                with suppress(AttributeError):  # `replicate` has no group that shards
                    group = self.mesh_info.shard_process_group
                    if isinstance(group, kind) and self.device.type == "cpu":
                        allocate_from_group(self, True)

            parameter_group.__init__ = construct_and_choose

    when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", change_default)


def backend_options(name: str, timeout: timedelta) -> SimpleNamespace:
    """Return what programs read from the `options` of Gloo's back end."""
    return SimpleNamespace(backend=name, _timeout=timeout)


def as_backend(group: Any) -> Any:
    """Return the group, or in 2.7's and 2.10's `_set_pg_timeout` what passes there for Gloo."""
    is_for_timeout = _calling_frame("_set_pg_timeout", distributed_c10d) is not None
    return _TimeoutSetter(group) if is_for_timeout and dist.is_gloo_available() else group


class _TimeoutSetter:
    def __init__(self, group: Any) -> None:
        self._set_default_timeout = group.set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # which `isinstance` reads
        return dist.ProcessGroupGloo


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    try:
        return bool(torch._C._current_graph_task_id() != -1)
    except AttributeError as error:
        raise _private.moved("torch._C._current_graph_task_id") from error


def is_ending_backward() -> bool:
    """Return whether this thread is running the callbacks at the end of a backward pass."""
    try:
        return in_backward() and torch._C._current_autograd_node() is None
    except AttributeError as error:
        raise _private.moved("torch._C._current_autograd_node") from error


def after_backward(callback: Callable[[], object]) -> None:
    """Have `callback` run at the end of the current backward pass."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except AttributeError as error:
        raise _private.moved("Variable._execution_engine.queue_callback") from error


def is_lone_scalar(tensor: Tensor) -> bool:
    """Return whether a tensor is one number and no view, so that keeping it costs no memory."""
    try:
        return tensor.numel() == 1 and not tensor.is_sparse and tensor._base is None
    except AttributeError as error:
        raise _private.moved("Tensor._base") from error


@functools.cache
def async_tensor_type() -> Any:
    """Return the tensor subclass that functional collectives return. It has `wait`."""
    return _private.resolve("torch.distributed._functional_collectives:AsyncCollectiveTensor")


def set_unwrap_function(future: torch.futures.Future, unwrap: Callable[[Any], object]) -> None:
    """Have the future call `unwrap` on its value whenever that is read."""
    _private.get(future, "_set_unwrap_func")(unwrap)


def premul_factor(op: Any) -> Any:
    """Return the factor of a `PREMUL_SUM`, which older releases show only in its pickled state."""
    try:
        return op.__getstate__()[1]
    except (TypeError, LookupError) as error:
        raise _private.moved("the factor in ReduceOp.__getstate__()") from error


# PyTorch does not tell the next two things to a process group that is written in Python. They are
# read from the frames of its functions that call the group, which changes nothing in PyTorch, and
# works however the program has imported those functions.


def backend_of_each_device() -> dict[str, str] | None:
    """Return the back-end string of the group that is being made, as {"cpu": "gloo", ...}."""
    _private.get(distributed_c10d, "_new_process_group_helper")
    config = _callers_variable("_new_process_group_helper", "backend_config")
    return None if config is None else dict(_private.get(config, "get_device_backend_map")())


def current_batch() -> list[P2POp] | None:
    """Return the argument of `batch_isend_irecv`, if that is what posts this message.

    Some releases, 2.7 and 2.10 among them, coalesce only for a group that is not of a subclass.
    """
    batch: list[P2POp] | None = _callers_variable("batch_isend_irecv", "p2p_op_list")
    return batch


def is_called_by_reducer() -> bool:
    """Return whether C++ has called this function's caller, for a gradient that is ready.

    That is DDP's reducer, which waits for the future only at the end of the backward pass.
    """
    frame = sys._getframe(1).f_back
    if frame is None or frame.f_code.co_name != "_engine_run_backward":
        return False
    try:
        return type(torch._C._current_autograd_node()) is torch._C._functions.AccumulateGrad
    except AttributeError as error:
        raise _private.moved("torch._C._current_autograd_node") from error


def in_blocking(message: str) -> bool:
    """Return whether `torch.distributed.send` or `recv`, as `message` says, posts this message."""
    return _calling_frame(message, distributed_c10d) is not None


def in_ddp_join() -> bool:
    """Return whether a rank that has joined is running DDP's hook, with no backward pass."""
    return _calling_frame("_match_all_reduce_for_bwd_pass", ddp_module) is not None


_C10D, _TRANSPORT = distributed_c10d.__name__, "torch.distributed.checkpoint._pg_transport"
# PyTorch's functions that send a pickle, or unpickle what they receive, and their modules.
_PICKLING = {
    **dict.fromkeys(("all_gather_object", "gather_object", "scatter_object_list"), _C10D),
    **dict.fromkeys(("broadcast_object_list", "send_object_list", "recv_object_list"), _C10D),
    **dict.fromkeys(("send_checkpoint", "recv_checkpoint"), _TRANSPORT),
    "_broadcast_object": "torch.distributed.optim.zero_redundancy_optimizer",
}
_FIRST_TAG_OF_CHECKPOINT_TENSORS = 3


def is_moving_pickle(tag: int = 0) -> bool:
    """Return whether one of those is a caller. The whole stack counts, since programs wrap them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = _PICKLING.get(frame.f_code.co_name)
        if module is not None and module == frame.f_globals.get("__name__"):
            return module != _TRANSPORT or tag < _FIRST_TAG_OF_CHECKPOINT_TENSORS
        frame = frame.f_back
    return False


def _callers_variable(function: str, name: str) -> Any:
    """Return a local variable of one of PyTorch's functions, or None if that is not a caller."""
    frame = _calling_frame(function, distributed_c10d)
    try:
        return frame and frame.f_locals[name]
    except KeyError:
        raise _private.moved(f"the variable {name} of {function}") from None


def _calling_frame(function: str, module: ModuleType) -> FrameType | None:
    frame = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame.f_code.co_name == function and frame.f_globals is vars(module):
            return frame
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None
