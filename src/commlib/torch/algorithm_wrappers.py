"""The classes that `DistributedOptimizer` uses when it is given an `algorithm`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from commlib.torch._compat import mark_stepped
from commlib.torch.compression import Compression
from commlib.torch.replica import TorchReplica
from commlib.torch.wrappers import AveragingWrapper, Closure, LocalWrapper, Wrapper
from commlib.training.algorithms import Algorithm
from commlib.training.algorithms.runner import AlgorithmRunner
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp


def wrap_with_algorithm(
    choice: Algorithm | str,
    optimizer: torch.optim.Optimizer,
    name_of: Callable[[torch.Tensor, int], str],
    compression: Any,
    op: ReduceOp,
    process_set: ProcessSet,
) -> "AveragingAlgorithmWrapper | LocalAlgorithmWrapper":
    """Return the wrapper for an algorithm. One that averages still needs its `distribute`."""
    replica = TorchReplica(optimizer, name_of)

    def check(algorithm: Algorithm) -> None:
        name = type(algorithm).__name__
        if op != ReduceOp.Average:
            raise ValueError(f"{name} needs op=Average, not {op.name}")
        if algorithm.averages_gradients:
            return
        if compression is not Compression.none:
            raise ValueError(f"{name} cannot be combined with compression")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(f"{name} cannot use LBFGS, which computes gradients within its step")
        for parameter, dtype, _ in replica.layout():
            if dtype.startswith("complex"):
                raise TypeError(f"{name} needs real parameters, and {parameter} is {dtype}")

    run = AlgorithmRunner(choice, replica, process_set, check)
    kind = AveragingAlgorithmWrapper if run.algorithm.averages_gradients else LocalAlgorithmWrapper
    wrapper = kind.wrap(optimizer)
    wrapper._run, wrapper._replica = run, replica
    return wrapper


class AlgorithmWrapper(Wrapper):
    _run: AlgorithmRunner
    _replica: TorchReplica

    @property
    def algorithm(self) -> Algorithm:
        return self._run.algorithm

    def finish(self) -> None:
        """Give all ranks the same weights, to evaluate or save them. Training may go on."""
        self._run.finish()

    def end_step(self) -> None:
        self._run.restart()

    def state_dict(self) -> dict[str, Any]:
        saved = self._run.save()
        # `torch.load` refuses NumPy's types.
        saved["state"] = {key: _for_torch(value) for key, value in saved["state"].items()}
        return {**super().state_dict(), "algorithm": saved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        rest = dict(state_dict)
        if (saved := rest.pop("algorithm", None)) is not None:
            self._run.check_saved(saved)
            saved = {**saved, "state": {k: _for_numpy(v) for k, v in saved["state"].items()}}
        super().load_state_dict(rest)
        self._run.load(saved)

    def _run_algorithm(self, take_step: Callable[[], None]) -> None:
        # The algorithm may change the weights without calling the optimizer.
        mark_stepped(self._wrapped)
        self._replica.take_step = take_step
        try:
            self._run.step()
        finally:
            self._replica.take_step = None


class AveragingAlgorithmWrapper(AveragingWrapper, AlgorithmWrapper):
    """Reduces the gradients as if there were no algorithm, and lets the algorithm step."""

    def distribute(self, *args: Any) -> None:
        super().distribute(*args)
        self._synchronizer.before_reducing = self._run.agree

    def end_step(self) -> None:
        super().end_step()
        self._run.restart()

    def _step_locally(self, closure: Closure | None, *args: Any, **kwargs: Any) -> Any:
        step, losses = super()._step_locally, [None]
        self._run_algorithm(lambda: losses.append(step(closure, *args, **kwargs)))
        return losses[-1]


class LocalAlgorithmWrapper(LocalWrapper, AlgorithmWrapper):
    """Gives the algorithm this rank's own gradients, unreduced."""

    op = ReduceOp.Average

    def skip_synchronize(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            # First, since the algorithm may move the weights before the optimizer steps.
            with torch.enable_grad():
                loss = closure()
        self._await_devices()
        has_overflowed = self._unscale()

        def take_step() -> None:
            # The algorithm may have replaced the gradients that were dropped for an overflow.
            if not has_overflowed or any(p.grad is not None for p in self._all_parameters()):
                self._step_locally(closure and (lambda: loss), *args, **kwargs)

        self._run_algorithm(take_step)
        self._check_replicas()
        return loss


def _for_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return value.item() if isinstance(value, np.generic) else value


def _for_numpy(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
