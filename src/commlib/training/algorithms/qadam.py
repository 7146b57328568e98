"""QAdam, after 1-bit Adam (Tang et al., 2021): with its variance frozen, Adam is linear."""

import math
from dataclasses import dataclass

import numpy as np

from commlib._util import checks
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True, kw_only=True)
class QAdam(Algorithm):
    """Adam during the warm-up. Then the variance is frozen, and the momentum is sent in 8 bits.

    The wrapped optimizer must be Adam or AdamW. QAdam reads its hyperparameters, and updates the
    weights itself.

    The variance's bias correction is frozen with it, so the steps keep Adam's size. Bagua's goes
    on: with a warm-up of `w` steps, its step `t >= w` is larger by the factor
    `sqrt((1 - beta2**t) / (1 - beta2**(w - 1)))`, which tends to 3.26 with the defaults.

    Args:
        warmup_steps: The number of steps in which gradients are averaged, at least 1.
    """

    warmup_steps: int = 100

    keeps_weights_equal = True

    def check(self, replica: Replica) -> None:
        self._check_option("warmup_steps", checks.integer, 1)
        if replica.optimizer_name not in ("Adam", "AdamW"):
            raise ValueError(f"QAdam needs Adam or AdamW, not {replica.optimizer_name}")
        for option in ("amsgrad", "maximize"):
            if any(group.get(option) for _, group in replica.groups()):
                raise ValueError(f"QAdam cannot follow an optimizer with {option}=True")

    def start(self, replica: Replica, peers: Peers) -> None:
        if not replica.state:
            zeros = np.zeros_like(replica.weights())
            replica.state.update(momentum=zeros, variance=zeros.copy(), variance_steps=0)

    def step(self, replica: Replica, peers: Peers) -> None:
        state, weights, gradients = replica.state, replica.weights(), replica.gradients()
        is_warming_up = replica.steps < self.warmup_steps
        if is_warming_up:
            gradients = peers.mean(gradients)
        variance_steps = state["variance_steps"] + is_warming_up

        # The momentum is divided by its scale, so that rounding affects every weight's step alike.
        scale, direction, rate = (np.empty_like(weights) for _ in range(3))
        for part, group in replica.groups():
            lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
            gradient, variance = gradients[part], state["variance"][part]
            if group.get("decoupled_weight_decay", replica.optimizer_name == "AdamW"):
                weights[part] *= 1 - lr * group["weight_decay"]
            elif group["weight_decay"]:
                gradient += group["weight_decay"] * weights[part]
            if is_warming_up:
                variance += (1 - beta2) * (gradient**2 - variance)
            scale[part] = np.sqrt(variance / (1 - beta2**variance_steps)) + group["eps"]
            momentum = beta1 * state["momentum"][part] + (1 - beta1) * gradient
            direction[part] = momentum / scale[part]
            if not is_warming_up:
                # Adam's own bound. A weight that was idle in the warm-up would jump by 1 / eps.
                bound = max(1, (1 - beta1) / math.sqrt(1 - beta2))
                direction[part] = direction[part].clip(-bound, bound)
            rate[part] = lr / (1 - beta1 ** (replica.steps + 1))

        if not is_warming_up:
            direction = peers.mean_in_bytes(direction)
        state.update(momentum=direction * scale, variance_steps=variance_steps)
        replica.set_weights(weights - rate * direction)

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Do nothing, since the weights are always equal."""
