"""Data-parallel training in plain NumPy: a small network learns scikit-learn's digits.

    commlib run -n 2 python examples/digits.py

Each rank takes a share of every batch, and one allreduce sums the gradients. Any number of ranks
therefore trains the same model, up to rounding.
"""

import math

import numpy as np
from sklearn.datasets import load_digits

import commlib

SHAPES = [(64, 64), (64,), (64, 10), (10,)]
EPOCHS = 30
BATCH = 128
LEARNING_RATE = 0.5
HELD_OUT = 360


def layers(flat):
    """Views of one flat array, so that a single call moves all of the layers."""
    ends = np.cumsum([math.prod(shape) for shape in SHAPES])
    parts = np.split(flat, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def forward(weights, images):
    w1, b1, w2, b2 = layers(weights)
    hidden = np.maximum(images @ w1 + b1, 0)
    logits = hidden @ w2 + b2
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def backward(weights, images, labels, gradient):
    """Write the gradient of the summed loss into `gradient`, and return that loss."""
    _, _, w2, _ = layers(weights)
    dw1, db1, dw2, db2 = layers(gradient)
    hidden, log_probabilities = forward(weights, images)
    truth = np.arange(len(labels)), labels
    error = np.exp(log_probabilities)
    error[truth] -= 1
    dw2[:], db2[:] = hidden.T @ error, error.sum(axis=0)
    error = (error @ w2.T) * (hidden > 0)
    dw1[:], db1[:] = images.T @ error, error.sum(axis=0)
    return -log_probabilities[truth].sum()


def train(comm):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    # One seed everywhere: the ranks must cut the data and the batches in the same places.
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])

    def my_share(rows):
        return rows[comm.rank :: comm.size]

    count = sum(math.prod(shape) for shape in SHAPES)
    weights = comm.broadcast(rng.normal(0, 0.1, count).astype(np.float32))
    # The host's other ranks map this array, so summing it needs no copy, from the first call on.
    gradient = comm.empty(count, np.float32)

    for epoch in range(1, EPOCHS + 1):
        loss = np.zeros(1)
        for batch in np.array_split(rng.permutation(training), len(training) // BATCH):
            rows = my_share(batch)
            loss += backward(weights, images[rows], labels[rows], gradient)
            comm.allreduce(gradient, out=gradient)
            weights -= LEARNING_RATE / len(batch) * gradient
        comm.allreduce(loss, out=loss)
        if comm.rank == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:2}  loss {loss[0] / len(training):.4f}")

    rows = my_share(held_out)
    _, log_probabilities = forward(weights, images[rows])
    correct = comm.allreduce(np.array([np.sum(log_probabilities.argmax(axis=1) == labels[rows])]))
    if comm.rank == 0:
        print(f"accuracy {correct[0] / HELD_OUT:.1%} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    with commlib.init() as comm:
        train(comm)
