"""For each Python example of the manual: the code that it needs first, and the checks after it.

An example runs on three ranks, between `before` and `after`.
"""

from typing import NamedTuple


class Setting(NamedTuple):
    before: str
    after: str
    needs: tuple[str, ...] = ()


COMM = """
import commlib, numpy as np
comm = commlib.init()
x = gradient = np.full(4, comm.rank, "f4")
"""
TORCH = """
import numpy, torch, commlib.torch as hvd
hvd.init()
torch.manual_seed(0)
model = torch.nn.Linear(200, 100)
first = model.weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
dataset = torch.utils.data.TensorDataset(torch.randn(96, 200), torch.randn(96, 100))
inputs, targets = dataset[hvd.rank() :: 3]
loss = loss_of = torch.nn.functional.mse_loss
def train(model, optimizer):
    optimizer.zero_grad()
    loss_of(model(inputs), targets).backward()
    optimizer.step()
"""
DISTRIBUTED = TORCH + "optimizer = hvd.DistributedOptimizer(optimizer)\n"
STEP = "train(model, optimizer)\n"
TRAINED = """
weights = hvd.allgather_object(next(model.parameters()).detach())
assert all(each.equal(weights[0]) and not each.equal(first) for each in weights)
"""
DDP = """
import commlib.torch_distributed
torch.distributed.init_process_group("commlib")
model = torch.nn.parallel.DistributedDataParallel(model)
"""
KERAS = """
import os
os.environ["KERAS_BACKEND"] = "tensorflow"
import keras, numpy as np
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
my_x = my_y = np.ones((8, 1), "f4")
"""
NEAR_ONE = "assert np.allclose(hvd.allgather_object(model.get_weights()[0]), 1, atol=0.5)"


def with_torch(before, after):
    return Setting(before, after, ("torch",))


SETTINGS = {
    "README": [Setting("", "assert (gradient == 1).all()")],
    "api": [
        Setting(COMM, "assert (total == 3).all() and (x == 1).all()"),
        Setting(COMM + "compute_something_else = int", "assert (gradient == 3).all()"),
    ],
    "mpi4py": [Setting("", "assert total == 4 and (u[:, 0] == max(comm.rank - 1, 0)).all()")],
    "algorithms": [
        with_torch(TORCH + "epochs, evaluate = 2, id", TRAINED),
        with_torch(
            TORCH,
            "optimizer = hvd.DistributedOptimizer(optimizer, algorithm=SignVote(1))\n"
            + STEP
            + TRAINED,
        ),
    ],
    "compression": [
        with_torch(TORCH, STEP + TRAINED),
        with_torch(TORCH + DDP, STEP + TRAINED),
        with_torch(
            TORCH + "compression = hvd.Compression.onebit()\n"
            "optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)\n" + STEP,
            STEP + TRAINED,
        ),
        Setting(COMM, "assert (mean == 1).all() and (values == x).all()"),
    ],
    "elastic": [with_torch(TORCH + "DataLoader = torch.utils.data.DataLoader", TRAINED)],
    "errors": [
        # Rank 0 leaves, and goes on in a group of its own.
        Setting(
            COMM + "alone, comm = comm.split(comm.rank), comm.split(0)\n"
            "if comm.rank == 0:\n    comm = comm.close() or alone",
            "assert (total == 3 * (comm.size == 2)).all() and comm.size < 3",
        )
    ],
    "jax": [
        Setting(
            "import jax, optax\nparams = jax.numpy.zeros(2)\nloss = lambda p, x: (p * x).sum()",
            "params, _ = step(params, state, hvd.rank() - 0.5)\n"
            "assert jax.numpy.allclose(params, -1e-3, atol=1e-6)",
            ("jax", "optax"),
        )
    ],
    "keras": [
        Setting(
            KERAS + "loss = 'mse'\nmodel.set_weights([np.zeros((1, 1))])",
            NEAR_ONE,
            ("keras", "tensorflow"),
        )
    ],
    "pytorch": [
        with_torch(TORCH + "this_ranks_batches = [(inputs, targets)]", TRAINED),
        with_torch(
            DISTRIBUTED + "scaler = torch.amp.GradScaler('cpu')\n"
            "loss = loss_of(model(inputs), targets)",
            TRAINED,
        ),
    ],
    "servers": [
        with_torch(
            TORCH + "tensor = torch.full([3], hvd.rank() + 0.0)",
            "assert (mean == 1).all() and (total == 3).all()",
        )
    ],
    "settings": [Setting("import commlib", "assert (comm.transport, comm.size) == ('tcp', 3)")],
    "status": [
        Setting(
            COMM + "import json, pathlib\nPath, train = pathlib.Path, lambda comm: comm.barrier()",
            "assert json.loads(json.dumps(flight_record()))['communicators']",
        )
    ],
    "tensorflow": [
        Setting(
            KERAS
            + "loss_fn, optimizer = keras.losses.MeanSquaredError(), keras.optimizers.SGD(0.5)",
            "step(my_x, my_y)\n" + NEAR_ONE,
            ("tensorflow",),
        ),
        "needs a GPU",
    ],
    "torch-distributed": [with_torch(TORCH, STEP + TRAINED)],
    "training": [
        with_torch(TORCH + "loss = torch.tensor(hvd.rank() + 0.0)", "assert loss == 1"),
        with_torch(TORCH + "x = inputs[0]", "assert even.process_set_id is None"),
    ],
    "zero-copy": [
        with_torch(
            "import torch\n" + COMM, "assert x.shape == (1024, 1024) and t.dtype is torch.bfloat16"
        )
    ],
    "cuda": ["needs a GPU"],
}

#: These start their own ranks, or need more. Each is run by a test of its own.
ELSEWHERE = {
    "launcher": "manual/test_examples.py",
    "elastic-launch": "manual/test_examples.py",
    "jax-sharded": "adapters/jax_distributed/test_example.py",
    "mxnet": "manual/test_examples.py",
    "ray": "ray_jobs/test_example.py",
    "torch-scripts": "torch_distributed/test_frameworks.py",
    "spark": "adapters/spark_adapter/test_stages.py",
}
