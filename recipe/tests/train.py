"""One rank of a packaged job: train.py FRAMEWORK takes one step of gradient descent.

The loss on rank r is (w - r)², at w = 2. Over two ranks its gradient is 3, so w becomes 0.5.
"""

import sys

import numpy as np

START, RATE = 2.0, 0.5


def pytorch():
    import torch

    import commlib.torch as hvd

    hvd.init()
    w = torch.nn.Parameter(torch.tensor([START]))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], RATE), [("w", w)])
    ((w - hvd.rank()) ** 2).sum().backward()
    optimizer.step()
    return w.detach()


def tensorflow():
    import tensorflow as tf

    import commlib.tensorflow as hvd

    hvd.init()
    w = tf.Variable([START])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = (w - hvd.rank()) ** 2
        w.assign_sub(RATE * hvd.DistributedGradientTape(tape).gradient(loss, [w])[0])

    step()
    return w


def jax():
    import jax

    import commlib.jax as hvd

    hvd.init()
    gradient = jax.grad(lambda w: (w - hvd.rank()) ** 2)
    return jax.jit(lambda w: w - RATE * hvd.allreduce(gradient(w)))(START)


def sharded_jax():
    import jax

    import commlib.jax.distributed

    commlib.jax.distributed.initialize()
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "ranks")
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("ranks"))
    targets = jax.make_array_from_process_local_data(rows, np.float32([jax.process_index()]))
    gradient = jax.grad(lambda w, targets: ((w - targets) ** 2).mean())
    return jax.jit(lambda w, targets: w - RATE * gradient(w, targets))(START, targets)


def keras():
    import keras

    import commlib.keras as hvd

    hvd.init()
    start = keras.initializers.Constant(START)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(RATE)), "mse")
    model.fit(np.ones((1, 1)), np.full((1, 1), float(hvd.rank())), verbose=0)
    return layer.get_weights()[0]


np.testing.assert_allclose(np.asarray(globals()[sys.argv[1]]()), 0.5)
print(f"one step of {sys.argv[1]} reached the weight of the whole batch")
