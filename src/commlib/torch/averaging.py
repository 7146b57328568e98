"""When a model's gradients are reduced: at the end of `backward()`, or else on request."""

import itertools
import os
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch

from commlib.errors import CommError, DivergenceError
from commlib.torch.backward import call_at_end, current_pass
from commlib.torch.gradient import ParameterGradient
from commlib.torch.hooks import Describer, Hooks
from commlib.torch.tensors import to_host
from commlib.training.census import Findings
from commlib.training.channel import Postponed
from commlib.training.reducer import Reducer
from commlib.training.replicas import ReplicaCheck

T = TypeVar("T")

_clock = itertools.count()
_all: weakref.WeakSet["Averaging"] = weakref.WeakSet()


class Averaging(Hooks):
    """It serves an optimizer or a module, whose methods it holds weakly."""

    def __init__(
        self,
        reducer: Reducer,
        describe: Describer,
        parameters: Callable[[], Iterable[torch.Tensor]],
        replica: Callable[[], Iterable[tuple[str, torch.Tensor]]],
        check: ReplicaCheck | None,
    ) -> None:
        """`replica` returns the named tensors that `check` compares."""
        super().__init__(describe)
        self.reducer, self._check = reducer, check
        self._parameters, self._replica = _weakly(parameters), _weakly(replica)
        self.order = self._last_used = next(_clock)
        self.before_reducing: Callable[[], None] = lambda: None
        self.is_paused = False  # so that a backward pass leaves the gradients on their rank
        self.is_inherited = False  # by a forked child
        self.is_synchronized = False  # by the program's own call, with no pass or step since
        self._pass = -1
        self._is_in_charge = self._is_displaced = self._is_last_pass = False
        self._has_stepped = True  # since the last reduction
        self._reduced: Collection[object] | None = None  # by that, unless a pass has come since
        # Gradients that a backward pass has reduced, and that another reduction would spoil.
        self._protected: dict[ParameterGradient, torch.Tensor] = {}
        self._divergence: DivergenceError | None = None
        _all.add(self)
        self.refresh()

    def refresh(self) -> list[ParameterGradient]:
        return self.follow(self._parameters())

    @property
    def is_final(self) -> bool:
        """Tell whether the gradients have been reduced, and not dropped or added to since."""
        if self._reduced is None:
            return False
        gradients = self._gradients.values()
        if self._reduced and all(each.parameter.grad is None for each in gradients):
            return False
        return len(self._reduced) == len(gradients) or all(
            each.parameter.grad is None for each in gradients if each not in self._reduced
        )

    def reduce(self, may_postpone: bool = False) -> None:
        if self.is_inherited:
            raise CommError("this process is a fork of a rank, and cannot reduce its gradients")
        self.before_reducing()
        gradients = self.refresh()
        aside = {g: grad for g in self._protected if (grad := g.parameter.grad) is not None}
        for gradient in aside:
            gradient.parameter.grad = None
        try:
            findings = self.reducer.finish(gradients, self._has_stepped, may_postpone)
        finally:
            for gradient, grad in aside.items():
                if gradient.parameter.grad is None:
                    gradient.parameter.grad = grad
        self._has_stepped, self._protected = False, {}
        if findings is not None:
            self._reduced = findings.used.keys() | aside.keys() if aside else findings.used
            self._compare(findings)

    def settle(self) -> None:
        """End the step that has begun, so that either `step` or a new backward pass may follow."""
        self.reducer.forget_passes()
        if self.reducer.is_due:
            self.reduce()  # buckets that have left cannot be called back
        self._protected, self._divergence = {}, None

    def note_synchronize(self) -> None:
        self.is_synchronized, self._protected = True, {}

    def forget(self) -> None:
        """The gradients have been used or dropped."""
        self.is_synchronized, self._reduced, self._protected = False, None, {}

    def note_step(self) -> None:
        self.forget()
        self._has_stepped, self._is_displaced, self._last_used = True, False, next(_clock)

    def raise_divergence(self) -> None:
        error, self._divergence = self._divergence, None
        if error:
            raise error

    def _compare(self, findings: Findings) -> None:
        if not (self._check and findings.stepped):
            return
        # If only some ranks have stepped, they may be pairing the gradients of different steps.
        is_uneven = findings.stepped < findings.present
        if self._check.count_step() or is_uneven:
            try:
                self._check.compare(self._replica(), to_host)
            except DivergenceError as error:
                if is_uneven:  # and then not all may come to `step`
                    raise
                self._divergence = error

    # The rest runs within a backward pass.

    def arrive(self, gradient: ParameterGradient) -> None:
        if self.is_paused:
            return
        if (number := current_pass()) != self._pass:
            self._pass = number
            self._begin_pass()
        if gradient in self._protected:
            # Of the type that Horovod raises.
            raise AssertionError(
                f"a backward pass added to the gradient of {gradient.name}, which has been reduced "
                f"after backward_passes_per_step={self.reducer.passes_per_step} passes: raise "
                "that, or call the optimizer's step() or zero_grad() between the passes"
            )
        if self._is_in_charge and not self._protected and gradient.is_current():
            self.reducer.arrive(gradient)
        else:
            self.reducer.notice(gradient)

    def _begin_pass(self) -> None:
        self.is_synchronized, self._reduced = False, None
        self._protected = {g: x for g, x in self._protected.items() if g.parameter.grad is x}
        # Where optimizers share parameters there is no telling which will step. If a second
        # reduction does no harm, the one that was used last takes charge.
        rivals = [x for x in _all if x is not self and self.overlaps(x)] if len(_all) > 1 else ()
        self._is_in_charge = not self._is_displaced and all(
            self._last_used > x._last_used and self.reducer.can_precede(x.reducer) for x in rivals
        )
        call_at_end(self)

    def end_pass(self) -> None:
        self._is_last_pass = self.reducer.end_pass() and self._is_in_charge

    def try_to_reduce(self) -> bool:
        if not self._is_last_pass:
            return True
        try:
            self.reduce(may_postpone=True)
        except Postponed:
            return False
        if not self.reducer.is_idempotent:
            pairs = ((each, each.parameter.grad) for each in self._gradients.values())
            self._protected = {gradient: grad for gradient, grad in pairs if grad is not None}
        return True


def leave_local(parameters: Iterable[torch.Tensor]) -> None:
    """Keep older optimizers from reducing these gradients in `backward`, until they step again."""
    keys = set(map(id, parameters))
    for averaging in _all:
        averaging._is_displaced |= not keys.isdisjoint(averaging._gradients)


def _weakly(method: Callable[[], Iterable[T]]) -> Callable[[], Iterable[T]]:
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) else ()


def _leave_to_the_parent() -> None:
    for averaging in _all:
        averaging.is_paused = averaging.is_inherited = True


os.register_at_fork(after_in_child=_leave_to_the_parent)
