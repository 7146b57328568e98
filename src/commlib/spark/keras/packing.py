"""A model as Keras's own file, and what goes with it as pickles."""

import io
import pickle
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import keras

from commlib.spark.common.archive import Parts
from commlib.spark.common.pickling import StoredPickler
from commlib.spark.keras import _compat

_MODEL, _CUSTOM, _REST = "model.keras", "custom_objects.pkl", "objects.pkl"
# A layer's attributes that may hold the user's functions.
_PLUGGABLE = ("activation", "constraint", "initializer", "regularizer")


def pack(objects: Mapping[str, Any], *, stored: bool = False) -> Parts:
    def dumps(value: Any) -> bytes:
        file = io.BytesIO()
        (StoredPickler if stored else cloudpickle.Pickler)(file, protocol=4).dump(value)
        return file.getvalue()

    rest = dict(objects)
    custom = _user_objects(rest) | dict(rest.pop("custom_objects", None) or {})
    model = rest.pop("model", None)
    with warnings.catch_warnings():
        # The ranks build it from the first batch.
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        parts = {} if model is None else {_MODEL: saved_bytes(model.save, _MODEL)}
    return parts | {_CUSTOM: dumps(custom), _REST: dumps(rest)}


def unpack(parts: Parts, *, compile: bool = True) -> dict[str, Any]:
    custom = pickle.loads(parts[_CUSTOM])
    with keras.saving.custom_object_scope(custom):
        objects: dict[str, Any] = pickle.loads(parts[_REST])
        if _MODEL in parts:
            # It came with pickles, so refusing its Lambda layers would protect nobody.
            with as_file(_MODEL, parts[_MODEL]) as path:
                objects["model"] = keras.saving.load_model(path, compile=compile, safe_mode=False)
    return objects | {"custom_objects": custom}


def saved_bytes(save: Callable[[str], object], name: str) -> bytes:
    with as_file(name) as path:
        save(path)
        return Path(path).read_bytes()


@contextmanager
def as_file(name: str, data: bytes = b"") -> Iterator[str]:
    """Yield the path of a temporary file called `name`, from which Keras infers the format."""
    with tempfile.TemporaryDirectory(prefix="commlib-") as folder:
        if data:
            Path(folder, name).write_bytes(data)
        yield str(Path(folder, name))


def _user_objects(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Find the user's classes and functions, which another process has not registered."""
    found = [objects.get(name) for name in ("optimizer", "loss", "metrics")]
    if (model := objects.get("model")) is not None:
        for layer in _compat.all_layers(model):
            found += [layer, *(v for k, v in vars(layer).items() if k.endswith(_PLUGGABLE))]
        compiled = _compat.compile_arguments(model) if model.compiled else {}
        found += map(compiled.get, ["optimizer", "loss", "metrics", "weighted_metrics"])
    named = {}
    for each in keras.tree.flatten(found):
        kind = each if isinstance(each, types.FunctionType) else type(each)
        if kind.__module__.partition(".")[0] not in ("builtins", "keras"):
            named[keras.saving.get_registered_name(kind)] = named[kind.__name__] = kind
    return named
