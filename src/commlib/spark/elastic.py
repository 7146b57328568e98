"""A function on ranks that come and go with Spark's executors."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, TextIO, TypeVar

from commlib.runtime.elastic import Limits, run_on
from commlib.runtime.elastic.limits import default_timeout
from commlib.runtime.function import check_callable
from commlib.runtime.lost_output import unless_lost
from commlib.runtime.venue import shared_variables
from commlib.spark.options import RunOptions
from commlib.spark.pool import TaskPool

_T = TypeVar("_T")


def run_elastic(
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_T]:
    """Call `fn` as an elastic job, and return the last ranks' results in rank order.

    It starts when Spark runs `num_proc` tasks, grows to `max_num_proc`, and waits up to
    `elastic_timeout` seconds below `min_num_proc`. Both default to `num_proc`, and `min_np` and
    `max_np` are their older names. It raises as `run` does.
    """
    check_callable(fn)
    options = RunOptions.of(num_proc, start_timeout, env, stdout, stderr, verbose, nics)
    most = max_np if max_num_proc is None else max_num_proc
    limits = Limits(
        n=options.num_proc,
        min_np=min_np if min_num_proc is None else min_num_proc,
        max_np=options.num_proc if most is None else most,
        timeout=default_timeout() if elastic_timeout is None else elastic_timeout,
        reset_limit=reset_limit,
    )
    variables = shared_variables(options.env)
    if options.is_local:
        variables.setdefault("COMMLIB_INTERFACE", "lo")
    with closing(TaskPool(options, int(limits.maximum))) as pool:
        pool.await_tasks()
        results = run_on(pool, fn, limits, args, kwargs, variables)
    return unless_lost(results, pool.lost_output.summary())
