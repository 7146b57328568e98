"""Telling what the program has done to gradients since a backward pass or a reduction."""

import weakref
from collections.abc import Iterable

import torch

from commlib.torch.gradient import ParameterGradient


class Snapshot:
    """It keeps no gradient alive. Like autograd, it does not see a write through `.data`."""

    def __init__(self, gradients: Iterable[ParameterGradient] = ()) -> None:
        self._entries: dict[int, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}
        self._note(gradient.parameter for gradient in gradients)

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._entries

    def retake(self, keys: Iterable[int]) -> None:
        """Take the parameters with these ids anew, if it has them."""
        self._note([self._entries[key][0] for key in keys if key in self._entries])

    def holds(self, parameter: torch.Tensor, grad: torch.Tensor) -> bool:
        """Tell whether that is the same tensor as before."""
        return (entry := self._entries.get(id(parameter))) is not None and entry[1]() is grad

    def is_dropped(self) -> bool:
        """Tell whether it has gradients, and all of them are gone."""
        entries = self._entries.values()
        return bool(entries) and all(parameter.grad is None for parameter, _, _ in entries)

    def lacks_some(self) -> bool:
        return any(parameter.grad is None for parameter, _, _ in self._entries.values())

    def is_changed(self) -> bool:
        """Tell whether a gradient was replaced by another, or changed in place."""
        return any(
            (grad := parameter.grad) is not None
            and (grad._version != version or before() is not grad)
            for parameter, before, version in self._entries.values()
        )

    def _note(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (grad := parameter.grad) is not None:
                self._entries[id(parameter)] = parameter, weakref.ref(grad), grad._version
