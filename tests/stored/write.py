"""Writes the files in this folder, with the commlib that is installed. See README.md.

The tests import the training steps from here, to go on where these runs were saved.
"""

import importlib
import json
import pickle
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import commlib

FOLDER = Path(__file__).parent

COMPRESSORS = {
    "onebit": {"scaled": True, "momentum": 0.5},
    "topk": {"k": 0.1},
    "randomk": {"k": 50, "seed": 3},
    "dithering": {"levels": 3, "partition": "natural", "norm": "l2", "seed": 4},
    "minmax": {"error_feedback": True},
}
ALGORITHMS = {
    "GradientAllReduce": {},
    "ByteGrad": {},
    "Decentralized": {"peer_selection_mode": "shift_one", "communication_interval": 2},
    "LowPrecisionDecentralized": {"communication_interval": 1},
    "QAdam": {"warmup_steps": 2},
    # After its warm-up, the result would depend on timing.
    "AsyncModelAverage": {"sync_interval_ms": 20, "warmup_steps": 5},
    "LocalSGD": {"communication_interval": 2, "outer_lr": 0.5},
}
THRESHOLDS = {"shm_ride": 4096, "shm_step": 65536, "shm_piece": 65536, "shm_direct": 1 << 40}
THRESHOLDS |= {
    "ride_total": 8192,
    "ring_piece": 98304,
    "ring_cell": 4096,
    "chain_broadcast": 1 << 24,
}

X = np.random.RandomState(0).randint(-4, 5, (8, 3)) / 4
Y = X @ [1.0, -2.0, 0.5]


def gradient(step, rank):
    """Two blocks of a codec, so that each of two ranks owns a shard."""
    return np.random.RandomState([step, rank]).randint(-99, 100, 520).astype(np.float32) / 32


def linear_model():
    import torch

    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def distributed_adam(model, algorithm):
    import torch

    import commlib.torch as hvd

    return hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1), algorithm=algorithm)


def train(model, optimizer, rank, steps):
    """Train on this rank's half of the rows, and end with the same weights on both ranks."""
    import torch

    x, y = (torch.tensor(each[rank::2], dtype=torch.float32) for each in (X, Y))
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
        optimizer.step()
    optimizer.finish()


def resume(algorithm, rank):
    """Load the algorithm's checkpoint, take two more steps, and return the weights."""
    import torch

    model = linear_model()
    optimizer = distributed_adam(model, algorithm)
    checkpoint = torch.load(FOLDER / f"algorithms/{type(algorithm).__name__}.pt")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    train(model, optimizer, rank, steps=2)
    assert optimizer.state_dict()["algorithm"]["steps"] == 5
    return model.weight[0].tolist()


def _path(name):
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    return FOLDER / name


def _write_json(name, value):
    _path(name).write_text(json.dumps(value, indent=1) + "\n")


def _write_pickle(name, value):
    _path(name).write_bytes(pickle.dumps(value, 4))


def _flight_records(comm):
    from commlib.status import flight_record

    comm.allreduce(np.ones(8, np.float32))
    with suppress(commlib.MismatchError):
        comm.allreduce(np.ones(4 + comm.rank, np.int32), "max")
    _write_json(f"flight-record/rank{comm.rank}.json", flight_record())


def _compressors(comm):
    from commlib.torch import Compression

    for name, options in COMPRESSORS.items():
        compressor = getattr(Compression, name)(min_bytes=0, **options)
        for step in range(3):
            compressor.allreduce(comm, gradient(step, comm.rank), name="w")
        np.savez_compressed(_path(f"compressors/{name}-{comm.rank}.npz"), **compressor.state_dict())
        result = compressor.allreduce(comm, gradient(3, comm.rank), name="w")
        if comm.rank == 0:
            _write_pickle(f"compressors/{name}.pkl", compressor)
            np.savez_compressed(_path(f"compressors/{name}-next.npz"), result=result)


def _algorithms(rank):
    import torch

    import commlib.torch as hvd

    algorithms = {name: getattr(hvd.algorithms, name)(**each) for name, each in ALGORITHMS.items()}
    later_weights = {}
    for name, algorithm in algorithms.items():
        model = linear_model()
        optimizer = distributed_adam(model, algorithm)
        train(model, optimizer, rank, steps=3)
        if rank == 0:
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(checkpoint, _path(f"algorithms/{name}.pt"))
        hvd.barrier()
        later_weights[name] = resume(algorithm, rank)
    if rank == 0:
        _write_pickle("algorithms/objects.pkl", algorithms)
        _write_json("algorithms/next.json", later_weights)


def _sampler(comm):
    from commlib.elastic import ElasticSampler

    sampler = ElasticSampler(range(20), seed=5)
    sampler.set_epoch(3)
    used = comm.allgather_object(list(sampler)[:4])
    sampler.record_batch(0, 4)
    if comm.rank == 0:
        _write_json("sampler.json", {"state": sampler.state_dict(), "used_by_rank": used})


def on_two_ranks():
    import commlib.torch as hvd

    with commlib.init() as comm:
        _flight_records(comm)
        _compressors(comm)
        hvd.init()
        _algorithms(comm.rank)
        _sampler(comm)


def tuning():
    from commlib.communicator.tuning import write

    about = {"ranks": 4, "hosts": 2, "transport": "shm+tcp", "commlib": commlib.__version__}
    write(str(FOLDER / "tuning.json"), THRESHOLDS, about)


def casts(*adapters):
    for adapter in adapters:
        compression = importlib.import_module(f"commlib.{adapter}").Compression
        named = {name: getattr(compression, name) for name in ("none", "fp16", "bf16")}
        _write_pickle(f"compressors/casts-{adapter}.pkl", named)


def torch_module():
    import torch

    import commlib.torch as hvd

    layer = hvd.SyncBatchNorm(2, momentum=0.25)
    layer.running_mean += torch.tensor([1.0, 2.0])
    torch.save(layer, FOLDER / "sync-batch-norm.pt")


def mxnet_optimizer():
    import mxnet as mx

    import commlib.mxnet as hvd

    hvd.init()
    options = {"gradient_predivide_factor": 2.0, "compression": hvd.Compression.fp16}
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.5), **options)
    _write_pickle("mxnet-optimizer.pkl", optimizer)


def _estimators():
    import keras
    import torch

    import commlib.keras
    import commlib.torch
    from commlib.spark.keras import KerasEstimator
    from commlib.spark.torch import TorchEstimator

    params = {"feature_cols": ["x"], "label_cols": ["y"], "epochs": 2, "batch_size": 4}
    params |= {"num_proc": 2, "random_seed": 7, "verbose": 0}
    model = linear_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    own = {"loss": torch.nn.MSELoss(), "gradient_compression": commlib.torch.Compression.fp16}
    yield "torch", TorchEstimator(model=model, optimizer=optimizer, **own, **params)

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([3]), layer])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    own = {"gradient_compression": commlib.keras.Compression.fp16}
    yield "keras", KerasEstimator(model=model, **own, **params)


def spark():
    from pyspark.sql import SparkSession

    session = SparkSession.Builder().master("local[2]").config("spark.ui.enabled", "false")
    rows = list(zip(X.tolist(), Y.tolist(), strict=True))
    frame = session.getOrCreate().createDataFrame(rows, ["x", "y"])
    for name, estimator in _estimators():
        estimator.write().overwrite().save(str(FOLDER / f"spark/{name}-estimator"))
        with tempfile.TemporaryDirectory() as store:
            model = estimator.setParams(store=store, run_id="line").fit(frame)
            last = Path(store, "runs/line/checkpoints/epoch-000002.zip")
            shutil.copy(last, FOLDER / f"spark/{name}-epoch-000002.zip")
        model.write().overwrite().save(str(FOLDER / f"spark/{name}-model"))
    for checksum in FOLDER.glob("spark/**/.*.crc"):
        checksum.unlink()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
