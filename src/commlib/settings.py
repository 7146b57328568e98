"""Every setting of commlib, in one table. docs/settings.md describes them."""

import difflib
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

Transport = Literal["auto", "shm", "tcp", "ucx"]
Backend = Literal["auto", "mpi", "torch"]
LogLevel = Literal["error", "warning", "info", "debug"]
ZeroCopy = Literal["auto", "off"]
Encryption = Literal["auto", "off"]
Kernel = Literal["auto", "avx512", "avx2", "neon", "portable"]


@dataclass(frozen=True)
class _Rule:
    allowed: str
    parse: Callable[[object], object | None]  # None for a value that is not allowed


def _one_of(choices: object) -> _Rule:
    names = get_args(choices)

    def parse(value: object) -> str | None:
        name = value.strip().lower() if isinstance(value, str) else None
        return name if name in names else None

    return _Rule(f"one of {', '.join(names)}", parse)


def _parse_seconds(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return seconds if seconds > 0 else None


def _parse_text(value: object) -> str | None:
    # The core takes C strings, which a NUL would silently cut short.
    return value if isinstance(value, str) and value and "\0" not in value else None


def _parse_interfaces(value: object) -> str | None:
    if isinstance(value, list | tuple) and all(isinstance(entry, str) for entry in value):
        value = ",".join(value)
    if not isinstance(value, str):
        return None
    entries = [entry.strip() for entry in value.split(",")]
    for entry in entries:
        if not re.fullmatch(r"[^\s\0]+", entry):
            return None
        if "/" in entry:  # No interface has that in its name.
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                return None
    return ",".join(entries)


def _parse_ports(value: object) -> range | None:
    if isinstance(value, str) and (ends := re.fullmatch(r"\s*(\d{1,5})\s*-\s*(\d{1,5})\s*", value)):
        value = range(int(ends[1]), int(ends[2]) + 1)
    if isinstance(value, range) and value.step == 1 and 0 < value.start < value.stop <= 2**16:
        return value
    return None


def _parse_streams(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,2}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        return None
    return int(value) if 1 <= int(value) <= 16 else None


def _parse_path(value: object) -> str | None:
    return _parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value)


_PATH = _Rule("the path of a file", _parse_path)
_INTERFACES = _Rule("names or subnets, such as eth0,ib*,10.1.0.0/16", _parse_interfaces)
_PORTS = _Rule("a range of ports, such as 20000-20999", _parse_ports)
_STREAMS = _Rule("an integer from 1 to 16", _parse_streams)
_SECONDS = _Rule("a positive number of seconds, or inf", _parse_seconds)
_TEXT = _Rule("a non-empty string without NUL", _parse_text)


def variable_name(setting: str) -> str:
    """Return the environment variable that holds a setting."""
    return f"COMMLIB_{setting.upper()}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one communicator. Each is an `init` argument and a COMMLIB_* variable."""

    transport: Transport = field(default="auto", metadata={"rule": _one_of(Transport)})
    backend: Backend = field(default="auto", metadata={"rule": _one_of(Backend)})
    timeout: float = field(default=1800.0, metadata={"rule": _SECONDS})
    stall_warning: float = field(default=60.0, metadata={"rule": _SECONDS})
    heartbeat_timeout: float = field(default=60.0, metadata={"rule": _SECONDS})
    interface: str | None = field(default=None, metadata={"rule": _INTERFACES})
    ports: range | None = field(default=None, metadata={"rule": _PORTS})
    streams: int | None = field(default=None, metadata={"rule": _STREAMS})
    secret: str | None = field(default=None, metadata={"rule": _TEXT}, repr=False)
    encryption: Encryption = field(default="auto", metadata={"rule": _one_of(Encryption)})
    log_level: LogLevel | None = field(default=None, metadata={"rule": _one_of(LogLevel)})
    host_id: str | None = field(default=None, metadata={"rule": _TEXT})
    kernel: Kernel = field(default="auto", metadata={"rule": _one_of(Kernel)})
    zero_copy: ZeroCopy = field(default="auto", metadata={"rule": _one_of(ZeroCopy)})
    tuning: str | None = field(default=None, metadata={"rule": _PATH})

    @classmethod
    def load(cls, **overrides: object) -> Self:
        """Take each setting from `overrides`, else from its variable, else from its default.

        An override of None, like an empty variable, counts as not given.
        """
        table = {entry.name: entry for entry in fields(cls)}
        for name in overrides:
            if name not in table:
                raise TypeError(f"unknown setting {name!r}; the settings are {', '.join(table)}")

        values: dict[str, Any] = {}
        for name, entry in table.items():
            origin, given = name, overrides.get(name)
            if given is None:
                origin = variable_name(name)
                given = os.environ.get(origin) or None
            if given is None:
                continue
            rule: _Rule = entry.metadata["rule"]
            values[name] = rule.parse(given)
            if values[name] is None:
                shown = f", not {given!r}" if entry.repr else ""
                raise ValueError(f"{origin} must be {rule.allowed}{shown}")
        return cls(**values)


def misspelt_variables() -> dict[str, str]:
    """Map the variables that nearly name a setting to the ones that do."""
    names = [setting.name for setting in fields(Settings)]
    found = {}
    for variable in sorted(os.environ.keys() - set(map(variable_name, names))):
        prefix, _, name = variable.lower().partition("_")
        # Only near misses: the launcher and the build have COMMLIB_* variables too.
        if prefix == "commlib" and (meant := difflib.get_close_matches(name, names, 1, 0.8)):
            found[variable] = variable_name(meant[0])
    return found
