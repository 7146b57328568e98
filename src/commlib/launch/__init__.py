"""Starting the ranks of a job, here or over ssh. docs/launcher.md is the manual."""

from typing import TYPE_CHECKING, Any

from commlib.launch.command import launch
from commlib.launch.lost_output import LostOutputError
from commlib.launch.ssh import Ssh

if TYPE_CHECKING:
    from commlib.launch.function import RankError, run

__all__ = ["LostOutputError", "RankError", "Ssh", "launch", "run"]


def __getattr__(name: str) -> Any:
    # These bring in cloudpickle, whose import `commlib run` should not wait for.
    if name in ("RankError", "run"):
        from commlib.launch import function

        return getattr(function, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
