"""A candidate's way to train a model, behind one interface."""

import datetime
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging import averagers, utils

import commlib.torch as hvd
from commlib.bench.train.network.candidates import Candidate
from commlib.rendezvous.interfaces import candidates

# PowerSGD starts further allreduces from its callbacks. With several buckets, Gloo's threads
# would start those in different orders on the ranks, or all wait inside them.
_ONE_BUCKET_MB = 1 << 14


class TrainingSetup(NamedTuple):
    model: Any
    optimizer: Any
    #: Leaves all ranks with the same weights.
    finish: Callable[[], None] = lambda: None
    #: Smaller tensors go uncompressed.
    min_bytes: int = 0


def start_gloo(timeout: float) -> None:
    # Gloo would go by the host's name, which often resolves to loopback.
    if interface := _interface_towards(os.environ["MASTER_ADDR"]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))


def _interface_towards(host: str) -> str | None:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which looks up the route, and sends nothing
        mine = probe.getsockname()[0]
    return next((each.interface for each in candidates("*") if each.address == mine), None)


def set_up(candidate: Candidate, model: Any, optimizer: Any) -> TrainingSetup:
    if candidate.kind == "compression":
        compression = getattr(hvd.Compression, candidate.member)
        min_bytes = 0
        if not isinstance(compression, type):
            compression = compression(**candidate.options)
            min_bytes = compression.method.min_bytes
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)
        return TrainingSetup(model, optimizer, min_bytes=min_bytes)
    if candidate.kind == "algorithm":
        algorithm = getattr(hvd.algorithms, candidate.member)(**candidate.options)
        optimizer = hvd.DistributedOptimizer(optimizer, algorithm=algorithm)
        return TrainingSetup(model, optimizer, optimizer.finish)
    if candidate.kind == "averaging":
        # With no warm-up it would spend an exchange on the first step.
        averager = averagers.PeriodicModelAverager(candidate.period, candidate.period - 1)
        optimizer.register_step_post_hook(
            lambda *_: averager.average_parameters(model.parameters())
        )
        return TrainingSetup(
            model, optimizer, lambda: utils.average_parameters(model.parameters(), dist.group.WORLD)
        )
    return TrainingSetup(_ddp(candidate, model), optimizer)


def _ddp(candidate: Candidate, model: Any) -> Any:
    megabytes = candidate.options.get("bucket_cap_mb", _ONE_BUCKET_MB)
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )
    if candidate.kind == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif candidate.kind == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, start_powerSGD_iter=2, batch_tensors_with_same_shape=True, **candidate.options
        )
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp
