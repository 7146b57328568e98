"""Starting all ranks from the same state."""

from collections.abc import Iterable
from typing import Any

import keras

from commlib.keras.values import broadcast_variables
from commlib.training import basics
from commlib.training.variable_checks import VariableCheck


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state, before and after the first batch.

    The second time covers what that batch creates, and what a later callback has restored on the
    root. The gradients that a rank has accumulated are not overwritten.

    Args:
        root_rank: The rank that sends, as a rank of the whole job.
        device: Has no effect.
        local_variables: Variables that are not overwritten, nor is their optimizer state.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = list(local_variables or ())

    def register_local_var(self, var: Any) -> None:
        """Add a variable to `local_variables`.

        Args:
            var: A Keras variable.
        """
        self._local.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.broadcast_done:
            return
        self._broadcast_if_built()
        VariableCheck.is_deferred = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done = True

    def _broadcast_if_built(self) -> None:
        model = self.model
        is_built = getattr(model.optimizer, "built", False)
        states = basics.allgather_object((len(model.weights), is_built), "state of the model")
        if len({count for count, _ in states}) > 1:
            return  # some ranks have yet to create their weights
        # As when only the root has loaded a checkpoint.
        if not is_built and any(built for _, built in states):
            model.optimizer.build(model.trainable_variables)
        self._broadcast()

    def _broadcast(self) -> None:
        model = self.model
        # Not model.variables, whose seeds would have all ranks drop out the same units.
        variables = [*model.weights, *getattr(model.optimizer, "variables", ())]
        broadcast_variables([v for v in variables if not self._is_local(v)], self.root_rank)

    def _is_local(self, variable: Any) -> bool:
        # Keras names an optimizer's variables after the weight that they are for.
        return any(
            variable is own or variable.name.startswith(f"{own.path.replace('/', '_')}_")
            for own in self._local
        )
