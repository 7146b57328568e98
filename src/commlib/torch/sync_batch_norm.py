"""Batch normalization with the statistics of all the ranks' batches together."""

from typing import Any

import torch

from commlib.torch._compat import BatchNorm
from commlib.torch.operations import allreduce_
from commlib.training import basics
from commlib.training.reduction import ReduceOp


class SyncBatchNorm(BatchNorm):
    """Batch normalization with the statistics of all the ranks' batches.

    The input has two or more axes, of which the second is the channel. The ranks' batches may
    differ in size. Another shape raises `ValueError`.

    Args:
        num_features: The number of channels.
        eps: Is added to the variance.
        momentum: The weight of a batch in the running statistics, or None for a cumulative mean.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics, for evaluation.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_shape(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"the input must have the shape [batch, {self.num_features}, ...], "
                f"not {list(input.shape)}"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if (not self.training and self.running_mean is not None) or basics.size() == 1:
            return super().forward(input)
        self._check_shape(input)
        count, mean, variance = _statistics(input.detach())
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            momentum = self.momentum
            if momentum is None:
                momentum = 1 / self.num_batches_tracked.to(self.running_mean.dtype)
            unbiased = variance * count / (count - 1).clamp(min=1)
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
            self.running_var.lerp_(unbiased.to(self.running_var.dtype), momentum)
        scale = (variance + self.eps).rsqrt()
        return _Normalize.apply(input, self.weight, self.bias, count, mean, scale)


def _other_axes(x: torch.Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.to(x.dtype).reshape(-1, *[1] * (x.dim() - 2))


def _statistics(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each channel's count, mean and variance over all ranks, without waiting for a GPU."""
    # Sums, to which a rank that has joined adds nothing; in float64, because they nearly cancel.
    sums = x.new_zeros((3, x.shape[1]), dtype=torch.float64)
    if x.numel():
        variance, mean = torch.var_mean(_widened(x), _other_axes(x), correction=0)
        mean = mean.double()
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        sums *= x.numel() // x.shape[1]
    count, total, squares = allreduce_(sums, op=ReduceOp.Sum)
    count = count.clamp(min=1)
    mean = total / count
    return count, mean, (squares / count - mean**2).clamp(min=0)


class _Normalize(torch.autograd.Function):  # type: ignore[misc]
    """One node, so that only the input is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        count: torch.Tensor,
        mean: torch.Tensor,
        scale: torch.Tensor,
    ) -> torch.Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(input, count, mean, scale, gain)
        x = _widened(input)
        result = (x - _by_channel(mean, x)).mul_(_by_channel(gain, x))
        return (result if bias is None else result.add_(_by_channel(bias, x))).to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, count, mean, scale, gain = ctx.saved_tensors
        x, grad = _widened(input), _widened(grad)
        normal = (x - _by_channel(mean, x)).mul_(_by_channel(scale, x))
        # These two stay unreduced, for the optimizer to reduce with the other gradients.
        of_weight, of_bias = (grad * normal).sum(_other_axes(x)), grad.sum(_other_axes(x))
        slope, shift = allreduce_(torch.stack([of_weight, of_bias]), op=ReduceOp.Sum) / count
        of_input = normal.mul_(_by_channel(-slope, x)).add_(grad).sub_(_by_channel(shift, x))
        grads = of_input.mul_(_by_channel(gain, x)), of_weight, of_bias, None, None, None
        return tuple(
            g if needed else None for g, needed in zip(grads, ctx.needs_input_grad, strict=True)
        )
