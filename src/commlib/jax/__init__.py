"""commlib for JAX: collectives over pytrees, which work under `jit`, `grad` and `vmap`.

    import commlib.jax as hvd

    hvd.init()
    params = hvd.broadcast(params, root_rank=0)
    optimizer = hvd.DistributedOptimizer(optax.adam(1e-3))

docs/jax.md is the manual.
"""

from commlib.training.requirements import require

require("jax", "0.6", conda="commlib-jax", pip="jax")

from commlib.jax import distributed, elastic, host  # noqa: E402
from commlib.jax.byteps import push_pull  # noqa: E402
from commlib.jax.compression import Compression  # noqa: E402
from commlib.jax.host import in_order, join  # noqa: E402
from commlib.jax.optimizers import DistributedOptimizer, allreduce_gradients  # noqa: E402
from commlib.jax.trees import allgather, allreduce, alltoall, broadcast, reducescatter  # noqa: E402
from commlib.training import basics  # noqa: E402
from commlib.training.basics import *  # noqa: E402, F403
from commlib.training.byteps import declare  # noqa: E402

add_process_set = in_order(basics.add_process_set)
allgather_object = in_order(basics.allgather_object)
barrier = in_order(basics.barrier)
broadcast_object = in_order(basics.broadcast_object)
remove_process_set = in_order(basics.remove_process_set)
shutdown = host.shutdown

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "allgather",
    "allreduce",
    "allreduce_gradients",
    "alltoall",
    "broadcast",
    "distributed",
    "elastic",
    "join",
    "reducescatter",
]
__all__ += basics.__all__
__all__ += ["declare", "push_pull"]  # BytePS's
