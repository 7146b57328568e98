"""The classes that `DistributedOptimizer` puts in front of an optimizer's own."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import torch

from commlib.torch import operations
from commlib.torch.hooks import Hooks
from commlib.torch.tensors import to_host
from commlib.training.process_sets import ProcessSet
from commlib.training.reducer import Reducer
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck

Closure = Callable[[], Any]


class Wrapper(torch.optim.Optimizer):  # type: ignore[misc]
    """An instance is of the wrapped optimizer's class too, and shares its groups and state."""

    # The arguments of `DistributedOptimizer`, which libraries read back.
    gradient_predivide_factor: float
    sparse_as_dense: bool
    _name_of: Callable[[torch.Tensor, int], str]
    _check: ReplicaCheck | None  # unless the ranks' weights are meant to differ

    @classmethod
    def around(cls, optimizer: torch.optim.Optimizer) -> Self:
        # Its own __init__ is not run again: nothing tells what arguments it would need.
        self: Any = object.__new__(_subclass(cls, type(optimizer)))
        vars(self).update(vars(optimizer), _wrapped=optimizer)
        # A scheduler that came first has put a method here, which is bound to the other object.
        vars(self).pop("step", None)
        return cast(Self, self)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        # It has made new groups, and a scheduler of the wrapped optimizer must reach them.
        self._wrapped.__dict__.update(param_groups=self.param_groups, state=self.state)

    def finish(self) -> None:
        """Leave all ranks with the same weights. Unless an algorithm lets them differ, they are."""

    def settle(self) -> None:
        """End the step that has begun, so that either `step` or a new backward pass may follow."""

    def _all_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _trained(self) -> list[tuple[str, torch.Tensor]]:
        parameters = enumerate(self._all_parameters())
        return [(self._name_of(p, position), p) for position, p in parameters if p.requires_grad]

    def _check_replicas(self) -> None:
        if self._check and self._check.count_step():
            self._check.compare(self._trained(), to_host)

    def _step_locally(self, closure: Closure | None, *args: Any, **kwargs: Any) -> Any:
        # Or that scheduler warns that it was called before the optimizer.
        self._wrapped._opt_called = True
        arguments = args if closure is None and not args else (closure, *args)
        return super().step(*arguments, **kwargs)


def _subclass(wrapper: type[Wrapper], wrapped: type) -> type:
    # Or PyTorch would have this step run the optimizer's step hooks, as the wrapped one does.
    wrapper.step.hooked = True
    bases = (wrapper,) if issubclass(wrapper, wrapped) else (wrapper, wrapped)
    return type(wrapped.__name__, bases, {"__module__": __name__})


class GradientAveraging(Wrapper):
    """Reduces the gradients, and then steps."""

    def distribute(self, reducer: Reducer, hooks: Hooks, process_set: ProcessSet) -> None:
        self._reducer, self._hooks, self.process_set = reducer, hooks, process_set
        self._is_skipping = self._is_synchronized = False
        self._settled: list[tuple[torch.Tensor | None, int]] = []
        hooks.refresh(self._all_parameters())

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def op(self) -> ReduceOp:
        return self._reducer.op

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this before it unscales, which leaves no trace on a gradient."""
        if self._reducer.is_due and not self._is_skipping:
            raise RuntimeError(
                "the gradients are still being reduced: call optimizer.synchronize() before "
                "unscaling them, and then scaler.step() inside optimizer.skip_synchronize()"
            )
        return bool(getattr(self._wrapped, "_step_supports_amp_scaling", False))

    def set_backward_passes_per_step(self, passes: int) -> None:
        if not isinstance(passes, int) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
        self._reducer.passes_per_step = passes

    def synchronize(self) -> None:
        """Finish reducing the gradients. Call it before reading or changing them."""
        self._reducer.finish(self._hooks.refresh(self._all_parameters()))
        self._is_synchronized, self._settled = True, []

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.settle()
        super().load_state_dict(*args, **kwargs)

    def settle(self) -> None:
        self._reducer.forget_passes()
        if self._reducer.is_due:
            # Buckets that have left cannot be called back.
            self.synchronize()
            self._settled = self._gradients_now()

    def _gradients_now(self) -> list[tuple[torch.Tensor | None, int]]:
        return [(p.grad, 0 if p.grad is None else p.grad._version) for p in self._all_parameters()]

    def _is_settled(self) -> bool:
        """Tell whether the gradients are still those that `settle` has reduced."""
        if not self._settled:
            return False
        pairs = itertools.zip_longest(self._settled, self._gradients_now(), fillvalue=(None, -1))
        return all(then[0] is now[0] and then[1] == now[1] for then, now in pairs)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Have `step` take the gradients as they are, because `synchronize` has been called."""
        before, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = before

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self._is_skipping:
            if (closure is None and not self._is_settled()) or self._reducer.is_due:
                if self._is_synchronized and not self._reducer.is_due and not self._settled:
                    warnings.warn(
                        "optimizer.step() called without optimizer.skip_synchronize() after "
                        "optimizer.synchronize(): the gradients are reduced a second time",
                        stacklevel=2,
                    )
                self.synchronize()
            closure = closure and functools.partial(self._evaluate, closure)
        try:
            loss = self._step_locally(closure, *args, **kwargs)
        finally:
            self._is_synchronized, self._settled = False, []
        self._check_replicas()
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer.is_due:
            # Of the type that Horovod raises.
            raise AssertionError(
                "optimizer.zero_grad() was called after backward(), while the gradients are being "
                "reduced: call optimizer.step() or optimizer.synchronize() first"
            )
        self._is_synchronized, self._settled = False, []
        super().zero_grad(*args, **kwargs)

    def _evaluate(self, closure: Closure) -> Any:
        loss = closure()
        # One that only returns the loss leaves the gradients that `step` has just reduced.
        if not self._is_synchronized or self._reducer.is_due:
            self.synchronize()
        self._is_synchronized = False
        if isinstance(self, torch.optim.LBFGS) and self.process_set.included():
            # It steers by the loss, and ranks that saw different ones would part ways.
            name, op = f"{self._reducer.name}: loss", self._reducer.op
            loss = torch.as_tensor(loss).detach()
            return operations.allreduce(loss, name=name, op=op, process_set=self.process_set)
        return loss


class Adasumming(Wrapper):
    """Steps, and then combines the ranks' changes to the weights with Adasum."""

    op = ReduceOp.Adasum

    def distribute(self, compression: Any, process_set: ProcessSet) -> None:
        self._compression, self.process_set = compression, process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Nothing is sent before `step`, so any number of passes works."""
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """The gradients are never reduced, so there is nothing to wait for."""

    def skip_synchronize(self) -> None:
        raise AssertionError("with op=Adasum every step() communicates, so it cannot be skipped")

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.process_set.included() is False:
            return self._step_locally(closure, *args, **kwargs)
        trained = dict(self._trained())
        starts = [parameter.detach().clone() for parameter in trained.values()]
        loss = self._step_locally(closure, *args, **kwargs)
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
        self._check_replicas()
        return loss
