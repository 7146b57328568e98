"""For each Python example of the manual: the code that it needs first, and the checks after it.

An example runs on three ranks, between `before` and `after`.
"""

from typing import NamedTuple


class Setting(NamedTuple):
    before: str
    after: str
    needs: tuple[str, ...] = ()


class Elsewhere(NamedTuple):
    """An example that starts its own ranks or needs more, and the file of the test that runs it."""

    test: str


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
ON_TENSORFLOW = "import os, numpy as np\nos.environ['KERAS_BACKEND'] = 'tensorflow'"
LEARNED = "assert np.allclose(model.get_weights()[0].ravel(), [1, 2, 3], atol=0.1)"
OWN_RANKS = Elsewhere("manual/test_examples.py")


def with_torch(before, after):
    return Setting(before, after, ("torch",))


#: An entry for each Python block of a page, in order. Text is the reason why it cannot run.
SETTINGS = {
    "README": [Setting("", "assert (gradient == 1).all()")],
    "api": [
        Setting("", "assert (total == 3).all() and (x == 1).all()"),
        Setting(COMM + "compute_something_else = int", "assert (gradient == 3).all()"),
        with_torch(
            "import torch\n" + COMM, "assert x.shape == (1024, 1024) and t.dtype is torch.bfloat16"
        ),
    ],
    "clusters": [Setting("", "assert total == 3")],
    "diagnostics": [
        Setting(
            COMM + "import json, pathlib\nPath, train = pathlib.Path, lambda comm: comm.barrier()",
            "assert json.loads(json.dumps(flight_record()))['communicators']",
        )
    ],
    "elastic": [
        OWN_RANKS,
        with_torch(TORCH + "DataLoader = torch.utils.data.DataLoader", TRAINED),
        OWN_RANKS,
    ],
    "errors": [
        # Rank 0 leaves, and goes on in a group of its own.
        Setting(
            COMM + "alone, comm = comm.split(comm.rank), comm.split(0)\n"
            "if comm.rank == 0:\n    comm = comm.close() or alone",
            "assert (total == 3 * (comm.size == 2)).all() and comm.size < 3",
        )
    ],
    "gpus": ["needs a GPU"],
    "horovod": [
        with_torch("", "assert loss < 1e-3"),
        with_torch(TORCH + "loss = torch.tensor(hvd.rank() + 0.0)", "assert loss == 1"),
        with_torch(TORCH + "x = inputs[0]", "assert even.process_set_id is None"),
        with_torch(TORCH + "this_ranks_batches = [(inputs, targets)]", TRAINED),
        with_torch(
            DISTRIBUTED + "scaler = torch.amp.GradScaler('cpu')\n"
            "loss = loss_of(model(inputs), targets)",
            TRAINED,
        ),
        OWN_RANKS,
    ],
    "jax": [
        Elsewhere("adapters/jax_distributed/test_example.py"),
        Setting("", "assert jnp.allclose(params, jnp.arange(1, 4), atol=1e-2)", ("jax", "optax")),
    ],
    "launcher": [OWN_RANKS] * 3,
    "mpi4py": [Setting("", "assert total == 4 and (u[:, 0] == max(comm.rank - 1, 0)).all()")],
    "pytorch": [
        with_torch("", "assert loss < 1e-3"),
        with_torch("", "assert loss < 0.8 and model[0].weight.to_local().shape == (8, 8)"),
        *[Elsewhere("torch_distributed/test_frameworks.py")] * 2,
    ],
    "ray-spark": [
        *[Elsewhere("ray_jobs/test_example.py")] * 3,
        *[Elsewhere("adapters/spark_adapter/test_stages.py")] * 2,
    ],
    "settings": [Setting("import commlib", "assert (comm.transport, comm.size) == ('tcp', 3)")],
    "slow-networks": [
        with_torch("", "assert loss < 0.1"),
        with_torch(TORCH, STEP + TRAINED),
        with_torch(TORCH + DDP, STEP + TRAINED),
        with_torch(
            TORCH + "compression = hvd.Compression.onebit()\n"
            "optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)\n" + STEP,
            STEP + TRAINED,
        ),
        Setting(COMM, "assert (mean == 1).all() and (values == x).all()"),
        with_torch(
            TORCH + "tensor = torch.full([3], hvd.rank() + 0.0)",
            "assert (mean == 1).all() and (total == 3).all()",
        ),
        with_torch(TORCH + "epochs, evaluate = 2, id", TRAINED),
        with_torch(
            TORCH,
            "optimizer = hvd.DistributedOptimizer(optimizer, algorithm=SignVote(1))\n"
            + STEP
            + TRAINED,
        ),
        with_torch(
            TORCH + "beta2, warmup_steps = 0.999, 100",
            "assert [round(factor(t - 1), 2) for t in (99, 200, 1000)] == [1, 1.39, 2.59]",
        ),
    ],
    "tensorflow": [
        Setting(ON_TENSORFLOW, LEARNED, ("keras", "tensorflow")),
        Setting(ON_TENSORFLOW, LEARNED, ("tensorflow",)),
        "needs a GPU",
    ],
    "tutorial": [Elsewhere("manual/test_tutorial.py")] * 4,
}
