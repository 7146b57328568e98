"""Hooks that report each new gradient, for a list of parameters that may change."""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from commlib.torch.gradient import ParameterGradient

# Takes a parameter and its position in the list.
GradientFactory = Callable[[torch.Tensor, int], ParameterGradient]


class GradientHooks:
    """The hooks are removed when this object is collected, so a dropped optimizer leaves none."""

    def __init__(self, describe: GradientFactory) -> None:
        self._describe = describe
        # The keys are the parameters' ids, since hashing a tensor calls Python.
        self._gradients: dict[int, ParameterGradient] = {}  # which keep their parameters alive
        self._hooks: dict[int, Any] = {}
        weakref.finalize(self, _remove, self._hooks, self._hooks.keys())

    def on_gradient(self, gradient: ParameterGradient) -> None:
        """Handle a gradient that a backward pass has just added to."""
        raise NotImplementedError

    def overlaps(self, other: "GradientHooks") -> bool:
        shared = self._gradients.keys() & other._gradients.keys()
        return any(self._gradients[key].is_expected() for key in shared)

    def track(
        self, parameters: Iterable[torch.Tensor], checked: Container[ParameterGradient] = ()
    ) -> list[ParameterGradient]:
        """Register the parameters that were added or moved, and return all the gradients.

        Those in `checked` have just been found to be current.
        """
        current = {}
        for position, parameter in enumerate(parameters):
            key = id(parameter)
            gradient = self._gradients.get(key)
            if gradient is None or not (gradient in checked or gradient.is_current()):
                gradient = self._describe(parameter, position)
            current[key] = gradient
            if key not in self._hooks and _can_be_trained(parameter):
                self._hook(parameter)
        _remove(self._hooks, self._hooks.keys() - current.keys())
        self._gradients = current
        return list(current.values())

    def _hook(self, parameter: torch.Tensor) -> None:
        owner, key = weakref.ref(self), id(parameter)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def hook(_: torch.Tensor) -> None:
            if (hooks := owner()) is not None:
                hooks.on_gradient(hooks._gradients[key])

        # A frozen parameter too, since the program may unfreeze it just before a backward pass.
        was_trained = parameter.requires_grad
        self._hooks[key] = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(was_trained)


def _can_be_trained(parameter: torch.Tensor) -> bool:
    is_inexact = parameter.is_floating_point() or parameter.is_complex()
    return bool(parameter.requires_grad or (is_inexact and not parameter.is_inference()))


def _remove(hooks: dict[int, Any], keys: Iterable[int]) -> None:
    for key in list(keys):
        hooks.pop(key).remove()
