"""Reducing sparse tensors: every rank gathers all the entries."""

from collections.abc import Callable

import torch

from commlib.torch import submission
from commlib.torch._compat import sparse_indices, sparse_values
from commlib.torch.arrays import dtype_name
from commlib.training import collectives, integer_mean
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure


@rejects_on_failure("allgather")
def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start to reduce a sparse tensor, by gathering every rank's entries.

    Args:
        tensor: This rank's sparse COO tensor.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: `Average` or `Sum`.
        process_set: The ranks that take part.

    Returns:
        A function that waits, and returns the sparse result.

    Raises:
        TypeError: `tensor` is not a sparse COO tensor.
        ValueError: `op` is another reduction.
    """
    what = name or "the tensor"
    if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
        raise TypeError(f"{what} must be a sparse COO tensor")
    op = collectives.choose_op(op, None)
    if op not in (ReduceOp.Average, ReduceOp.Sum):
        raise ValueError(f"{what} is sparse, so it can only be summed or averaged, not {op.name}")
    # Not coalesced, which would wait for a GPU.
    tensor = tensor.detach()
    shape, size = tensor.shape, process_set.negotiator().size
    # An empty tensor has the ranks compare their shapes, which the entries do not show.
    entries = sparse_values(tensor)
    parts = [sparse_indices(tensor).T, entries, entries.new_empty((0, *shape))]
    handle = submission.allgather(parts, name, process_set).in_background(list)

    def wait() -> torch.Tensor:
        indices, values, _ = handle.tensors()
        if op == ReduceOp.Average and integer_mean.is_integer(dtype_name(values.dtype)):
            return _integer_mean(indices.T, values, shape, size)
        if op == ReduceOp.Average:
            values = values / size
        return torch.sparse_coo_tensor(
            indices.T.contiguous(), values, shape, check_invariants=False
        )

    return wait


def _integer_mean(
    indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, size: int
) -> torch.Tensor:
    """The entries at one index are added first, since each cannot be rounded by itself."""
    dtype = dtype_name(values.dtype)
    limbs = torch.stack(integer_mean.limbs(values.long(), dtype), -1)
    terms = torch.sparse_coo_tensor(
        indices, limbs, (*shape, limbs.shape[-1]), check_invariants=False
    )
    sums = terms.coalesce()
    means = integer_mean.mean(sums.values(), dtype, size).to(values.dtype)
    return torch.sparse_coo_tensor(sums.indices(), means, shape, check_invariants=False)
