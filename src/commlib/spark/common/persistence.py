"""Saving and loading a stage, alone or in a pipeline, at any path that Spark can write to.

`metadata/` is Spark's own, and names the class. `stage.zip` holds the params.
"""

import platform
import posixpath
import warnings
from contextlib import closing
from typing import Any, ClassVar

from pyspark.ml.util import DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from commlib.spark import _compat
from commlib.spark.common import frameworks
from commlib.spark.common.archive import Format
from commlib.spark.common.params import Stage
from commlib.spark.common.store import Store

FORMAT = Format("commlib.spark stage", 1)

_FILE = "stage.zip"
_PIECE = 4 << 20
# These belong to a cluster and not to a model, and are where secrets would be.
_NEVER_SAVED = ("backend", "backend_env")
_COMPRESSORS = ("none", "fp16", "bf16")


class Persistent(Stage, MLWritable, MLReadable):  # type: ignore[misc]
    _framework: ClassVar[str]
    _kind: ClassVar[str]
    """Estimator or Model."""

    def write(self) -> MLWriter:
        """Return the writer that `save` uses."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        """Return the reader that `load` uses."""
        return _Reader(cls)

    @classmethod
    def _public_name(cls) -> str:
        return f"commlib.spark.{cls._framework}.{cls._framework.title()}{cls._kind}"


def to_bytes(stage: Persistent) -> bytes:
    framework = frameworks.load(stage._framework)
    given = {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}
    values = {name: value for name, value in given.items() if value is not None}
    unsaved = [name for name in _NEVER_SAVED if values.pop(name, None) is not None]
    if (store := values.pop("store", None)) is not None:
        if store.public_arguments is None:
            unsaved.append("store")
        else:
            values["store"] = store.public_arguments
    for name in _COMPRESSORS:
        if values.get("gradient_compression") is getattr(framework.Compression, name):
            values["gradient_compression"] = name
    if unsaved:
        warnings.warn(
            f"{' and '.join(unsaved)} may hold secrets, and must be set again after loading",
            stacklevel=2,
        )
    plain = {name: value for name, value in values.items() if _is_json(value)}
    objects = {name: value for name, value in values.items() if name not in plain}
    fields = {"class": stage._public_name(), "uid": stage.uid, "python": platform.python_version()}
    return FORMAT.write(fields | {"params": plain}, framework.pack(objects, stored=True))


def from_bytes(kind: type[Persistent], data: bytes, origin: str) -> Persistent:
    manifest, parts = FORMAT.read(data, origin)
    if manifest["class"] != kind._public_name():
        raise ValueError(f"{origin} holds a {manifest['class']}, not a {kind._public_name()}")
    framework, values = frameworks.load(kind._framework), manifest["params"]
    try:
        objects = framework.unpack(parts)
    except Exception as error:
        error.add_note(
            f"{origin} was saved with Python {manifest['python']}. It needs the modules that its "
            "model uses, and that Python if the model's classes were defined in a main script."
        )
        raise
    if "store" in values:
        values["store"] = Store.create(**values["store"])
    if "gradient_compression" in values:
        name = values["gradient_compression"]
        values["gradient_compression"] = getattr(framework.Compression, name)
    stage = kind()
    _compat.set_uid(stage, manifest["uid"])
    return stage.setParams(**values | objects)


class _Writer(MLWriter):  # type: ignore[misc]
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        # First, so that a stage which cannot be saved does not delete the one at that path.
        self._data = to_bytes(self._stage)
        super().save(str(path))

    def saveImpl(self, path: str) -> None:
        stage, spark = self._stage, self.sparkSession
        extra: dict[str, Any] = {"defaultParamMap": {}}
        if type(stage).__module__.startswith("commlib."):
            extra["class"] = stage._public_name()
        DefaultParamsWriter.saveMetadata(stage, path, spark, extra, paramMap={})
        files, file = _locate(spark, path)
        with closing(files.create(file)) as stream:
            for start in range(0, len(self._data), _PIECE):
                stream.write(self._data[start : start + _PIECE])


class _Reader(MLReader):  # type: ignore[misc]
    def __init__(self, kind: type[Persistent]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Persistent:
        files, file = _locate(self.sparkSession, str(path))
        if not files.exists(file):
            raise FileNotFoundError(f"no {self._kind.__name__} is saved at {path}: no {_FILE}")
        with closing(files.open(file)) as stream:
            data = b"".join(iter(lambda: stream.readNBytes(_PIECE), b""))
        return from_bytes(self._kind, data, file.toString())


def _locate(spark: SparkSession, folder: str) -> tuple[Any, Any]:
    """Through Hadoop and not fsspec, so that a path means what it does to the other stages."""
    return _compat.hadoop_file(spark, posixpath.join(folder, _FILE))


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
