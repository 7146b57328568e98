"""BytePS's DistributedDataParallel, which needs no process group of PyTorch's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from commlib.torch._compat import not_traced, tree_leaves
from commlib.torch.gradient import ParameterGradient
from commlib.torch.state import broadcast_parameters
from commlib.torch.synchronizer import GradientSynchronizer
from commlib.torch.tensors import to_host
from commlib.training import basics
from commlib.training.process_sets import global_process_set
from commlib.training.reducer import Reducer
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck


class DistributedDataParallel(torch.nn.Module):  # type: ignore[misc]
    """Gives all ranks rank 0's weights, and averages the gradients within each backward pass.

    Use it with a plain optimizer.

    Args:
        module: The model. It and its inputs must already be on this rank's device.
        device_ids: None, or a list of this rank's one device.
        broadcast_buffers: Whether to broadcast rank 0's buffers before each training pass.

    Raises:
        ValueError: `device_ids` does not name exactly one device.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[Any] | None = None,
        broadcast_buffers: bool = True,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) != 1:
            raise ValueError(f"device_ids must name this rank's one device, not {device_ids}")
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self.require_backward_grad_sync = True
        self._synchronizer = _ModuleSynchronizer(module)
        broadcast_parameters(module.state_dict(), 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_syncing = self.require_backward_grad_sync
        if not torch.is_grad_enabled() or self._synchronizer.is_inherited:
            return self.module(*args, **kwargs)
        self._synchronizer.prepare(is_syncing)
        buffers = [(name, x.data) for name, x in self.module.named_buffers()]
        # Not in evaluation, which one rank may do alone.
        if self.training and self.broadcast_buffers and is_syncing and buffers:
            broadcast_parameters(buffers, 0)
        result = self.module(*args, **kwargs)
        if is_syncing:
            self._synchronizer.resume_at(result)
        return result

    def synchronize(self) -> None:
        """Finish the reduction of a backward pass that failed. Any other has finished its own.

        Raises:
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
        self._synchronizer.end_step()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a context in which the gradients add up on their own rank, unreduced."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


class _ModuleSynchronizer(GradientSynchronizer):
    """Averages a module's gradients. With no optimizer in view, each backward pass is a step."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._names = names = {parameter: name for name, parameter in module.named_parameters()}

        def describe(parameter: torch.Tensor, position: int) -> ParameterGradient:
            return ParameterGradient(
                parameter,
                names[parameter],
                None,
                sparse_as_dense=False,
                op=ReduceOp.Average,
                process_set=global_process_set,
            )

        self._replicas = ReplicaCheck("a module")
        super().__init__(
            Reducer(), describe, self._all_parameters, self._compare_weights, self._replicas
        )

    @not_traced
    def prepare(self, is_syncing: bool) -> None:
        self.is_paused = not is_syncing
        self.note_step()
        self.reducer.forget_passes()
        self.refresh()

    @not_traced
    def resume_at(self, result: Any) -> None:
        """Average a backward pass through `result`, even if `no_sync` has been used since."""
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(self._resume)

    def try_to_reduce(self) -> bool:
        # It is never postponed, since there is no `step` that would finish it.
        self._reduce()
        basics.await_devices()  # nor is there a `step` that would notice an aborted call
        self.compare_if_due()
        return True

    @not_traced
    def _resume(self, _: object) -> None:
        self.is_paused = self.is_inherited

    def _forget_values(self) -> None:
        """Keep them, since the next backward pass may add to the gradients."""

    def _all_parameters(self) -> list[torch.Tensor]:
        return list(self._names)

    def _compare_weights(self) -> None:
        trained = [(name, p) for p, name in self._names.items() if p.requires_grad]
        self._replicas.compare(trained, to_host)
