"""Keeping a gradient's value when it is averaged again while some ranks have joined.

Those ranks contribute zeros, so each further average would multiply what has already been averaged
by the share of the ranks that are present. That part is therefore divided by the share first.
"""

import functools
import weakref
from collections.abc import Iterable

import torch

from commlib.torch._compat import not_traced


class Rescaling:
    """A factor that is applied once, just before the gradient is added to or sent."""

    def __init__(self, parameter: torch.Tensor, factor: float) -> None:
        self.parameter, self.factor = parameter, factor
        _pending[id(parameter)] = self
        if parameter.requires_grad:
            # Unlike a hook on the tensor, this does not run for `torch.autograd.grad`.
            with torch.inference_mode(False):
                self._accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
            hook = functools.partial(_before_adding, id(parameter))
            weakref.finalize(self, self._accumulator.register_prehook(hook).remove)


# By the parameter's id, since several optimizers may average the same gradient.
_pending: weakref.WeakValueDictionary[int, Rescaling] = weakref.WeakValueDictionary()


def rescale(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """Apply a pending factor to `values`: the gradient, or its copy that is to be averaged."""
    if (rescaling := _pending.pop(id(parameter), None)) is not None:
        values.mul_(rescaling.factor)


def cancel_rescaling(keys: Iterable[int]) -> None:
    """Cancel it for the parameters with these ids, whose gradients were used or dropped."""
    for key in keys if _pending else ():
        _pending.pop(key, None)


@not_traced
def _before_adding(key: int, _: object) -> None:
    rescaling = _pending.pop(key, None)
    if rescaling is not None and (grad := rescaling.parameter.grad) is not None:
        grad.data.mul_(rescaling.factor)
