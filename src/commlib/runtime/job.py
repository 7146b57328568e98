"""What a job is: its command, its hosts and its limits."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TextIO, TypedDict

from commlib._util import checks
from commlib._util.text import counted
from commlib.runtime.hosts import Host, Hosts, parse_hosts
from commlib.runtime.scaling import DEFAULT_COOLDOWN, Scaling, default_timeout
from commlib.runtime.servers import Servers, parse_servers
from commlib.runtime.ssh import Ssh
from commlib.settings import Settings, variable_name

DEFAULT_GRACE = 5.0
DEFAULT_START_TIMEOUT = 120.0


class ElasticOptions(TypedDict, total=False):
    """Any of the first three makes a job elastic. None is the same as leaving one out."""

    min_np: int | None
    max_np: int | None
    host_discovery_script: str | os.PathLike[str] | None
    slots_per_host: int | None
    elastic_timeout: float | None
    reset_limit: int | None
    cooldown_range: Sequence[float] | None


class Options(ElasticOptions, total=False):
    """The keywords of `commlib.run` and of `launch`."""

    env: Mapping[str, str] | None
    hosts: Hosts | None
    servers: int | Hosts | None
    ssh: Ssh | None
    forward: Sequence[str]
    output_folder: str | os.PathLike[str] | None
    bind: bool
    tag: bool
    grace: float
    timeout: float | None
    start_timeout: float


@dataclass(frozen=True, kw_only=True)
class Job:
    n: int
    command: Sequence[str] = ()
    call: bytes | None = field(default=None, repr=False)
    """A pickled function for every worker to call, from `calls.dump_call`."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    hosts: Sequence[Host] | None = None
    """None is this host, with any number of slots."""
    servers: Servers | None = None
    ssh: Ssh = field(default_factory=Ssh)
    forward: Sequence[str] = ()
    """Further variables that go to other hosts: names, or patterns with `*`."""
    output_folder: str | os.PathLike[str] | None = None
    stdout: TextIO | None = None
    """None is this process's, as for `stderr`."""
    stderr: TextIO | None = None
    bind: bool = True
    tag: bool = True
    grace: float = DEFAULT_GRACE
    timeout: float | None = None
    start_timeout: float = DEFAULT_START_TIMEOUT
    scaling: Scaling | None = None
    """Only an elastic job has this, and the next two."""
    discovery_script: str | None = None
    slots_per_host: int | None = None

    @classmethod
    def of(cls, command: Sequence[str], n: int, options: Options) -> Self:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        if "hosts" in given:
            given["hosts"] = parse_hosts(given["hosts"])
        given["servers"] = parse_servers(given.get("servers"))
        if own := {key: given.pop(key) for key in ElasticOptions.__optional_keys__ & given.keys()}:
            given |= _elastic(n, own)
        return cls(n=n, command=command, **given)

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1)
        if self.hosts is not None and self.n > (slots := sum(host.slots for host in self.hosts)):
            raise ValueError(
                f"{self.n} ranks do not fit in the {counted(slots, 'slot')} of the hosts. "
                "A host has one unless it is given more, as in HOST:4."
            )
        if self.timeout is not None:
            checks.number("timeout", self.timeout, above=0)
        checks.number("start_timeout", self.start_timeout, above=0)
        checks.number("grace", self.grace, at_least=0)
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"env must map strings to strings, and its {name!r} does not")
            if "=" in name or "\0" in name + value:
                raise ValueError(f"env cannot hold {name!r}: a name has no '=', and nothing a NUL")
        if any("\0" in word for word in self.command):
            raise ValueError("the command cannot hold a NUL")
        if isinstance(self.forward, str) or not all(isinstance(x, str) for x in self.forward):
            raise TypeError(f"forward must be a list of variables' names, not {self.forward!r}")
        if self.scaling is not None:
            self._check_elastic()

    @property
    def bounds(self) -> Scaling:
        """Those of a fixed job have its size as both the minimum and the maximum."""
        return self.scaling or Scaling(n=self.n, min_np=self.n, max_np=self.n)

    def settings(self) -> Settings:
        return settings_of(self.env)

    def _check_elastic(self) -> None:
        if self.servers is not None:
            raise ValueError("an elastic job cannot have parameter servers")
        if self.slots_per_host is not None:
            checks.integer("slots_per_host", self.slots_per_host, 1)
            if self.discovery_script is None:
                raise ValueError("the slots per host are for the hosts of a discovery script")
        if (script := self.discovery_script) is None:
            return
        if self.hosts is not None:
            raise ValueError("give either hosts or a discovery script, but not both")
        if os.path.isfile(script):
            if not os.access(script, os.X_OK):
                raise ValueError(f"the discovery script {script} cannot be run; try chmod +x")
        elif not (script.split()[1:] or shutil.which(os.path.expanduser(script))):
            raise ValueError(f"the discovery script {script!r} was not found")


def settings_of(env: Mapping[str, str]) -> Settings:
    """Return the settings that ranks with `env` will have, unless they pass `init` others."""
    given = {each.name: env.get(variable_name(each.name)) for each in fields(Settings)}
    return Settings.load(**{name: value or None for name, value in given.items()})


def _elastic(n: int, given: dict[str, Any]) -> dict[str, Any]:
    script = given.get("host_discovery_script")
    if script is None and given.keys().isdisjoint({"min_np", "max_np"}):
        raise ValueError(
            f"only an elastic job has a {min(given).replace('_', ' ')}: give a minimum or a "
            "maximum number of ranks, or a host discovery script"
        )
    scaling = Scaling(
        n=n,
        min_np=given.get("min_np"),
        max_np=given.get("max_np"),
        timeout=given["elastic_timeout"] if "elastic_timeout" in given else default_timeout(),
        reset_limit=given.get("reset_limit"),
        cooldown=tuple(given.get("cooldown_range", DEFAULT_COOLDOWN)),
    )
    return {
        "scaling": scaling,
        "discovery_script": None if script is None else os.fsdecode(script),
        "slots_per_host": given.get("slots_per_host"),
    }
