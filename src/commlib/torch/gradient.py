"""One parameter's gradient, which lives in its bucket once it has one."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from commlib.torch.arrays import dtype_name
from commlib.torch.sparse import sparse_allreduce_async
from commlib.torch.tensors import restore, space_of
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp
from commlib.training.spaces import Tensor


def _read_reference_count(address: int) -> int:
    """In the releases that need this, it follows the pointer to the virtual functions."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


# How many tensors view a storage. PyTorch has no public way to ask, and 2.5 one only with CUDA.
_count_uses = getattr(torch._C, "_storage_Use_Count", _read_reference_count)


class ParameterGradient:
    """The engine's `Gradient`. It serves until the parameter changes its type, shape or device."""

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
        self.space = space_of(parameter, name)
        self.dtype, self.shape = dtype_name(parameter.dtype), tuple(parameter.shape)
        self.group = group
        self.place: Any = None
        self._own_place: Any = None  # in the bucket, while `place` may be diverted
        self._storage: Any = None  # of that
        self._address = self._own_uses = 0
        self.parameter = parameter
        self._form = parameter.dtype, parameter.device, parameter.shape, parameter.stride()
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

    def attach(self, place: Tensor | None) -> None:
        if place is None:
            self.place = self._own_place = self._storage = None
            self._address = 0
            return
        self.place = self._own_place = self._shaped(place)
        self._storage, self._address = self.place.untyped_storage(), self.place.data_ptr()
        self._own_uses = _count_uses(self._storage._cdata)

    def is_kept(self) -> bool:
        storage = self._storage
        if storage.data_ptr() != self._address:
            return True  # `share_memory_` has moved it out of the bucket
        uses: int = _count_uses(storage._cdata) - self._own_uses
        if uses != 1:
            return uses > 1
        return (grad := self.parameter.grad) is None or not self._is_in_bucket(grad)

    def divert(self, place: Tensor | None) -> None:
        self.place = self._own_place if place is None else self._shaped(place)

    def stage(self) -> bool:
        grad = self.parameter.grad
        if grad is None or not self.is_current():
            self.place.zero_()
            return False
        is_diverted = self.place is not self._own_place
        if is_diverted or not self._is_in_bucket(grad):
            if grad.is_sparse:
                self.place.zero_().add_(grad.detach())
            else:
                self.place.copy_(grad.detach())
            if not (is_diverted or grad.requires_grad or self.sparse_axes()):
                self._hand_out()
        return True

    def collect(self) -> None:
        # It runs with cold caches, where each call into PyTorch costs about a microsecond.
        parameter = self.parameter
        grad = parameter.grad
        if grad is None or grad.is_sparse or grad.requires_grad:
            self.stage()
        elif self.place is not self._own_place:
            self.place.copy_(grad)
        elif grad.data_ptr() != self._address:
            self.place.copy_(grad)
            self._hand_out()

    def publish(self, sparse_axes: int) -> None:
        grad = self.parameter.grad
        if sparse_axes:
            self.parameter.grad = self.place.to_sparse(sparse_axes)
        elif grad is not None and grad.requires_grad and not grad.is_sparse:
            grad.data.copy_(self.place)  # it keeps the graph that create_graph gave it
        elif grad is not None and self._is_in_bucket(grad):
            if self.place is not self._own_place:
                grad.data.copy_(self.place)
        elif self.place is self._own_place:
            self._hand_out()
        else:
            # Not a view, with which a small gradient that is kept would keep a whole bucket.
            self.parameter.grad = self.place.clone()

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

    def _shaped(self, place: Tensor) -> torch.Tensor:
        """Give it a storage of its own over the same memory, whose users can be counted."""
        flat = restore(place)
        start = flat.storage_offset() * flat.element_size()
        storage = flat.untyped_storage()[start : start + flat.nbytes]
        return flat.new_empty(0).set_(storage, 0, self.shape, self._strides)

    def _is_in_bucket(self, grad: torch.Tensor) -> bool:
        return not grad.is_sparse and grad.data_ptr() == self._address

    def _hand_out(self) -> None:
        # An alias, because `Module.to` and `grad.data = ...` point a tensor at other memory.
        self.parameter.grad = self.place.data
