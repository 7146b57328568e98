"""The compressed allreduce as an operation of the engine, which matches by name."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from commlib.communicator import Communicator
from commlib.training import collectives
from commlib.training.compression import LossyCompressor
from commlib.training.compression.codecs import check_real_floats
from commlib.training.device_ops import HOST, DeviceOps, Tensor
from commlib.training.negotiator import Negotiator
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.servers import compressed
from commlib.training.signatures import Signature

_CORE_OPS = {ReduceOp.Average: "mean", ReduceOp.Sum: "sum"}
_SUSPICIOUS_STREAK = 5
# For each name, how many calls in a row have had an unused compressor.
_streaks: weakref.WeakKeyDictionary[Negotiator, dict[str, int]] = weakref.WeakKeyDictionary()


def check(compression: Any, op: int) -> None:
    """Raise if an optimizer cannot use this `compression`, of either kind."""
    if isinstance(compression, LossyCompressor):
        if op not in _CORE_OPS:
            name = compression.method.codec.name
            raise ValueError(f"Compression.{name}() needs Average or Sum, not {ReduceOp(op).name}")
    elif not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be a compressor, such as Compression.fp16 or Compression.onebit() "
            f"with its parentheses, not {compression!r}"
        )


def allreduce_for(compression: Any, keys: Sequence[str]) -> Callable[..., Operation[list[Tensor]]]:
    """Return the engine's allreduce that suits `compression`: the lossy one, or the exact one."""
    if isinstance(compression, LossyCompressor):
        return functools.partial(allreduce, compressor=compression, keys=keys)
    return collectives.allreduce


def allreduce(
    tensors: Sequence[Tensor],
    *,
    compressor: LossyCompressor,
    keys: Sequence[str],
    name: str,
    names: Sequence[str],
    op: ReduceOp = ReduceOp.Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
    outs: Sequence[Tensor] | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    device_ops: DeviceOps = HOST,
) -> Operation[list[Tensor]]:
    """As `collectives.allreduce`. A GPU's tensors go through the host.

    The ranks must agree on `names`. `keys` identify each tensor's residuals, on this rank only.
    """
    negotiator = process_set.negotiator()
    with collectives.rejecting_on_failure("allreduce", name, process_set):
        check(compressor, op)
        specs = tuple(
            (each, *device_ops.describe(x)) for each, x in zip(names, tensors, strict=True)
        )
        for each, dtype, _ in specs:
            check_real_floats(each or name, dtype)
        # Sums are made in float32, which needs no prescaling to stay in range.
        factor = float(prescale * postscale)
    _warn_if_always_new(negotiator, name, compressor)

    def body(comm: Communicator) -> list[Tensor]:
        arrays = [device_ops.to_host(x) for x in tensors]
        destinations = outs if device_ops is HOST else None
        results = compressor.grouped_allreduce(
            comm,
            arrays,
            _CORE_OPS[op],
            names=keys,
            outs=destinations,
            factor=factor,
            server_sum=compressed.server_sum(negotiator.servers),
        )
        if device_ops is HOST:
            return results
        return list(map(device_ops.from_host, results, outs or [None] * len(results)))

    arguments = (("op", op.name), *compressor.method.arguments, ("factor", factor))
    key = f"allreduce {name!r}"
    signature = Signature(key, priority, "allreduce", device_ops.device, arguments, specs)
    return negotiator.submit(signature, body, device_ops, [*tensors, *(outs or ())])


def _warn_if_always_new(negotiator: Negotiator, name: str, compressor: LossyCompressor) -> None:
    """A gradient tape is wrapped in every step, and users may make its compressor there too."""
    streaks = _streaks.setdefault(negotiator, {})
    streaks[name] = 0 if compressor.has_state else streaks.get(name, 0) + 1
    if streaks[name] == _SUSPICIOUS_STREAK:
        warnings.warn(
            f"{name!r} gets a new compressor in every step, so what one leaves out is never "
            f"sent: call Compression.{compressor.method.codec.name}() once, before the loop",
            stacklevel=2,
        )
