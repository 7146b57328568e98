"""Starting the ranks of a job, here or over ssh. docs/launcher.md is the manual."""

from typing import TYPE_CHECKING, Any

from commlib.runtime.command import launch
from commlib.runtime.lost_output import LostOutputError
from commlib.runtime.ssh import Ssh

if TYPE_CHECKING:
    from commlib.runtime.function import RankError, run

__all__ = ["LostOutputError", "RankError", "Ssh", "launch", "run"]


def __getattr__(name: str) -> Any:
    # These bring in cloudpickle, whose import `commlib run` should not wait for.
    if name in ("RankError", "run"):
        from commlib.runtime import function

        return getattr(function, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
