"""Giving every rank the same weights, including those whose shapes Gluon has yet to infer."""

from typing import Any

from commlib.errors import MismatchError
from commlib.mxnet._compat import call_when_initialized
from commlib.mxnet.arrays import Array, HostViews
from commlib.mxnet.framework import mx
from commlib.mxnet.operations import broadcast_
from commlib.training import basics, collectives
from commlib.training.process_sets import global_process_set
from commlib.training.rejection import rejects_on_failure


def _label(prefix: str | None) -> str:
    return f"{prefix or ''}parameters"


@rejects_on_failure("allgather_object", lambda arguments: _label(arguments.get("prefix")))
def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrite parameters with the root's.

    A parameter whose initialization is deferred on all ranks is sent when it is initialized.

    Args:
        params: A ParameterDict, or a dict of Parameters or NDArrays.
        root_rank: The rank that sends, as a rank of the whole job.
        prefix: Is put before the names, to tell several models apart.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    if not isinstance(params, dict | mx.gluon.ParameterDict):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    if basics.size() == 1:
        return
    label = _label(prefix)
    named = {f"{prefix or ''}{key}": params[key] for key in sorted(params.keys())}
    values = {name: _value(name, param) for name, param in named.items()}
    shapes = {name: value.shape for name, value in values.items() if value is not None}
    # They differ where only the root has loaded a checkpoint.
    gathered = basics.allgather_object(shapes, label)
    root_shapes = gathered[global_process_set.index(root_rank, "root_rank")]
    deferred = sorted(named.keys() - root_shapes.keys() - shapes.keys())
    _check_root_has_all(gathered, root_rank)

    names = [name for name in named if name in root_shapes]
    tensors = [
        values[name] if name in shapes else _zeros_for(named[name], root_shapes[name])
        for name in names
    ]
    with collectives.rejecting_on_failure("broadcast", label, global_process_set):
        views = HostViews(tensors, writable=True, names=names)
    collectives.broadcast(views.arrays, root_rank, in_place=True, name=label, names=names).wait()
    views.write_back()
    for name, tensor in zip(names, tensors, strict=True):
        if name not in shapes:
            named[name].set_data(tensor)
    for name in deferred:
        _broadcast_when_initialized(named[name], root_rank, name)


def _value(name: str, param: Any) -> Array | None:
    if isinstance(param, mx.nd.NDArray):
        return param
    if not isinstance(param, mx.gluon.Parameter):
        raise TypeError(f"{name} must be a Parameter or an NDArray, not {type(param).__name__}")
    try:
        return param.data()
    except mx.gluon.parameter.DeferredInitializationError:
        return None


def _zeros_for(param: Any, shape: tuple[int, ...]) -> Array:
    return (mx.np if mx.util.is_np_array() else mx.nd).zeros(shape, dtype=param.dtype)


def _check_root_has_all(gathered: list[dict[str, Any]], root: int) -> None:
    for rank, shapes in enumerate(gathered):
        if extra := sorted(shapes.keys() - gathered[root].keys()):
            raise MismatchError(
                f"rank {rank} has the parameter {extra[0]!r}, which the root, rank {root}, lacks "
                "or has not initialized"
            )


def _broadcast_when_initialized(param: Any, root_rank: int, name: str) -> None:
    call_when_initialized(param, lambda: broadcast_(param.data(), root_rank, name))
