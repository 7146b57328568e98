"""Wraps a model and its optimizer as each method needs."""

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
from commlib.rendezvous.interfaces import candidates

from .methods import TrainingMethod

# PowerSGD starts further allreduces from its callbacks. With several buckets, Gloo's threads
# would start those in different orders on the ranks, or all wait inside them.
_ONE_BUCKET_MB = 1 << 14


class TrainingSetup(NamedTuple):
    model: Any
    optimizer: Any
    #: Leaves all ranks with the same weights.
    finish: Callable[[], None] = lambda: None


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


def set_up(method: TrainingMethod, model: Any, optimizer: Any) -> TrainingSetup:
    if method.kind == "compression":
        compression = getattr(hvd.Compression, method.member)
        if not isinstance(compression, type):
            compression = compression(**method.options)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)
        return TrainingSetup(model, optimizer)
    if method.kind == "algorithm":
        algorithm = getattr(hvd.algorithms, method.member)(**method.options)
        optimizer = hvd.DistributedOptimizer(optimizer, algorithm=algorithm)
        return TrainingSetup(model, optimizer, optimizer.finish)
    if method.kind == "averaging":
        # With no warm-up it would spend an exchange on the first step.
        averager = averagers.PeriodicModelAverager(method.period, method.period - 1)
        optimizer.register_step_post_hook(
            lambda *_: averager.average_parameters(model.parameters())
        )
        return TrainingSetup(
            model, optimizer, lambda: utils.average_parameters(model.parameters(), dist.group.WORLD)
        )
    return TrainingSetup(_ddp(method, model), optimizer)


def _ddp(method: TrainingMethod, model: Any) -> Any:
    megabytes = method.options.get("bucket_cap_mb", _ONE_BUCKET_MB)
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )
    if method.kind == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method.kind == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, start_powerSGD_iter=2, batch_tensors_with_same_shape=True, **method.options
        )
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp
