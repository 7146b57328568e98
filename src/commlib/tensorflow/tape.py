"""A gradient tape whose gradients are reduced over the ranks."""

from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf

from commlib.tensorflow.compression import Compression
from commlib.tensorflow.gradients import GradientReducer
from commlib.training.basics import Average
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet, global_process_set

Pairs = list[tuple[Any, Tensor]]


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it has recorded.

    All gradients travel as one group, whatever `num_groups` and `groups` say.
    """

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | Sequence[Sequence[Any]] | None = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}")
        self._tape = gradtape
        self._reducer = GradientReducer(
            device_dense,
            device_sparse,
            compression,
            sparse_as_dense,
            op,
            gradient_predivide_factor,
            process_set,
            scale_local_gradients,
        )

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tape"), name)

    def register_local_source(self, source: Any) -> None:
        """Keep the gradient of `source` on this rank."""
        self._reducer.keep_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Return the reduced gradients, in the structure of `sources`."""
        grads = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        flat = tf.nest.flatten(sources)
        reduced = self._reducer(tf.nest.flatten(grads), flat, self._reducer.check_of(flat))
        return tf.nest.pack_sequence_as(grads, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[Pairs, Pairs]:
        """Return the pairs of source and gradient: those that stay local, and the others."""
        sources = tf.nest.flatten(sources)
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        is_local = self._reducer.is_local
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """Return a DistributedGradientTape that leaves the weights of `local_layers` to each rank."""
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for layer in tf.nest.flatten([] if local_layers is None else local_layers):
        if not hasattr(layer, "trainable_variables"):
            raise ValueError(f"local_layers must be layers, not {type(layer).__name__}")
        for variable in layer.trainable_variables:
            tape.register_local_source(variable)
    return tape
