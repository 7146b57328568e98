"""The classes that `DistributedOptimizer` puts in front of an optimizer's own."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import numpy as np
import torch

from commlib.errors import DivergenceError
from commlib.torch import _compat, operations
from commlib.torch._compat import not_traced
from commlib.torch.hooks import GradientFactory
from commlib.torch.synchronizer import GradientSynchronizer, keep_gradients_local
from commlib.torch.tensors import to_host
from commlib.training import basics, optimizer_checks
from commlib.training.process_sets import ProcessSet
from commlib.training.reducer import Reducer
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck

Closure = Callable[[], Any]

_UNFINISHED = (
    "the gradients are still being reduced, because backward() failed or could not wait for a rank "
    "that has no backward pass: call optimizer.synchronize() on all ranks first"
)


class Wrapper(_compat.ScalerAwareOptimizer):
    """An instance is of the wrapped optimizer's class too, and shares its groups and state."""

    # The arguments of `DistributedOptimizer`, which libraries read back.
    gradient_predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet
    _name_of: Callable[[torch.Tensor, int], str]
    _check: ReplicaCheck | None  # unless the ranks' weights are meant to differ
    _steps_since_join = 0

    @classmethod
    def wrap(cls, optimizer: torch.optim.Optimizer) -> Self:
        # Its own __init__ is not run again: we cannot know what arguments it needs.
        self: Any = object.__new__(_subclass(cls, type(optimizer)))
        vars(self).update(vars(optimizer), _wrapped=optimizer)
        # A scheduler that came first has put a method here, which is bound to the other object.
        vars(self).pop("step", None)
        return cast(Self, self)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        self.share_with_wrapped()

    def share_with_wrapped(self) -> None:
        """Give the wrapped optimizer the groups that were just loaded, for its schedulers."""
        self._wrapped.__dict__.update(param_groups=self.param_groups, state=self.state)

    def finish(self) -> None:
        """Give all ranks the same weights. Without an algorithm they already have them."""

    def end_step(self) -> None:
        """End the step that has begun, so that either `step` or a new backward pass may follow."""

    def _all_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _trained(self) -> list[tuple[str, torch.Tensor]]:
        parameters = enumerate(self._all_parameters())
        return [(self._name_of(p, position), p) for position, p in parameters if p.requires_grad]

    @not_traced
    def _await_devices(self) -> None:
        """Raise if a collective on a GPU was aborted. Call it before the weights change."""
        basics.await_devices()

    def _step_locally(self, closure: Closure | None, *args: Any, **kwargs: Any) -> Any:
        _compat.mark_stepped(self._wrapped)
        arguments = args if closure is None and not args else (closure, *args)
        return super().step(*arguments, **kwargs)


def _subclass(wrapper: type[Wrapper], wrapped: type) -> type:
    _compat.skip_step_hooks(wrapper.step)  # the wrapped class's `step` runs them
    bases = (wrapper,) if issubclass(wrapper, wrapped) else (wrapper, wrapped)
    return type(wrapped.__name__, bases, {"__module__": __name__})


class AveragingWrapper(Wrapper):
    """Has each step's last backward pass reduce the gradients, or else does so before it steps."""

    def distribute(
        self, reducer: Reducer, describe: GradientFactory, check: ReplicaCheck | None
    ) -> None:
        self._reducer = reducer
        self._synchronizer = GradientSynchronizer(
            reducer, describe, self._all_parameters, self._compare, check
        )
        self._is_skipping = False

    @property
    def _name(self) -> str | None:
        return self._reducer.name if self._reducer.is_numbered else None

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def op(self) -> ReduceOp:
        return self._reducer.op

    def _before_scaler_step(self) -> bool:
        """Make the gradients final first, so that all ranks agree on an overflow."""
        if not self._is_skipping:
            self._synchronizer.close()
        self._await_devices()  # or an abort would look like an overflow
        return _compat.unscales_itself(self._wrapped)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change how many backward passes add up before each reduction.

        Args:
            passes: The new number.

        Raises:
            TypeError, ValueError: `passes` is not a positive integer.
        """
        self._reducer.passes_per_step = optimizer_checks.passes(passes)

    @not_traced
    def synchronize(self) -> None:
        """Reduce the gradients, unless `backward` has just done so. All ranks must call it.

        Raises:
            RuntimeError: Some rank changed gradients that were not final.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
        self._synchronizer.close(again=self._synchronizer.is_synchronized)
        self._synchronizer.note_synchronize()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._synchronizer.refresh()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.end_step()
        super().load_state_dict(*args, **kwargs)

    def end_step(self) -> None:
        self._synchronizer.end_step()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Return a context in which `step` does not reduce, for use after `synchronize`."""
        before, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = before

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients if they are not final, and take the optimizer's step.

        Args:
            closure: Computes the loss and the gradients, which are then reduced.
            *args: Go to the optimizer's own `step`.
            **kwargs: Likewise.

        Returns:
            What the optimizer's own `step` returns.

        Raises:
            DivergenceError: The ranks' weights have come to differ.
            RuntimeError: Some rank changed gradients that were not final.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
        closure = self._before_step(closure)
        try:
            return self._step_locally(closure, *args, **kwargs)
        finally:
            self._after_step()

    @not_traced
    def _before_step(self, closure: Closure | None) -> Closure | None:
        synchronizer = self._synchronizer
        if not self._is_skipping:
            is_repeat = closure is None and synchronizer.is_synchronized and synchronizer.is_final
            if is_repeat and self._reducer.is_idempotent:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(): the gradients are averaged a second time",
                    stacklevel=5,  # past `step`, and the two frames of `not_traced`
                )
                synchronizer.close(again=True)
            elif closure is None or self._reducer.is_due:
                synchronizer.close()
            closure = closure and functools.partial(self._evaluate, closure)
        self._await_devices()
        try:
            synchronizer.compare_if_due()
        except DivergenceError:
            self._after_step()
            raise
        return closure

    @not_traced
    def _after_step(self) -> None:
        self._synchronizer.note_step()
        self._steps_since_join += 1

    @not_traced
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer.is_due and not self._synchronizer.is_inherited:
            raise AssertionError(_UNFINISHED)  # Horovod raises this type
        self._synchronizer.forget()
        self._reducer.forget_passes()
        super().zero_grad(*args, **kwargs)

    def _compare(self) -> None:
        """Compare the weights, and also the learning rates, whose effect can look like rounding."""
        assert self._check is not None
        self._check.compare(self._trained(), to_host)
        rates = [
            (f"lr of group {number}", np.array(float(rate)))
            for number, group in enumerate(self.param_groups)
            if isinstance(rate := group.get("lr"), float | int | torch.Tensor)
        ]
        ReplicaCheck("learning rates", self.process_set).compare(rates)

    def _evaluate(self, closure: Closure) -> Any:
        return self._after_closure(closure())

    @not_traced
    def _after_closure(self, loss: Any) -> Any:
        self._synchronizer.close()
        self._synchronizer.forget()
        self._await_devices()
        self._synchronizer.compare_if_due()
        if isinstance(self, torch.optim.LBFGS) and self.process_set.included():
            # Its line search reads the loss, so ranks with different losses would diverge.
            name, op = f"{self._reducer.name}: loss", self._reducer.op
            loss = torch.as_tensor(loss).detach()
            loss = operations.allreduce(loss, name=name, op=op, process_set=self.process_set)
            self._await_devices()
        return loss


class LocalWrapper(Wrapper):
    """Leaves each rank its own gradients. Nothing is sent before `step`."""

    def _before_scaler_step(self) -> bool:
        # Otherwise `GradScaler` would skip `step` on a rank that overflowed, while the others wait.
        return True

    @classmethod
    def wrap(cls, optimizer: torch.optim.Optimizer) -> Self:
        self = super().wrap(optimizer)
        keep_gradients_local(self._all_parameters())
        return self

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Any number of passes works."""
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """The gradients are not reduced, so there is nothing to wait for."""

    def _evaluate(self, closure: Closure) -> Any:
        loss = closure()
        self._await_devices()
        return loss

    def _unscale(self) -> bool:
        """Unscale the gradients for `GradScaler`. After an overflow, drop them and return True."""
        scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found is None:
            return False
        self.grad_scale = self.found_inf = None  # or a fused optimizer would do it again
        has_overflowed = bool(found)
        for parameter in self._all_parameters():
            if has_overflowed:
                parameter.grad = None
            elif scale is not None and parameter.grad is not None:
                parameter.grad.detach().div_(scale.to(parameter.device))
        return has_overflowed

    def _check_replicas(self) -> None:
        if self._check and self._check.count_step():
            self._check.compare(self._trained(), to_host)


class AdasumWrapper(LocalWrapper):
    """Steps, and then combines the ranks' changes to the weights with Adasum."""

    op = ReduceOp.Adasum

    def distribute(self, compression: Any, process_set: ProcessSet) -> None:
        self._compression = compression
        number = (
            next(process_set.negotiator().optimizer_numbers) if process_set.included() else None
        )
        self._name = f"Adasum optimizer {number}"

    def skip_synchronize(self) -> None:
        raise AssertionError("with op=Adasum every step() communicates, so it cannot be skipped")

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        self._await_devices()
        has_overflowed = self._unscale()
        checked = closure and functools.partial(self._evaluate, closure)

        def take_step() -> Any:
            return None if has_overflowed else self._step_locally(checked, *args, **kwargs)

        if self.process_set.included() is False:
            return take_step()
        trained = dict(self._trained())
        starts = [parameter.detach().clone() for parameter in trained.values()]
        loss = take_step()
        with torch.no_grad():
            for (name, parameter), start in zip(trained.items(), starts, strict=True):
                change = operations.allreduce(
                    parameter - start,
                    name=f"change of {name}",
                    compression=self._compression,
                    op=ReduceOp.Adasum,
                    process_set=self.process_set,
                )
                torch.add(start, change, out=parameter)
        self._steps_since_join += 1
        self._check_replicas()
        return loss
