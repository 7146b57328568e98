"""Every use of Keras's private names in the estimator."""

from typing import Any

from commlib._util.compat import PrivateNames

_private = PrivateNames("keras", "3.5 to 3.16")


def all_layers(model: Any) -> list[Any]:
    """Return the model and its layers, nested ones included."""
    return list(_private.get(model, "_flatten_layers")())


def compile_arguments(model: Any) -> dict[str, Any]:
    """Return the arguments that `model.compile` was given."""
    loss, metrics = (_private.get(model, name) for name in ("_compile_loss", "_compile_metrics"))

    def given(owner: Any, attribute: str) -> Any:
        return None if owner is None else _private.get(owner, attribute)

    return {
        "optimizer": model.optimizer,
        "loss": model.loss,
        "loss_weights": given(loss, "_user_loss_weights"),
        "metrics": given(metrics, "_user_metrics"),
        "weighted_metrics": given(metrics, "_user_weighted_metrics"),
        "run_eagerly": model.run_eagerly,
    }


def raw_learning_rate(optimizer: Any) -> Any:
    """Return the variable or the schedule. The public property evaluates a schedule."""
    return _private.get(optimizer, "_learning_rate")


def input_structure(model: Any) -> Any:
    """Return a functional model's inputs as they were nested, or None for any other model."""
    return getattr(model, "_inputs_struct", None)
