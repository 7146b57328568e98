"""The arguments that `run`, `run_elastic` and the estimators have in common."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TextIO

from pyspark import SparkContext

from commlib._util import checks
from commlib.runtime.calls import dump_call
from commlib.runtime.environment import cluster_variables
from commlib.runtime.job import Job
from commlib.runtime.scaling import Scaling
from commlib.spark import _compat

_START_TIMEOUT = "HOROVOD_SPARK_START_TIMEOUT"


@dataclass(frozen=True)
class RunOptions:
    context: SparkContext
    num_proc: int
    start_timeout: float
    env: dict[str, str] = field(repr=False)
    stdout: TextIO | None
    stderr: TextIO | None
    verbose: int

    @classmethod
    def of(
        cls,
        num_proc: int | None = None,
        start_timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        stdout: TextIO | None = None,
        stderr: TextIO | None = None,
        verbose: int = 1,
        nics: str | Iterable[str] | None = None,
    ) -> Self:
        context = _compat.active_context()
        if context is None:
            raise RuntimeError(
                "there is no active SparkContext: start a SparkSession first. One of Spark "
                "Connect will not do, since the tasks must reach this process."
            )
        count = context.defaultParallelism if num_proc is None else num_proc
        try:
            count = checks.integer("num_proc", count, 1)
        except TypeError as error:  # Any bad `num_proc` is a ValueError.
            raise ValueError(str(error)) from None
        timeout = _default_start_timeout() if start_timeout is None else start_timeout
        variables = {"COMMLIB_LOG_LEVEL": "info"} if verbose >= 2 else {}
        if nics:
            variables["COMMLIB_INTERFACE"] = nics if isinstance(nics, str) else ",".join(nics)
        variables |= env or {}
        checks.number("start_timeout", timeout, above=0)
        return cls(context, count, timeout, variables, stdout, stderr, verbose)

    def job(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        scaling: Scaling | None = None,
    ) -> Job:
        return Job(
            n=self.num_proc,
            call=dump_call(fn, args, kwargs),
            env=cluster_variables(self.env),
            stdout=self.stdout,
            stderr=self.stderr,
            bind=False,  # A machine's other tasks are not ours.
            scaling=scaling,
        )

    @property
    def is_local(self) -> bool:
        """Tell whether all executors are on this host, so that loopback will do."""
        return bool(self.context.master.startswith("local"))

    @property
    def allocates_dynamically(self) -> bool:
        setting = self.context.getConf().get("spark.dynamicAllocation.enabled", "false")
        return bool(setting.strip().lower() == "true")


def _default_start_timeout() -> float:
    text = os.environ.get(_START_TIMEOUT) or "600"
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{_START_TIMEOUT} must be in seconds, not {text!r}") from None
