"""Local SGD with an outer optimizer: DiLoCo (Douillard et al., 2023)."""

import math
from dataclasses import dataclass

import numpy as np

from commlib._util import checks
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True, kw_only=True)
class LocalSGD(Algorithm):
    """Ranks train alone for an interval. Their mean change is then the gradient of an outer SGD.

    With `outer_lr=1` and `outer_momentum=0`, that is a plain average of the weights.

    Args:
        communication_interval: The number of steps from one exchange to the next.
        outer_lr: The outer optimizer's learning rate.
        outer_momentum: The outer optimizer's momentum, at least 0 and below 1.
        nesterov: Whether that momentum is Nesterov's.
    """

    communication_interval: int = 500
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    nesterov: bool = True

    def check(self, replica: Replica) -> None:
        self._check_option("communication_interval", checks.integer, 1)
        self._check_option("outer_lr", checks.number, above=0, below=math.inf)
        self._check_option("outer_momentum", checks.number, at_least=0, below=1)
        self._check_option("nesterov", checks.boolean)

    def start(self, replica: Replica, peers: Peers) -> None:
        if not replica.state:
            # The mean, since ranks that began from different weights would never converge.
            weights = peers.mean(replica.weights())
            replica.state.update(weights=weights, momentum=np.zeros_like(weights))
        elif (finished := replica.state.pop("finished", None)) is not None:
            # Loading weights after `finish` is not a step, and must not enter the momentum.
            replica.state["weights"] += peers.mean(replica.weights() - finished)

    def finish(self, replica: Replica, peers: Peers) -> None:
        super().finish(replica, peers)
        if replica.state:
            replica.state["finished"] = replica.weights()

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.update()
        if (replica.steps + 1) % self.communication_interval:
            return
        weights, momentum = replica.state["weights"], replica.state["momentum"]
        gradient = peers.mean(weights - replica.weights())
        momentum *= self.outer_momentum
        momentum += gradient
        direction = gradient + self.outer_momentum * momentum if self.nesterov else momentum
        weights -= self.outer_lr * direction
        replica.set_weights(weights)
