"""Jobs whose workers come and go. docs/elastic-launch.md is the manual.

`driver` runs such a job, whoever starts its workers: the launcher (`processes`), or a cluster
manager behind a `Pool`.
"""

from typing import TYPE_CHECKING, Any

from commlib.runtime.elastic.limits import Limits
from commlib.runtime.elastic.roster import Worker

if TYPE_CHECKING:
    from commlib.runtime.elastic.pool import Pool, run_on, work

__all__ = ["Limits", "Pool", "Worker", "run_on", "work"]


def __getattr__(name: str) -> Any:
    # These bring in cloudpickle, whose import `commlib run` should not wait for.
    if name in ("Pool", "run_on", "work"):
        from commlib.runtime.elastic import pool

        return getattr(pool, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
