"""Pickling users' models and functions so that any later commlib can load them."""

import types
from typing import Any

import cloudpickle


class StoredPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refuses commlib's own classes and functions, which a later release may move or change."""

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type | types.FunctionType)
        if is_named and str(value.__module__).partition(".")[0] in ("commlib", "horovod"):
            raise TypeError(
                f"{value.__qualname__} is part of commlib, so it cannot be saved with a stage: "
                "unset the param that holds it, and set it again after loading"
            )
        # Keras pickles its objects through a class method. cloudpickle would store its bytecode,
        # which only the same version of Python can run.
        if isinstance(value, types.MethodType) and isinstance(value.__self__, type):
            owner, name = value.__self__, value.__name__
            if getattr(owner, name, None) == value:
                return getattr, (owner, name)
        return super().reducer_override(value)
