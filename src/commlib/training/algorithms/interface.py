"""What an algorithm implements, and the model as it sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from commlib.training.algorithms.peers import Peers, Vector
from commlib.training.signatures import Spec


class Replica(ABC):
    """One rank's model and optimizer. An adapter implements it for its framework.

    A vector is a new NumPy array of all the trained parameters, end to end.

    Attributes:
        optimizer_name: The wrapped optimizer's class, such as "SGD" or "AdamW".
        steps: The number of steps that have ended.
        state: Vectors and numbers that are saved with the optimizer. Keep them the same on all
            ranks, so that one rank's checkpoint serves all.
        scratch: Values for this rank only, which are never saved.
    """

    optimizer_name: str

    def __init__(self) -> None:
        self.steps = 0
        self.state: dict[str, Any] = {}
        self.scratch: dict[str, Any] = {}

    @abstractmethod
    def weights(self) -> Vector:
        """Return a copy of the weights, as a vector."""

    @abstractmethod
    def set_weights(self, weights: Vector) -> None:
        """Replace the weights.

        Args:
            weights: A vector of the new values.
        """

    @abstractmethod
    def gradients(self) -> Vector:
        """Return a copy of the gradients, with zeros for a parameter that has none."""

    @abstractmethod
    def set_gradients(self, gradients: Vector) -> None:
        """Replace the gradients.

        Args:
            gradients: A vector of the new values.
        """

    @abstractmethod
    def update(self) -> None:
        """Take a step of the wrapped optimizer."""

    @abstractmethod
    def groups(self) -> list[tuple[slice, Mapping[str, Any]]]:
        """Return each parameter group's part of a vector, and its hyperparameters."""

    @abstractmethod
    def layout(self) -> list[Spec]:
        """Return the name, dtype and shape of each parameter in a vector."""


class Algorithm:
    """The base class of update rules. A subclass implements `step`.

    Its attributes are its options, which must be the same on all ranks. Keep whatever changes in
    the replica, so that one object can serve several optimizers.

    Attributes:
        averages_gradients: Whether the gradients are averaged during the backward pass, before
            `step` sees them.
        keeps_weights_equal: Whether all ranks have the same weights after each step. If so, the
            replica check tests that.
    """

    averages_gradients: ClassVar[bool] = False
    keeps_weights_equal: ClassVar[bool] = False

    def check(self, replica: Replica) -> None:
        """Check the options, when the optimizer is made.

        Args:
            replica: This rank's model and optimizer.

        Raises:
            ValueError: An option is not valid. The other ranks get a `MismatchError`.
        """

    def start(self, replica: Replica, peers: Peers) -> None:
        """Prepare for the first step: of the job, after `finish`, or after state was loaded.

        Args:
            replica: This rank's model and optimizer.
            peers: The other ranks.
        """

    def step(self, replica: Replica, peers: Peers) -> None:
        """Update the weights, after the backward pass has computed the gradients.

        Args:
            replica: This rank's model and optimizer.
            peers: The other ranks.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement step(replica, peers)")

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Leave every rank with the same weights, and nothing in flight. By default, average them.

        Args:
            replica: This rank's model and optimizer.
            peers: The other ranks.
        """
        replica.set_weights(peers.mean(replica.weights()))

    def _check_option(
        self, name: str, check: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        """Apply one of `_util.checks`. Any bad option is a `ValueError`, as `check` promises."""
        try:
            check(f"{name} of {type(self).__name__}", getattr(self, name), *args, **kwargs)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return f"{type(self).__name__}({options})"
