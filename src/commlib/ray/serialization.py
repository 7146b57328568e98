"""Pickling as Ray does it, for values that travel outside Ray.

Ray counts the references to its objects and actors only if it carries them itself. So those in a
value are taken out of its pickle, and travel through Ray.
"""

import io
import pickle
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler


class Serialized(NamedTuple):
    data: bytes
    references: list[Any]


def serialize(value: Any) -> Serialized:
    """The serializers of `ray.util.register_serializer` apply."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Serialized(file.getvalue(), pickler.references)


def deserialize(data: bytes, references: list[Any]) -> Any:
    return _Unpickler(data, references).load()


class _Reference(int):
    """In a pickle, the index of an ObjectRef or an actor's handle."""


class _Pickler(CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.references: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        # Not `persistent_id`, which is also called for every number and string.
        if isinstance(value, ray.ObjectRef | ActorHandle):
            self.references.append(value)
            return _Reference, (len(self.references) - 1,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _Reference.__name__):
            return self._references.__getitem__
        return super().find_class(module, name)
