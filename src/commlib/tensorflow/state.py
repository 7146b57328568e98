"""Giving every rank the same variables and Python objects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from commlib.tensorflow import primitives, sessions
from commlib.tensorflow.errors import translating
from commlib.tensorflow.rejection import rejects_on_failure
from commlib.training import basics, local_state, variable_checks
from commlib.training.device_ops import Tensor
from commlib.training.mismatch import label_of
from commlib.training.process_sets import ProcessSet, global_process_set


@rejects_on_failure("broadcast")
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite variables with the root's.

    Args:
        variables: TensorFlow's or Keras's variables.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        The variables. For a session, their new values: running any of those overwrites all the
        variables.

    Raises:
        TypeError: One of them is not a variable.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    variables = list(variables)
    assigned = _assign(variables, root_rank, name, process_set)
    if not sessions.is_building():
        return variables
    with tf.control_dependencies(assigned):
        return [tf.identity(value) for value in assigned]


@rejects_on_failure("broadcast", "variables")
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite variables with the root's.

    Args:
        variables: TensorFlow's or Keras's variables.
        root_rank: The rank that sends, as a rank of the whole job.
        process_set: The ranks that take part.
        inplace: Has no effect.

    Returns:
        For a session, the op that does it. Otherwise None.

    Raises:
        TypeError: One of them is not a variable.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    assigned = _assign(list(variables), root_rank, "variables", process_set)
    return tf.group(assigned) if sessions.is_building() else None


def broadcast_global_variables(root_rank: int) -> Any:
    """Return the op that overwrites the global variables of a session's graph with the root's.

    Args:
        root_rank: The rank that sends, as a rank of the whole job.

    Raises:
        RuntimeError: No such graph is being built.
    """
    if not sessions.is_building():
        raise RuntimeError(
            "only the graph of a tf.compat.v1.Session has global variables: "
            "call broadcast_variables(model.variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Gives every rank the root's variables once a monitored session has made or restored them.

    Args:
        root_rank: The rank that sends, as a rank of the whole job.
        device: The device for the op.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with tf.device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: object) -> None:
        session.run(self.bcast_op)


@translating
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's picklable object, on every rank.

    Args:
        obj: The object. Only the root's is used.
        root_rank: The rank that sends, as a rank of the whole job.
        session: Has no effect, since the call runs at once.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Raises:
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return basics.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return a function of one object that calls `broadcast_object` with these arguments.

    Args:
        root_rank: The rank that sends, as a rank of the whole job.
        session: Has no effect, since the call runs at once.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.
    """
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


@translating
def allgather_object(
    obj: Any,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a list of every rank's object, in rank order.

    Args:
        obj: This rank's picklable object.
        session: Has no effect, since the call runs at once.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Raises:
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return basics.allgather_object(obj, name, process_set)


def _assign(
    variables: list[Any], root: int, name: str | None, process_set: ProcessSet
) -> list[Tensor]:
    """Return the variables' new values, which a session has only once it has assigned them."""
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(
                f"only variables can be overwritten, not a {type(variable).__name__}: "
                "use broadcast for a tensor"
            )
    labels = [label_of(variable) for variable in variables]
    # Through the host, since this is rare and a GPU may have no room for a second model.
    call = primitives.Call(name, process_set, "CPU", labels=labels)
    values = [tf.stop_gradient(tf.convert_to_tensor(variable)) for variable in variables]
    received = primitives.broadcast(values, root, call)
    if tf.executing_eagerly() and variables:
        variable_checks.after_broadcast(variables, process_set)
    for own, counter in local_state.counters_of(variables).items():
        received[own] = tf.where(
            tf.equal(values[counter], received[counter]), values[own], received[own]
        )
    # A session could otherwise overwrite a counter before it has compared it.
    with tf.control_dependencies(received):
        return [_assigned(variable, new) for variable, new in zip(variables, received, strict=True)]


def _assigned(variable: Any, value: Tensor) -> Tensor:
    # The result of a Keras variable's own `assign` does not depend on the assignment.
    if isinstance(getattr(variable, "value", None), tf.Variable):
        variable = variable.value
    assignment = variable.assign(value)
    if not sessions.is_building():
        return value
    with tf.control_dependencies([assignment]):
        return tf.identity(value)
