"""The arguments that `run`, `run_elastic` and the estimators have in common."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TextIO

from pyspark import SparkContext

from commlib.runtime.job import Job
from commlib.settings import Settings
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
        count: Any = context.defaultParallelism if num_proc is None else num_proc
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"num_proc must be a positive integer, not {num_proc!r}")
        timeout = _default_start_timeout() if start_timeout is None else start_timeout
        variables = {"COMMLIB_LOG_LEVEL": "info"} if verbose >= 2 else {}
        if nics:
            variables["COMMLIB_INTERFACE"] = nics if isinstance(nics, str) else ",".join(nics)
        variables |= env or {}
        Job(n=count, command=(), env=variables, start_timeout=timeout)  # which checks them
        streams = stdout or sys.stdout, stderr or sys.stderr
        return cls(context, int(count), timeout, variables, *streams, verbose)

    @property
    def exit_timeout(self) -> float:
        """How long a rank's threads and exit handlers may go on, as when they save a model."""
        return Settings.load(timeout=self.env.get("COMMLIB_TIMEOUT") or None).timeout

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
