"""The libraries under test, and how each is started."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import COLLECTIVES, ProgramSpec


class UnavailableError(Exception):
    """A library or a device cannot be used. The message says why."""


@dataclass(frozen=True)
class Setting:
    """One way to run a library."""

    name: str
    #: The command that starts a program on each rank.
    launcher: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    #: See `ProgramSpec.options`.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: The one benchmark to which it makes a difference, if there is only one.
    only: str | None = None


@dataclass(frozen=True)
class Candidate:
    """A library under test. Its figures are those of its best setting."""

    name: str
    #: See `ProgramSpec` for these two.
    library: str = ""
    program: str = COLLECTIVES
    settings: Sequence[Setting] = ()
    python: str = sys.executable
    version: str = ""
    #: Whether it is another library than commlib.
    is_peer: bool = False
    #: Whether its ranks use the processor even when idle, and so must be stopped between calls.
    polls: bool = False
    #: Its number of ranks, where that is not the plan's.
    ranks: int | None = None

    def label(self, setting: str) -> str:
        return f"{self.name} ({setting})" if len(self.settings) > 1 else self.name

    def spec(self, plan: Plan, options: Mapping[str, Any], **more: Any) -> ProgramSpec:
        return ProgramSpec(
            self.program, self.library, plan.device, plan.share_gpus, dict(options), **more
        )


def commlib_run(plan: Plan, variables: Iterable[str] = ()) -> list[str]:
    """Return the `commlib run` for a plan, which takes `variables` to the other hosts."""
    launcher = [sys.executable, "-m", "commlib", "run", "-n", str(plan.ranks)]
    if plan.hosts:
        launcher += [f"--hosts={host.name} slots={host.slots}" for host in plan.hosts]
        launcher += [f"--ssh-command={shlex.join(plan.ssh)}", *export_flags(variables)]
    return launcher


def export_flags(variables: Iterable[str]) -> list[str]:
    """Return the flags with which `commlib run` and Open MPI take variables to other hosts."""
    return [word for name in variables for word in ("-x", name)]
