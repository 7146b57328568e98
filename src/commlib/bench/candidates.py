"""Who is timed, and how each of them is started."""

import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from commlib import __version__
from commlib.bench import ucx
from commlib.bench.plan import Plan
from commlib.settings import Settings


@dataclass(frozen=True)
class Setting:
    """One way to run a library."""

    name: str
    #: The command that starts a program on each rank.
    launcher: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    #: The one benchmark to which it makes a difference, if there is only one.
    only: str | None = None
    #: See `WorkerSpec.variant`.
    variant: str = ""


@dataclass(frozen=True)
class Candidate:
    """A column of the report."""

    name: str
    #: See `WorkerSpec.library`.
    library: str
    python: str
    version: str
    settings: list[Setting]
    is_peer: bool
    #: Whether its ranks use the processor even when idle, and so must be stopped between turns.
    polls: bool = False

    def settings_for(self, benchmark: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.only in (None, benchmark)]

    def label(self, setting: Setting) -> str:
        return f"{self.name} ({setting.name})" if len(self.settings) > 1 else self.name


def commlib_launcher(ranks: int) -> list[str]:
    return [sys.executable, "-m", "commlib", "run", "-n", str(ranks)]


def commlib_setting(plan: Plan, name: str, env: Mapping[str, str]) -> Setting:
    """Return a setting that `commlib run` starts, on the plan's hosts."""
    launcher = commlib_launcher(plan.ranks)
    if plan.hosts:
        launcher += [f"--hosts={host.name} slots={host.slots}" for host in plan.hosts]
        launcher += [f"--ssh-command={shlex.join(plan.ssh)}", *exporting(env)]
    return Setting(name, launcher, env)


def exporting(variables: Iterable[str]) -> list[str]:
    """Return the flags with which `commlib run` and Open MPI take variables to other hosts."""
    return [word for name in variables for word in ("-x", name)]


def commlib_candidates(plan: Plan) -> list[Candidate]:
    """Return commlib on ordinary arrays, and for allreduce on arrays from `comm.empty`."""
    env = {"COMMLIB_TRANSPORT": plan.transport, **ucx.variables(plan)}
    setting = commlib_setting(plan, "tuned" if Settings.load().tuning else "default", env)
    version = f"commlib {__version__}"
    found = [Candidate("commlib", "commlib", sys.executable, version, [setting], is_peer=False)]
    if plan.transport != "ucx" and plan.device == "cpu":  # Or else it is the same call.
        shared = [Setting(setting.name, setting.launcher, env, only="allreduce")]
        found.append(
            Candidate("comm.empty", "commlib-shared", sys.executable, version, shared, False)
        )
    return found
