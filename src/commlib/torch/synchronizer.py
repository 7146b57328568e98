"""When a model's gradients are reduced: at the end of `backward()`, or else when the step closes.

A step closes in `step` or `synchronize`. Usually the last backward pass has reduced every gradient,
and closing sends nothing. But if some gradient is still short of its passes, a rank may run one
more. The step is then *open*, and a rank that closes it takes part in further reductions until all
ranks have closed it.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Container, Iterable
from contextlib import suppress

import torch

from commlib.errors import CommError
from commlib.torch._compat import current_pass
from commlib.torch.backward import call_at_end
from commlib.torch.gradient import ParameterGradient
from commlib.torch.hooks import GradientFactory, GradientHooks
from commlib.torch.rescaling import Rescaling, cancel_rescaling
from commlib.torch.snapshot import Snapshot
from commlib.training.gradient_usage import RankFlags, UsageSummary
from commlib.training.negotiator import Postponed
from commlib.training.reducer import Reducer
from commlib.training.replicas import ReplicaCheck

_CHANGED = (
    "gradients were clipped or changed before they were final: backward() cannot finish them if a "
    "step's passes are not a multiple of backward_passes_per_step, or if the ranks' passes differ. "
    "Call optimizer.synchronize() on all ranks before you change or unscale them. The weights are "
    "unchanged."
)
_SKIPPED = "some ranks have dropped their gradients, while others were to step with them"

_serials = itertools.count()
_instances: weakref.WeakSet["GradientSynchronizer"] = weakref.WeakSet()


class GradientSynchronizer(GradientHooks):
    """Reduces the gradients of one optimizer or module, to which it has only weak references."""

    def __init__(
        self,
        reducer: Reducer,
        describe: GradientFactory,
        parameters: Callable[[], Iterable[torch.Tensor]],
        compare: Callable[[], None],
        check: ReplicaCheck | None,
    ) -> None:
        """`check` counts the steps, and tells when to call `compare`."""
        super().__init__(describe)
        self.reducer, self._check = reducer, check
        self._parameters, self._compare = (
            weakref.WeakMethod(parameters),
            weakref.WeakMethod(compare),
        )
        self._serial = self._last_used = next(_serials)
        self.before_reducing: Callable[[], None] = lambda: None
        self.is_paused = False  # so that a backward pass leaves the gradients on their rank
        self.is_inherited = False  # by a forked child
        self.is_synchronized = False  # by the program's own call, with no pass or step since
        self._is_superseded = False
        self._is_comparison_due = False

        # The state of the latest backward pass.
        self._pass = -1
        self._checked: set[ParameterGradient] = set()  # gradients handed to the reducer
        self._arrived: list[ParameterGradient] = []  # gradients that were not handed to it
        # The other instances that share parameters with this one.
        self._overlapping: weakref.WeakSet[GradientSynchronizer] = weakref.WeakSet()
        self._is_primary = self._is_last_pass = False

        # The state of the step.
        self._snapshot = Snapshot()  # after the latest pass or reduction
        self._is_reduced = self._is_unfinished = False  # what the snapshot shows
        self._is_open = False
        self._is_uneven = False  # some ranks closed it while others were in a backward pass
        self._has_early_change = False  # some rank changed gradients that were not final
        # Gradients that have been reduced, and that another reduction would make wrong.
        self._protected: set[ParameterGradient] = set()
        self._rescalings: list[Rescaling] = []

        # What has happened since the ranks last exchanged their flags.
        self._has_stepped, self._has_discarded_step = True, False
        _instances.add(self)
        self.refresh()

    def refresh(self, checked: Container[ParameterGradient] = ()) -> list[ParameterGradient]:
        return self.track(parameters() if (parameters := self._parameters()) else (), checked)

    @property
    def is_final(self) -> bool:
        """Return whether the gradients have been reduced, and not dropped or assigned since."""
        snapshot = self._snapshot
        if not self._is_reduced or snapshot.is_dropped():
            return False
        # A gradient may have been replaced by its clipped copy, which must not be summed again.
        may_repeat = self.reducer.is_idempotent or self.is_synchronized
        return all(
            (grad := parameter.grad) is None
            or (snapshot.holds(parameter, grad) if may_repeat else parameter in snapshot)
            for parameter in (each.parameter for each in self._gradients.values())
        )

    def close(self, *, again: bool = False) -> None:
        """Make the gradients final. With `again`, reduce them even if they are."""
        if again or not self.is_final:
            self._is_reduced = False
        elif not self._is_open:
            return
        while True:
            # A rank may assign gradients in the place of final ones.
            matters = self._is_unfinished or self._is_uneven or self._is_reduced
            self._reduce(is_closing=True, has_changed=matters and self._snapshot.is_changed())
            if not self._is_open:
                break
        if self._has_early_change:
            self._has_early_change = False
            raise RuntimeError(_CHANGED)

    def end_step(self) -> None:
        """End the step that has begun, so that either `step` or a new backward pass may follow."""
        self.reducer.forget_passes()
        if self.reducer.is_due:
            self.close()  # a bucket's reduction cannot be cancelled once it has started
        self._protected, self._is_comparison_due = set(), False

    def note_synchronize(self) -> None:
        self.is_synchronized, self._protected = True, set()

    def forget(self) -> None:
        """Reset the step's state, because the gradients have been used or dropped."""
        self._forget_step()
        self._forget_values()

    def _forget_values(self) -> None:
        self._protected, self._rescalings = set(), []
        cancel_rescaling(self._gradients)

    def _forget_step(self) -> None:
        self._has_discarded_step |= self._is_open
        self._snapshot = Snapshot()
        self.is_synchronized = self._is_reduced = self._is_unfinished = False
        self._is_open = self._is_uneven = self._has_early_change = False

    def note_step(self) -> None:
        self.forget()
        self._has_stepped, self._is_superseded, self._last_used = True, False, next(_serials)

    def compare_if_due(self) -> None:
        """Call it before stepping. In a backward pass the weights may be perturbed, as by SAM."""
        is_due, self._is_comparison_due = self._is_comparison_due, False
        if is_due and (compare := self._compare()):
            compare()

    def _reduce(
        self, *, is_closing: bool = False, has_changed: bool = False, may_postpone: bool = False
    ) -> None:
        """Exchange the ranks' flags once, and reduce if any rank has unreduced gradients."""
        if self.is_inherited:
            raise CommError("this process is a fork of a rank, and cannot reduce its gradients")
        self.before_reducing()
        gradients = self.refresh(() if is_closing else self._checked)
        flags = RankFlags(
            has_new_gradients=not self._is_reduced,
            has_stepped=self._has_stepped,
            is_closing=is_closing,
            has_changed=has_changed,
            has_discarded_step=self._has_discarded_step,
        )
        hidden = {g: grad for g in self._protected if (grad := g.parameter.grad) is not None}
        for gradient in hidden:
            gradient.parameter.grad = None
        try:
            summary = self.reducer.finish(gradients, flags, may_postpone)
        finally:
            for gradient, grad in hidden.items():
                if gradient.parameter.grad is None:
                    gradient.parameter.grad = grad
        self._has_stepped = self._has_discarded_step = self._is_open = False
        if summary is not None:
            self._apply_summary(summary, gradients)

    def _apply_summary(self, summary: UsageSummary, gradients: list[ParameterGradient]) -> None:
        ranks = summary.ranks
        self._has_early_change |= bool(
            ranks.has_changed and (ranks.has_new_gradients or self._is_uneven)
        )
        have_all_closed = ranks.is_closing == ranks.present
        self._is_uneven = not have_all_closed and (self._is_uneven or ranks.is_closing > 0)
        self._is_open = not have_all_closed and (self._is_uneven or ranks.could_add > 0)
        self._is_reduced |= summary.is_complete
        self._snapshot, self._is_unfinished = Snapshot(gradients), not self._is_reduced
        if self._is_unfinished or self._is_uneven:
            self._measure(gradients)
        for other in self._overlapping:
            other._snapshot.retake(self._gradients)
        if summary.is_complete and not self.reducer.is_idempotent:
            self._protected = {each for each in gradients if each.parameter.grad is not None}
        elif self.reducer.is_idempotent and ranks.has_new_gradients and summary.active_fraction < 1:
            used = (each.parameter for each in gradients if each in summary.used)
            self._rescalings = [
                Rescaling(parameter, 1 / summary.active_fraction) for parameter in used
            ]

        if ranks.has_discarded_step and 0 < ranks.has_new_gradients < ranks.present:
            self.forget()
            raise RuntimeError(_SKIPPED)
        if self._check and ranks.has_stepped:
            self._is_comparison_due = self._check.count_step()
            # If only some ranks have stepped, they may be pairing the gradients of different
            # steps, and not all may come to `step`.
            if ranks.has_stepped < ranks.present:
                self._is_comparison_due = True
                self.compare_if_due()

    def _measure(self, gradients: list[ParameterGradient]) -> None:
        """Prepare to notice any write to gradients that are not final, unless it could be ours."""
        if not any(other.reducer.is_due for other in self._overlapping):
            self._snapshot.measure(each for each in gradients if not self.reducer.has_sent(each))

    # The rest runs within a backward pass.

    @property
    def order(self) -> tuple[bool, bool, int]:
        """The sort key at the end of a pass: first the instances that reduce, the primary first.

        The others must wait for the primary's buckets, and see which gradients are final.
        """
        return not self._is_last_pass, not self._is_primary, self._serial

    def on_gradient(self, gradient: ParameterGradient) -> None:
        if self.is_paused:
            return
        if (number := current_pass()) != self._pass:
            self._pass = number
            self._begin_pass(gradient)
        if gradient in self._protected:
            # Horovod raises this type.
            raise AssertionError(
                f"a backward pass added to the gradient of {gradient.name}, which has been reduced "
                f"after backward_passes_per_step={self.reducer.passes_per_step} passes: raise "
                "that number, or call the optimizer's step() or zero_grad() between the passes"
            )
        if self._is_primary and gradient.is_current():
            self._checked.add(gradient)
            self.reducer.on_gradient(gradient, may_send=not self._protected)
        else:
            self.reducer.record_order(gradient)
            self._arrived.append(gradient)

    def _begin_pass(self, first: ParameterGradient) -> None:
        if cleared := self._snapshot.cleared(first.parameter):  # as by the module's `zero_grad`
            self._forget_step()
            self.reducer.forget_passes()
            self._protected = {x for x in self._protected if id(x.parameter) not in cleared}
        self.is_synchronized = self._is_reduced = False
        # If this pass fails, what it has written must not be taken for the program's changes.
        self._snapshot, self._checked = Snapshot(), set()
        # Where optimizers share parameters we cannot know which will step. If a second
        # reduction is harmless, the most recently used one is the primary, and reduces them.
        if len(_instances) > 1 or self._overlapping:
            self._overlapping = weakref.WeakSet(
                x for x in _instances if x is not self and self.overlaps(x)
            )
        self._is_primary = self._may_reduce() and not self._newer_overlapping()
        call_at_end(self)

    def _may_reduce(self) -> bool:
        is_safe = all(self.reducer.can_precede(other.reducer) for other in self._overlapping)
        return is_safe and not self._is_superseded

    def _newer_overlapping(self) -> list["GradientSynchronizer"]:
        return [other for other in self._overlapping if other._last_used > self._last_used]

    def end_pass(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._is_last_pass = self.reducer.end_pass() and (
            self._is_primary or (self._may_reduce() and self._has_unshared(arrived))
        )

    def _has_unshared(self, gradients: list[ParameterGradient]) -> bool:
        """Return whether any of these belongs to a parameter that no newer optimizer shares."""
        keys = {id(gradient.parameter) for gradient in gradients}
        return bool(keys.difference(*(other._gradients for other in self._newer_overlapping())))

    def try_to_reduce(self) -> bool:
        if not self.reducer.has_peers():
            return True
        if self._is_last_pass and not any(other.reducer.is_due for other in self._overlapping):
            with suppress(Postponed):
                self._reduce(may_postpone=True)
                return True
        # What an overlapping optimizer has reduced is final, and the program may change it.
        final = [other._snapshot for other in self._overlapping if other._is_reduced]
        local = [g for g in self._gradients.values() if not any(g.parameter in x for x in final)]
        self._snapshot, self._is_unfinished = Snapshot(local), True
        self._measure(local)
        return not self._is_last_pass


def keep_gradients_local(parameters: Iterable[torch.Tensor]) -> None:
    """Keep older optimizers from reducing these gradients in `backward`, until they step again."""
    keys = set(map(id, parameters))
    for synchronizer in _instances:
        synchronizer._is_superseded |= not keys.isdisjoint(synchronizer._gradients)


def _disable_after_fork() -> None:
    for synchronizer in _instances:
        synchronizer.is_paused = synchronizer.is_inherited = True


os.register_at_fork(after_in_child=_disable_after_fork)
