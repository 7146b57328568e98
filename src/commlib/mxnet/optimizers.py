"""An optimizer for the Module API and a trainer for Gluon, which average gradients over ranks."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from commlib.mxnet._compat import HookedTrainer
from commlib.mxnet.arrays import Array, to_host
from commlib.mxnet.byteps import pushing_step, read_compression
from commlib.mxnet.compression import Compression
from commlib.mxnet.framework import mx
from commlib.mxnet.gradients import Averager
from commlib.mxnet.parameters import broadcast_parameters
from commlib.rendezvous import roles
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.replicas import ReplicaCheck
from commlib.training.servers import weights

# Enough for most of the traffic to overlap the backward pass, and few enough for fusion to pay.
_GROUPS_IN_A_STEP = 4


class DistributedOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    """Wraps an optimizer, and averages the gradients over the ranks before each update.

    Its attributes are those of the wrapped optimizer.

    Args:
        optimizer: An `mxnet.optimizer.Optimizer`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        num_groups: Into how many operations an update's gradients are split. 0 means one.
        process_set: The ranks that reduce. The others keep their own gradients.
        compression: Any `Compression`, lossy ones included.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        compression: Any = Compression.none,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"optimizer must be an mxnet.optimizer.Optimizer, not {optimizer!r}")
        averager = Averager(gradient_predivide_factor, num_groups, process_set, compression)
        self.__dict__.update(_optimizer=optimizer, _averager=averager)
        self.__dict__["_shared"] = defaultdict(lambda: weights.SharedWeights("weights"))
        # It is called for one weight, or a few, at a time.
        self.__dict__["_checks"] = defaultdict(lambda: ReplicaCheck(process_set=process_set))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)  # modules and trainers configure it this way

    def __reduce__(self) -> tuple[Any, ...]:
        averager = self._averager
        # The global set goes by default, so that it is the loading process's own.
        sets = () if averager.process_set is global_process_set else (averager.process_set,)
        make = functools.partial(type(self), compression=averager.compression)
        return make, (self._optimizer, averager.predivide, averager.num_groups, *sets)

    def update(self, index: Any, weight: Array, grad: Array, state: Any) -> None:
        """Average a gradient over the ranks, and have the wrapped optimizer apply it.

        Args:
            index: The weight's index, or a list of them.
            weight: The weight, or a list.
            grad: This rank's gradient, or a list. It is replaced by the average.
            state: What `create_state` returned, or a list.

        Raises:
            DivergenceError: The ranks' weights have come to differ.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
        self._step(self._optimizer.update, index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Array, grad: Array, state: Any) -> None:
        """Do `update`, with the wrapped optimizer's `update_multi_precision`.

        Args:
            index: The weight's index, or a list of them.
            weight: The weight, or a list.
            grad: This rank's gradient, or a list. It is replaced by the average.
            state: What `create_state_multi_precision` returned, or a list.

        Raises:
            DivergenceError: The ranks' weights have come to differ.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
        self._step(self._optimizer.update_multi_precision, index, weight, grad, state)

    def _step(
        self, update: Callable[..., None], index: Any, weight: Any, grad: Any, state: Any
    ) -> None:
        if not _is_asynchronous(self._averager):
            self._average(index, weight, grad)
            return update(index, weight, grad, state)
        tensors = weight if isinstance(index, list | tuple) else [weight]
        with pushing_step(self._shared[str(index)], tensors):
            update(index, weight, grad, state)

    def _average(self, index: Any, weight: Any, grad: Any) -> None:
        # An optimizer that aggregates updates is handed lists.
        if not isinstance(index, list | tuple):
            index, weight, grad = [index], [weight], [grad]
        names = [str(self.idx2name.get(each, each)) for each in index]
        pairs = list(zip(names, grad, strict=True))
        self._averager.average(f"gradient {index[0]}", pairs, default_groups=1)
        if (check := self._checks[index[0]]).count_step():
            known = self.param_dict  # which a Trainer fills in place of `idx2name`
            names = [known[i].name if i in known else x for i, x in zip(index, names, strict=True)]
            check.compare(zip(names, weight, strict=True), to_host)

    # The base class has these, so __getattr__ would not reach the optimizer's own.

    def create_state(self, index: Any, weight: Array) -> Any:
        """Return the wrapped optimizer's new state for a weight.

        Args:
            index: The weight's index.
            weight: The weight.
        """
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Array) -> Any:
        """Return the wrapped optimizer's new state for a weight, for multi-precision updates.

        Args:
            index: The weight's index.
            weight: The weight.
        """
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        """Set the wrapped optimizer's learning rate.

        Args:
            lr: The new rate.
        """
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict[Any, float]) -> None:
        """Set the wrapped optimizer's multipliers of the learning rate.

        Args:
            args_lr_mult: A multiplier for each weight's name or index.
        """
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict[Any, float]) -> None:
        """Set the wrapped optimizer's multipliers of the weight decay.

        Args:
            args_wd_mult: A multiplier for each weight's name or index.
        """
        self._optimizer.set_wd_mult(args_wd_mult)


class DistributedTrainer(HookedTrainer):
    """A Gluon Trainer that averages the gradients over the ranks.

    Pass `step` this rank's batch size.

    Args:
        params: The parameters to train.
        optimizer: An optimizer, or its name.
        optimizer_params: The arguments for an optimizer that is given by name.
        compression: Any `Compression`, lossy ones included.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        prefix: Is put before the operations' names, to tell several trainers apart.
        num_groups: Into how many operations a step's gradients are split. 0 means four.
        process_set: The ranks that reduce. The others keep their own gradients.
        root_rank: The rank whose weights the first step broadcasts. As in BytePS, it defaults to 0
            if there are `compression_params`, parameter servers or a DMLC_ROLE.
        compression_params: BytePS's description of a compressor, in place of `compression`.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        *,
        root_rank: int | None = None,
        compression_params: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(compression, int):  # where BytePS has it
            root_rank, compression = compression, Compression.none
        if compression_params is not None:
            if compression is not Compression.none:
                raise ValueError("pass compression or compression_params, not both")
            compression, optimizer_params = read_compression(compression_params, optimizer_params)
        is_byteps = compression_params is not None or roles.server_count() or roles.dmlc_role()
        if root_rank is None and is_byteps and process_set is global_process_set:
            root_rank = 0
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "a DistributedTrainer averages gradients itself, so it uses the optimizer inside "
                "this DistributedOptimizer",
                stacklevel=2,
            )
            optimizer = optimizer._optimizer
        super().__init__(params, optimizer, optimizer_params)
        self._averager = Averager(gradient_predivide_factor, num_groups, process_set, compression)
        self._name = f"{prefix or ''}gradients"
        self._root_rank, self._shared = root_rank, weights.SharedWeights("weights")
        self._check = ReplicaCheck(f"{prefix or ''}weights", process_set)

    def _reduce(self) -> None:
        """Trainer calls it from both `step` and `allreduce_grads`."""
        trained = self._trained()
        for param in trained:
            if len(param.list_ctx()) > 1:
                raise ValueError(f"{param.name} is on several devices: use one for each rank")
        if self._root_rank is not None:
            root, self._root_rank = self._root_rank, None
            broadcast_parameters({param.name: param for param in self._parameters}, root)
        if not _is_asynchronous(self._averager):
            gradients = [(param.name, param.grad()) for param in trained]
            self._averager.average(self._name, gradients, _GROUPS_IN_A_STEP)
            if self._check.count_step():
                self._check.compare(((param.name, param.data()) for param in trained), to_host)

    def _around_update(self) -> AbstractContextManager[None]:
        if not _is_asynchronous(self._averager):
            return nullcontext()
        return pushing_step(self._shared, [param.data() for param in self._trained()])

    def _trained(self) -> list[Any]:
        return [param for param in self._parameters if param.grad_req != "null"]


def _is_asynchronous(averager: Averager) -> bool:
    if is_asynchronous := weights.is_asynchronous(averager.process_set):
        weights.check(averager.compression)
    return is_asynchronous
