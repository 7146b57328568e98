"""`join`, which also gives the ranks that missed an optimizer's steps the result of those steps."""

import weakref
from collections.abc import Iterator, Mapping

import torch

from commlib.torch.accelerator import current_accelerator_ops
from commlib.torch.cuda import cuda_ops
from commlib.torch.state import broadcast_optimizer_state, broadcast_parameters
from commlib.torch.wrappers import AdasumWrapper, AveragingWrapper
from commlib.training import basics, collectives
from commlib.training.device_ops import DeviceOps
from commlib.training.process_sets import global_process_set

_optimizers: weakref.WeakSet[AdasumWrapper | AveragingWrapper] = weakref.WeakSet()


def sync_after_join(optimizer: AdasumWrapper | AveragingWrapper) -> None:
    """Register an optimizer of the global process set that keeps the ranks' weights equal."""
    _optimizers.add(optimizer)


def join(device: int = -1) -> int:
    """Add zeros to the other ranks' allreduces until all ranks have joined.

    Ranks that missed steps of a `DistributedOptimizer` then get its weights and state.

    Args:
        device: This rank's GPU, or -1 for the current one. It matters only if the other ranks
            reduce tensors on GPUs.

    Returns:
        The last rank to join.

    Raises:
        CommError: A rank failed or timed out.
    """
    ops_by_device: Mapping[str, DeviceOps] = {}
    if device_ops := current_accelerator_ops(device):
        ops_by_device = {device_ops.device: device_ops}
    elif device >= 0 or torch.cuda.is_initialized():
        ops_by_device = _LazyCudaOps(device if device >= 0 else torch.cuda.current_device())
    negotiator = global_process_set.negotiator()
    before = negotiator.uneven_joins
    last = collectives.join(ops_by_device).wait()
    if negotiator.uneven_joins != before:
        _sync_optimizers(last)  # the last rank to join has missed no operation
    return last


class _LazyCudaOps(Mapping[str, DeviceOps]):
    """A GPU's DeviceOps, which starts CUDA only if it is needed."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __getitem__(self, device: str) -> DeviceOps:
        if device != "cuda":
            raise KeyError(device)
        return cuda_ops(self._index)

    def __iter__(self) -> Iterator[str]:
        yield "cuda"

    def __len__(self) -> int:
        return 1


def _sync_optimizers(root: int) -> None:
    named = {x._name: x for x in _optimizers if x._name and x._check and x._check.is_on}
    gathered = basics.allgather_object(
        {name: optimizer._steps_since_join for name, optimizer in named.items()}, "steps"
    )
    # One that the program has dropped may be gone on only some ranks.
    for name in sorted(set(named).intersection(*gathered)):
        optimizer = named[name]
        optimizer._steps_since_join = 0
        if len({steps[name] for steps in gathered}) == 1:
            continue
        broadcast_parameters(optimizer._trained(), root)
        if not isinstance(optimizer, AdasumWrapper):  # whose state is each rank's own
            broadcast_optimizer_state(optimizer, root)
