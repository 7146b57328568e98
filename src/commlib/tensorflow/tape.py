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
    """Wraps a gradient tape, so that its gradients are reduced over the ranks.

    Args:
        gradtape: A `tf.GradientTape`, before or after it has recorded.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`, lossy ones included.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        op: The reduction, by default `Average`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        num_groups: Has no effect: all gradients are sent as one group.
        groups: Has no effect.
        process_set: The ranks that reduce. The others keep their own gradients.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Raises:
        TypeError, ValueError: An argument is not valid.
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
        """Keep a gradient on this rank, unreduced.

        Args:
            source: The variable or tensor whose gradient it is.
        """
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
        """Compute the gradients, and reduce them in one operation.

        Args:
            target: What to differentiate.
            sources: A structure of the variables or tensors to differentiate by.
            output_gradients: The gradients of `target`, as for `tf.GradientTape`.
            use_generic_names: Has no effect.
            unconnected_gradients: "zero" gives zeros in place of None, which must otherwise be at
                the same places on all ranks.

        Returns:
            The reduced gradients, in the structure of `sources`.

        Raises:
            DivergenceError: The ranks' weights have come to differ.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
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
        """Do `gradient`, and separate the local gradients from the reduced ones.

        Args:
            target: What to differentiate.
            sources: A structure of the variables or tensors to differentiate by.
            output_gradients: The gradients of `target`, as for `tf.GradientTape`.
            use_generic_names: Has no effect.

        Returns:
            Two lists of pairs of a source and its gradient: the local ones, and the others.

        Raises:
            DivergenceError: The ranks' weights have come to differ.
            CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        """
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
    """Return a `DistributedGradientTape` that does not reduce the gradients of some layers.

    Args:
        gradtape: A `tf.GradientTape`, before or after it has recorded.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`, lossy ones included.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        op: The reduction, by default `Average`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        num_groups: Has no effect: all gradients are sent as one group.
        groups: Has no effect.
        process_set: The ranks that reduce. The others keep their own gradients.
        local_layers: The layers whose gradients stay on their rank.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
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
