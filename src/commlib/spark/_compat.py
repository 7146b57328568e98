"""Every use of PySpark's private names."""

from contextlib import suppress
from typing import Any

from commlib._util.compat import PrivateNames

_private = PrivateNames("pyspark", "4.1")


def active_context() -> Any:
    """Return the SparkContext, or None. The public way would start one."""
    return _private.resolve("pyspark:SparkContext._active_spark_context")


def scala_context(context: Any) -> Any:
    return _private.get(context, "_jsc").sc()


def close_thread_connection(context: Any) -> None:
    """Close this thread's connection to the JVM, which holds a thread there."""
    # A stopped context has no gateway, and a thread that made no call has no connection.
    with suppress(AttributeError):
        context._gateway._gateway_client.get_thread_connection().close()


def hadoop_file(spark: Any, path: str) -> tuple[Any, Any]:
    """Return Hadoop's FileSystem and Path for `path`, as the session is configured."""
    file = _private.get(spark, "_jvm").org.apache.hadoop.fs.Path(path)
    configuration = _private.get(spark, "_jsparkSession").sessionState().newHadoopConf()
    return file.getFileSystem(configuration), file


def placeholder_parent() -> Any:
    """Return the parent of a param that is declared in a class, before there is an instance."""
    return _private.resolve("pyspark.ml.param:Params._dummy")()


def set_params(stage: Any, values: dict[str, Any]) -> None:
    """Unlike `Params.set`, this takes None for any param, a subclass's included."""
    _private.get(stage, "_set")(**values)


def set_defaults(stage: Any, values: dict[str, Any]) -> None:
    _private.get(stage, "_setDefault")(**values)


def set_uid(stage: Any, uid: str) -> None:
    _private.get(stage, "_resetUid")(uid)
