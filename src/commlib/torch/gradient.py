"""One parameter's gradient, which is stored in a bucket once the buckets are laid out."""

from collections.abc import Callable
from typing import Any

import torch

from commlib.torch._compat import storage_address, use_count
from commlib.torch.arrays import dtype_name
from commlib.torch.rescaling import rescale
from commlib.torch.sparse import sparse_allreduce_async
from commlib.torch.tensors import device_ops_of, restore
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp

# Where a storage is plain memory, so that a slice of it is a storage too. On other devices the
# program gets copies of what is in the buckets.
_DEVICES_WITH_ADDRESSES = "cpu", "cuda"


class ParameterGradient:
    """The engine's `Gradient`. It is valid until the parameter's type, shape or device changes."""

    def __init__(
        self,
        parameter: torch.Tensor,
        name: str,
        group: int | None,
        *,
        sparse_as_dense: bool,
        op: ReduceOp,
        process_set: ProcessSet,
    ) -> None:
        self.device_ops = device_ops_of(parameter, name)
        self.dtype, self.shape = dtype_name(parameter.dtype), tuple(parameter.shape)
        self.group = group
        self.slot: Any = None
        self._own_slot: Any = None  # in the bucket, even while `slot` is redirected
        self._storage: Any = None  # of `_own_slot`, if the program may view it
        self._is_viewed = False  # whether `parameter.grad` is a view of `slot`
        self._address = self._own_uses = 0
        self.parameter = parameter
        self._form = parameter.dtype, parameter.device, parameter.shape, parameter.stride()
        self._device_type = parameter.device.type
        self._sparse_as_dense, self._op, self._process_set = sparse_as_dense, op, process_set
        # Autograd and the fused optimizers want a gradient to be laid out as its parameter is.
        model = torch.empty_like(parameter, device="meta")
        self._strides = model.stride()
        # Ranks whose layouts differ would add the wrong elements, so the layout is in the name.
        self.name = name if model.is_contiguous() else f"{name} with strides {self._strides}"

    def is_current(self) -> bool:
        p = self.parameter
        return (p.dtype, p.device, p.shape, p.stride()) == self._form

    def is_expected(self) -> bool:
        return bool(self.parameter.requires_grad)

    def sparse_axes(self) -> int | None:
        grad = self.parameter.grad
        if grad is None:
            return None
        return grad.sparse_dim() if grad.is_sparse and not self._sparse_as_dense else 0

    def attach(self, slot: Tensor | None) -> None:
        self._own_slot = self._storage = None
        self._address = 0
        if slot is not None and self._device_type in _DEVICES_WITH_ADDRESSES:
            own = self._own_slot = self._with_own_storage(slot)
            self._storage, self._address = own.untyped_storage(), own.data_ptr()
            self._own_uses = use_count(storage_address(self._storage))
        elif slot is not None:
            self._own_slot = self._shaped(slot)
        self.redirect(None)

    def is_aliased(self) -> bool:
        if (storage := self._storage) is None:
            return False
        if storage.data_ptr() != self._address:
            return True  # `share_memory_` has moved it out of the bucket
        uses = use_count(storage_address(storage)) - self._own_uses
        if uses != 1:
            return uses > 1
        return (grad := self.parameter.grad) is None or not self._is_in_bucket(grad)

    def redirect(self, slot: Tensor | None) -> None:
        self.slot = self._own_slot if slot is None else self._shaped(slot)
        self._is_viewed = slot is None and self._storage is not None

    def stage(self) -> bool:
        grad = self.parameter.grad
        if grad is None or not self.is_current():
            self.slot.zero_()
            return False
        if not (self._is_viewed and self._is_in_bucket(grad)):
            if grad.is_sparse:
                self.slot.zero_().add_(grad.detach())
            else:
                self.slot.copy_(grad.detach())
            if self._is_viewed and not (grad.requires_grad or self.sparse_axes()):
                self._set_grad_to_view()
        rescale(self.parameter, self.slot)
        return True

    def collect(self) -> None:
        # It runs with cold caches, where each call into PyTorch costs about a microsecond.
        parameter = self.parameter
        grad = parameter.grad
        if grad is None or grad.is_sparse or grad.requires_grad:
            self.stage()
        elif not self._is_viewed:
            self.slot.copy_(grad)
        elif grad.data_ptr() != self._address:
            self.slot.copy_(grad)
            self._set_grad_to_view()

    def publish(self, sparse_axes: int) -> None:
        grad = self.parameter.grad
        if sparse_axes:
            self.parameter.grad = self.slot.to_sparse(sparse_axes)
        elif grad is not None and grad.requires_grad and not grad.is_sparse:
            grad.data.copy_(self.slot)  # it keeps the graph that create_graph gave it
        elif grad is not None and self._is_in_bucket(grad):
            if not self._is_viewed:
                grad.data.copy_(self.slot)
        elif self._is_viewed:
            self._set_grad_to_view()
        else:
            # Not a view, with which a small gradient that is kept would keep a whole bucket.
            self.parameter.grad = self.slot.clone()

    def exchange_sparse(self, name: str, sparse_axes: int) -> Callable[[], None]:
        parameter, grad = self.parameter, self.parameter.grad
        if grad is None:
            indices = parameter.new_empty((sparse_axes, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *self.shape[sparse_axes:]))
            grad = torch.sparse_coo_tensor(indices, values, self.shape, check_invariants=False)
        wait = sparse_allreduce_async(grad, name, self._op, self._process_set)

        def finish() -> None:
            parameter.grad = wait()

        return finish

    def _shaped(self, slot: Tensor) -> torch.Tensor:
        return restore(slot).as_strided(self.shape, self._strides)

    def _with_own_storage(self, slot: Tensor) -> torch.Tensor:
        """Return the slot with a storage of its own, so that its views can be counted."""
        flat = restore(slot)
        start = flat.storage_offset() * flat.element_size()
        storage = flat.untyped_storage()[start : start + flat.nbytes]
        return flat.new_empty(0).set_(storage, 0, self.shape, self._strides)

    def _is_in_bucket(self, grad: torch.Tensor) -> bool:
        return not grad.is_sparse and grad.data_ptr() == self._address

    def _set_grad_to_view(self) -> None:
        # An alias, because `Module.to` and `grad.data = ...` point a tensor at other memory.
        self.parameter.grad = self.slot.data
