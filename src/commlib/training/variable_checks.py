"""The replica check of TensorFlow's and Keras's variables, which a broadcast may restart."""

import weakref
from collections.abc import Iterable
from typing import Any

from commlib.training import collectives
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.replicas import FIRST_STEP, ReplicaCheck

_checks: weakref.WeakSet["VariableCheck"] = weakref.WeakSet()


class VariableCheck(ReplicaCheck):
    # Defers all checks until the next broadcast, since Keras's first batch may be many steps.
    is_deferred = False

    def __init__(self, name: str = "weights", process_set: ProcessSet = global_process_set) -> None:
        super().__init__(name, process_set)
        self._variable: Any = None  # one of those that it compares
        _checks.add(self)

    def note_variable(self, variable: Any) -> None:
        if self._variable is None:
            self._variable = _unwrapped(variable)

    def count_step(self) -> bool:
        is_due = super().count_step()
        if is_due and VariableCheck.is_deferred:
            self.restart()
            return False
        return is_due

    def restart(self) -> None:
        self.steps_left.value = FIRST_STEP


def after_broadcast(variables: Iterable[Any], process_set: ProcessSet) -> None:
    """Have the checks of these variables count anew, if the ranks have counted different steps.

    They have if only the root has loaded a model, and would then compare at different steps.
    """
    ids = {id(_unwrapped(variable)) for variable in variables}
    checks = [
        check
        for check in _checks
        if process_set in (global_process_set, check._process_set)
        and (check._variable is None or id(check._variable) in ids)
    ]
    counts = sorted(check.steps_left.value for check in checks)
    everyones = collectives.allgather_object(counts, "steps of the checks", process_set).wait()
    if any(other != counts for other in everyones):
        for check in checks:
            check.restart()
    if process_set is global_process_set:
        VariableCheck.is_deferred = False


def _unwrapped(variable: Any) -> Any:
    """On TensorFlow, a Keras variable wraps the one in its `value`."""
    value = getattr(variable, "value", None)
    return value if hasattr(value, "assign") else variable
