"""How an estimator starts its ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO, TypeVar

from commlib.spark import runner
from commlib.spark.options import RunOptions

__all__ = ["SparkBackend"]

_T = TypeVar("_T")


class SparkBackend:
    """Holds arguments of `commlib.spark.run`, for an estimator's `backend`.

    Args:
        num_proc: The number of ranks, by default Spark's default parallelism.
        env: Variables for the ranks.
        start_timeout: Seconds to wait for Spark to run all the tasks.
        stdout: Where the ranks' standard output goes, by default the driver's.
        stderr: The same for their standard error.
        verbose: 0 is silent about a wait for executors, and 2 logs more.
        nics: The network interfaces to use.
        use_mpi: No effect.
        use_gloo: No effect.
        extra_mpi_args: No effect.
        prefix_output_with_timestamp: No effect.
    """

    def __init__(
        self,
        num_proc: int | None = None,
        env: Mapping[str, str] | None = None,
        *,
        start_timeout: float | None = None,
        stdout: TextIO | None = None,
        stderr: TextIO | None = None,
        verbose: int = 1,
        nics: str | Iterable[str] | None = None,
        use_mpi: bool | None = None,
        use_gloo: bool | None = None,
        extra_mpi_args: str | None = None,
        prefix_output_with_timestamp: bool = False,
    ) -> None:
        self._num_proc, self._env, self._start_timeout = num_proc, dict(env or {}), start_timeout
        self._rest = stdout, stderr, verbose, nics

    def num_processes(self) -> int:
        """Return the number of ranks. Without a SparkContext, raise RuntimeError."""
        return self.options().num_proc

    def run(
        self,
        fn: Callable[..., _T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[_T]:
        """Call `commlib.spark.run` with these settings, and raise as it does.

        Args:
            fn: The function for every rank.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            env: More variables for the ranks.

        Returns:
            The results in rank order.
        """
        return runner.launch(self.options(env), fn, args, kwargs)

    def options(
        self, env: Mapping[str, str] | None = None, start_timeout: float | None = None
    ) -> RunOptions:
        """Return the checked options for one job.

        Args:
            env: More variables for the ranks.
            start_timeout: Overrides the backend's own.
        """
        timeout = start_timeout or self._start_timeout
        return RunOptions.of(self._num_proc, timeout, {**self._env, **(env or {})}, *self._rest)
