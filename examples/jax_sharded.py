"""A sharded JAX training loop: a small network learns scikit-learn's digits.

    commlib run -n 2 python examples/jax_sharded.py

Each rank holds a share of every batch, and of the hidden layer's weights. XLA works out the
collectives, and commlib runs them. Only the call of `initialize` differs from plain JAX.
"""

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import commlib.jax.distributed

# The number of ranks must divide these three.
HIDDEN = 96
BATCH = 120
HELD_OUT = 360
EPOCHS = 20

optimizer = optax.adam(0.01)


def logits(weights, images):
    return jax.nn.relu(images @ weights["hidden"]) @ weights["output"]


def loss(weights, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(weights, images), labels).mean()


@jax.jit
def step(weights, state, images, labels):
    value, gradients = jax.value_and_grad(loss)(weights, images, labels)
    updates, state = optimizer.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, value


@jax.jit
def accuracy(weights, images, labels):
    return (logits(weights, images).argmax(axis=1) == labels).mean()


def main():
    commlib.jax.distributed.initialize()
    mesh = Mesh(jax.devices("cpu"), "ranks")

    def shard(array, *axes):
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    # One seed everywhere: each rank takes its part of the same weights and batches.
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])

    def batch_of(rows):
        return shard(images[rows], "ranks"), shard(labels[rows], "ranks")

    weights = {
        "hidden": shard(rng.normal(0, 0.1, (64, HIDDEN)), None, "ranks"),
        "output": shard(rng.normal(0, 0.1, (HIDDEN, 10)), "ranks", None),
    }
    state = optimizer.init(weights)
    for epoch in range(1, EPOCHS + 1):
        for rows in rng.choice(training, (len(training) // BATCH, BATCH), replace=False):
            weights, state, value = step(weights, state, *batch_of(rows))
        if jax.process_index() == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:2}  loss {float(value):.4f}")

    share = accuracy(weights, *batch_of(held_out))
    if jax.process_index() == 0:
        print(f"accuracy {float(share):.1%} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    main()
