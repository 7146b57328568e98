"""Reducing a step's gradients through the adapter of Keras's back end, and importing no other."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras

from commlib.keras.compression import Compression
from commlib.keras.values import as_array
from commlib.training import basics
from commlib.training.casting import Compressed
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Tensor
from commlib.training.mismatch import label_of, labelled
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp
from commlib.training.variable_checks import VariableCheck

_Reduce = Callable[[], list[Tensor]]
_Named = Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class ReducerOptions:
    name: str
    op: ReduceOp
    process_set: ProcessSet
    compression: Any = Compression.none
    predivide: float = 1.0
    scale_local: bool = True
    # These are for TensorFlow.
    device_dense: str = ""
    device_sparse: str = ""
    sparse_as_dense: bool = False


class BackendReducer(Protocol):
    def keep_local(self, source: Any) -> None: ...

    def is_local(self, source: Any) -> bool: ...

    def __call__(
        self,
        grads: Sequence[Tensor | None],
        sources: Sequence[Any],
        check: VariableCheck | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """`check` compares the ranks' trained sources, or `weights` in their place."""


def make_reducer(options: ReducerOptions) -> BackendReducer:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from commlib.tensorflow.gradients import GradientReducer

        return GradientReducer(**vars(options))
    if backend == "torch":
        return _TorchReducer(options)
    if backend == "jax":
        return _JaxReducer(options)
    raise RuntimeError(
        f"commlib cannot train on Keras's {backend} back end: "
        "set KERAS_BACKEND to tensorflow, torch or jax"
    )


class _DenseReducer:
    def __init__(self, options: ReducerOptions) -> None:
        self._options = options
        self._local: dict[int, Any] = {}

    def keep_local(self, source: Any) -> None:
        self._local[id(source)] = source

    def is_local(self, source: Any) -> bool:
        return id(source) in self._local

    def __call__(
        self,
        grads: Sequence[Tensor | None],
        sources: Sequence[Any],
        check: VariableCheck | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        process_set = self._options.process_set
        if process_set.included() is False:
            return list(grads)
        shared = [i for i, source in enumerate(sources) if id(source) not in self._local]
        reduce = functools.partial(
            self._reduce, [grads[i] for i in shared], [sources[i] for i in shared]
        )
        trained = [i for i in shared if check and sources[i].trainable]
        if check and trained:
            check.note_variable(sources[trained[0]])
        named = ((label_of(sources[i]), (weights or sources)[i]) for i in trained)
        reduced = self._checked(reduce, check, named) if check else reduce()
        by_index = dict(zip(shared, reduced, strict=True))
        divisor = process_set.negotiator().size if self._options.scale_local else 1
        return [
            by_index[i] if i in by_index else grad if grad is None else grad / divisor
            for i, grad in enumerate(grads)
        ]

    def _reduce(self, grads: list[Tensor | None], variables: list[Any]) -> list[Tensor]:
        if not grads:
            return []
        options = self._options
        if isinstance(options.compression, LossyCompressor):
            return self._lossy_allreduce(grads, variables, options.compression)
        sent = Compressed(options.compression, grads)
        results = self._allreduce(
            sent.tensors,
            variables,
            op=options.op,
            name=options.name,
            prescale_factor=1 / options.predivide,
            postscale_factor=options.predivide,
            process_set=options.process_set,
        )
        return sent.decompress(results)

    def _checked(self, reduce: _Reduce, check: VariableCheck, weights: _Named) -> list[Tensor]:
        """Call `reduce`, count the step, and compare the weights if that is due."""
        raise NotImplementedError

    def _allreduce(self, tensors: list[Tensor], variables: list[Any], **arguments: Any) -> Any:
        raise NotImplementedError

    def _lossy_allreduce(
        self, grads: list[Tensor], variables: list[Any], compressor: LossyCompressor
    ) -> list[Tensor]:
        raise NotImplementedError


class _JaxReducer(_DenseReducer):
    def __init__(self, options: ReducerOptions) -> None:
        super().__init__(options)
        from commlib.jax import allreduce

        self._tree_allreduce = allreduce

    def _checked(self, reduce: _Reduce, check: VariableCheck, weights: _Named) -> list[Tensor]:
        from commlib.jax.replicas import count_step

        _, compare = count_step(check, reduce)
        return list(compare((name, keras.ops.convert_to_tensor(x)) for name, x in weights))

    def _allreduce(self, tensors: list[Tensor], variables: list[Any], **arguments: Any) -> Any:
        keys = list(enumerate(map(_common_path, variables)))
        tree = self._tree_allreduce(dict(zip(keys, tensors, strict=True)), **arguments)
        return [tree[key] for key in keys]

    def _lossy_allreduce(
        self, grads: list[Tensor], variables: list[Any], compressor: LossyCompressor
    ) -> list[Tensor]:
        from commlib.jax.trees import compressed_allreduce

        options = self._options
        keys = [(compressor.label(variable), _common_path(variable)) for variable in variables]
        tree = dict(zip(keys, grads, strict=True))
        tree = compressed_allreduce(
            tree, compressor, "", options.op, name=options.name, process_set=options.process_set
        )
        return [tree[key] for key in keys]


def _common_path(variable: Any) -> str:
    """Return the part of a variable's path that is equal on all ranks, for use as a tree's key.

    A mismatch is raised in compiled code, where only the keys can name the variable.
    """
    return re.sub(r"_\d+/", "/", "/".join(getattr(variable, "path", "").split("/")[-2:]))


def _count_step(check: VariableCheck, weights: _Named) -> None:
    if check.count_step():
        check.compare(weights, as_array)


class _TorchReducer(_DenseReducer):
    def __init__(self, options: ReducerOptions) -> None:
        super().__init__(options)
        import torch

        from commlib.torch import grouped_allreduce
        from commlib.torch.compression import lossy_allreduce

        self._grouped_allreduce = torch.compiler.disable(grouped_allreduce)
        self._compressed_allreduce = torch.compiler.disable(lossy_allreduce)
        self._await_devices = torch.compiler.disable(basics.await_devices)
        self._count_step = torch.compiler.disable(_count_step)

    def _checked(self, reduce: _Reduce, check: VariableCheck, weights: _Named) -> list[Tensor]:
        reduced = reduce()
        self._count_step(check, weights)
        return reduced

    def _reduce(self, grads: list[Tensor | None], variables: list[Any]) -> list[Tensor]:
        """A branch may leave a weight without a gradient on only some ranks. Those send zeros."""
        if not grads:
            return []
        pairs = zip(grads, variables, strict=True)
        filled = [keras.ops.zeros_like(variable) if g is None else g for g, variable in pairs]
        flags = filled[0].new_tensor([grad is not None for grad in grads]).float()
        *reduced, flags = super()._reduce([*filled, flags], variables)
        self._await_devices()  # or the optimizer would step with the NaN of an aborted reduction
        if all(grad is not None for grad in grads):
            return reduced
        return [grad if flag else None for grad, flag in zip(reduced, flags.tolist(), strict=True)]

    def _allreduce(self, tensors: list[Tensor], variables: list[Any], **arguments: Any) -> Any:
        with labelled([label_of(variable) for variable in variables]):
            return self._grouped_allreduce(tensors, **arguments)

    def _lossy_allreduce(
        self, grads: list[Tensor], variables: list[Any], compressor: LossyCompressor
    ) -> list[Tensor]:
        *grads, flags = grads  # which must stay exact, and have no momentum
        options = self._options
        common = {"op": options.op, "process_set": options.process_set}
        with labelled([label_of(variable) for variable in variables]):
            reduced = self._compressed_allreduce(
                grads,
                compressor=compressor,
                keys=[compressor.label(variable) for variable in variables],
                name=options.name,
                names=[f"gradient {number}" for number in range(len(grads))],
                **common,
            )
        return [*reduced, *self._grouped_allreduce([flags], name=f"{options.name} exist", **common)]
