"""The asynchronous mode as an algorithm, for an adapter that supports algorithms."""

import numpy as np

from commlib.training import collectives
from commlib.training.algorithms import Algorithm, Peers, Replica
from commlib.training.process_sets import global_process_set
from commlib.training.servers.weights import SharedVector


class AsynchronousMode(Algorithm):
    """A rank adds its own step to the servers' weights, and goes on from the result."""

    def start(self, replica: Replica, peers: Peers) -> None:
        negotiator, scratch = global_process_set.negotiator(), replica.scratch
        # Under the same name, so that the servers free the earlier weights.
        name = scratch.get("name") or f"weights {next(negotiator.optimizer_numbers)}"
        shared = SharedVector(negotiator, name, replica.weights(), replica.layout())
        scratch.update(name=name, shared=shared)

    def step(self, replica: Replica, peers: Peers) -> None:
        before = replica.weights()
        replica.update()
        replica.set_weights(replica.scratch["shared"].add(replica.weights() - before))

    def finish(self, replica: Replica, peers: Peers) -> None:
        """The ranks may have taken different numbers of steps."""
        collectives.agree(f"the end of {replica.scratch['name']}", []).wait()
        replica.set_weights(replica.scratch["shared"].add(np.zeros_like(replica.weights())))
