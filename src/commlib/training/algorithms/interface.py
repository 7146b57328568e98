"""What an algorithm implements, and the model as it sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from commlib.training.algorithms.peers import Peers, Vector
from commlib.training.signatures import Spec


class Replica(ABC):
    """One rank's model and optimizer. An adapter implements it for its framework.

    A vector holds all the trained parameters, end to end, in a new NumPy array.
    """

    optimizer_name: str  # such as "SGD" or "AdamW"

    def __init__(self) -> None:
        self.steps = 0  # that have ended
        # Saved with the optimizer, and the same on all ranks, so that any rank's serves them all.
        self.state: dict[str, Any] = {}  # vectors and numbers
        self.scratch: dict[str, Any] = {}  # this rank's own, and never saved

    @abstractmethod
    def weights(self) -> Vector: ...

    @abstractmethod
    def set_weights(self, weights: Vector) -> None: ...

    @abstractmethod
    def gradients(self) -> Vector:
        """Return the gradients, with zeros for a parameter that has none."""

    @abstractmethod
    def set_gradients(self, gradients: Vector) -> None: ...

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
    """An update rule. Its attributes are its options, which must be the same on all ranks.

    What changes belongs in the replica, so that one object can serve several optimizers.
    """

    # Whether the gradients are averaged during the backward pass, before `step` sees them.
    averages_gradients: ClassVar[bool] = False
    # Whether all ranks have the same weights after each step, which the replica check then tests.
    keeps_weights_equal: ClassVar[bool] = False

    def check(self, replica: Replica) -> None:
        """Raise a ValueError for a bad option. Every rank will hear of it."""

    def start(self, replica: Replica, peers: Peers) -> None:
        """Prepare for the first step: of the job, after `finish`, or after state was loaded."""

    def step(self, replica: Replica, peers: Peers) -> None:
        """Change the weights, once the backward pass has left the gradients."""
        raise NotImplementedError(f"{type(self).__name__} must implement step(replica, peers)")

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Leave every rank with the same weights, and nothing in flight."""
        replica.set_weights(peers.mean(replica.weights()))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return f"{type(self).__name__}({options})"
