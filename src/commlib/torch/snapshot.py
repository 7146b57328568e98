"""Telling what the program has done to gradients since a backward pass or a reduction."""

import weakref
from collections.abc import Iterable

import torch

from commlib.torch._compat import sparse_values, version_of
from commlib.torch.gradient import ParameterGradient


class Snapshot:
    """The identity and version of each gradient. It keeps no gradient alive."""

    def __init__(self, gradients: Iterable[ParameterGradient] = ()) -> None:
        self._entries: dict[int, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}
        self._norms: dict[int, torch.Tensor] = {}
        self._note(gradient.parameter for gradient in gradients)

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._entries

    def measure(self, gradients: Iterable[ParameterGradient]) -> None:
        """Keep their norms, because autograd records neither `unscale_` nor a write to `.data`."""
        parameters = (gradient.parameter for gradient in gradients)
        self._norms = {id(p): _norm(p.grad) for p in parameters if p in self}

    def retake(self, keys: Iterable[int]) -> None:
        """Record again the known parameters among these ids, and forget their norms."""
        parameters = [self._entries[key][0] for key in keys if key in self._entries]
        self._note(parameters)
        for parameter in parameters:
            self._norms.pop(id(parameter), None)

    def holds(self, parameter: torch.Tensor, grad: torch.Tensor) -> bool:
        """Return whether `grad` is the tensor that was recorded for `parameter`."""
        return (entry := self._entries.get(id(parameter))) is not None and entry[1]() is grad

    def is_dropped(self) -> bool:
        """Return whether gradients were recorded, and all of them are now None."""
        entries = self._entries.values()
        return bool(entries) and all(parameter.grad is None for parameter, _, _ in entries)

    def cleared(self, reached: torch.Tensor) -> set[int]:
        """Return the ids of the parameters whose gradients were dropped or zeroed in place.

        A backward pass has since added to the gradient of `reached`, so that one counts as
        cleared only if another does too.
        """
        found, written = set(), {}
        for key, (parameter, _, version) in self._entries.items():
            if (grad := parameter.grad) is None:
                found.add(key)
            elif version_of(grad) != version and parameter is not reached:
                written[key] = grad
        if not any(_values(grad).any() for grad in written.values()):
            found.update(written)
        if found and (entry := self._entries.get(id(reached))):
            _, before, version = entry
            if version_of(reached.grad) > version + 1 or before() is not reached.grad:
                found.add(id(reached))
        return found

    def is_changed(self) -> bool:
        """Return whether a gradient was replaced by another, or changed in place."""
        return any(
            (grad := parameter.grad) is not None
            and (version_of(grad) != version or before() is not grad or self._differs(key, grad))
            for key, (parameter, before, version) in self._entries.items()
        )

    def _differs(self, key: int, grad: torch.Tensor) -> bool:
        if (norm := self._norms.get(key)) is None:
            return False
        return not torch.allclose(_norm(grad), norm, rtol=0, atol=0, equal_nan=True)

    def _note(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (grad := parameter.grad) is not None:
                self._entries[id(parameter)] = parameter, weakref.ref(grad), version_of(grad)


def _values(grad: torch.Tensor) -> torch.Tensor:
    return sparse_values(grad.detach()) if grad.is_sparse else grad.detach()


def _norm(grad: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if grad.element_size() < 4 else None
    return torch.linalg.vector_norm(_values(grad), dtype=dtype)
