"""What a rank that has joined contributes to the others' operations."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from commlib.communicator import Communicator
from commlib.errors import CommError, MismatchError
from commlib.training.compression import LossyCompressor
from commlib.training.compression.method import Method
from commlib.training.device_ops import HOST, DeviceOps, numpy_dtype
from commlib.training.options import EngineOptions
from commlib.training.reduction import ReduceOp, Reduction
from commlib.training.servers import compressed
from commlib.training.servers.client import ServerClient
from commlib.training.signatures import Signature


def take_part(
    signature: Signature,
    comm: Communicator,
    ops_by_device: Mapping[str, DeviceOps],
    options: EngineOptions,
    compressors: dict[tuple[str, Method], LossyCompressor],
    servers: ServerClient | None,
) -> None:
    """Contribute values that leave the result unchanged to an allreduce.

    `compressors` keeps the residuals of the shards that this rank sums while it has joined.
    """
    specs: Any = signature.specs
    arguments = dict(signature.arguments)
    if "compression" in arguments:
        method = Method.from_arguments(arguments)
        compressor = compressors.setdefault(
            (signature.key, method), LossyCompressor(**method.fields)
        )
        zeros = [np.zeros(shape, numpy_dtype(dtype)) for _, dtype, shape in specs]
        names = [str(index) for index in range(len(specs))]
        total = "sum" if arguments["op"] == ReduceOp.Sum.name else "mean"
        with contextlib.suppress(MismatchError):  # the active ranks raise it
            compressor.grouped_allreduce(
                comm,
                zeros,
                total,
                names=names,
                outs=zeros,
                factor=arguments["factor"],
                server_sum=compressed.server_sum(servers),
            )
        return
    device_ops = HOST if signature.device == "cpu" else ops_by_device.get(signature.device)
    if device_ops is None:
        raise CommError(f"{signature.key} is on a GPU: pass this rank's device to join()")
    op = ReduceOp[arguments["op"]]
    # Scaling would change an identity value, and this rank does not need the result.
    reduction = Reduction(op, 1, 1, device_ops, servers)
    with device_ops.side_stream(device_ops.record_event(), ()):
        tensors = [
            device_ops.from_host(np.full(shape, _identity(op, dtype), numpy_dtype(dtype)))
            for _, dtype, shape in specs
        ]
        try:
            reduction.allreduce_group(
                comm, tensors, specs, [None] * len(specs), options.fusion_threshold
            )
        except (MismatchError, TypeError):
            return  # the active ranks raise it


def _identity(op: ReduceOp, dtype: str) -> float | int:
    if op not in (ReduceOp.Min, ReduceOp.Max):
        return int(op == ReduceOp.Product)
    if dtype == "bool":
        return op == ReduceOp.Min
    if "int" in dtype:
        return int(np.iinfo(dtype).max if op == ReduceOp.Min else np.iinfo(dtype).min)
    return math.inf if op == ReduceOp.Min else -math.inf
