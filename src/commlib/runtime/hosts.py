"""Lists of hosts as users write them: after `-H`, or in a hostfile."""

import ipaddress
import json
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from commlib._util.files import read_within

MOST_MEBIBYTES = 4
"""Of a hostfile, or of what a discovery script prints."""
_MOST_LINES = 200_000
_LONGEST_ENTRY = 1000
_MOST_SLOTS = 1024
_FORMS = "write HOST, HOST:SLOTS or HOST slots=SLOTS"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")


class Host(NamedTuple):
    name: str
    """A host name, an alias of ssh's or an address, perhaps behind `user@`."""
    slots: int


Hosts = str | Mapping[str, int] | Iterable[str | tuple[str, int]]
"""As in "a:4,b:4", {"a": 4, "b": 4}, ["a:4", "b:4"] or [("a", 4), ("b", 4)]."""


def parse_hosts(hosts: Hosts) -> list[Host]:
    """Return each host once, in the order of first mention, with the sum of its slots."""
    if isinstance(hosts, str):
        entries: Iterable[object] = [part for part in re.split("[,\n]", hosts) if part.strip()]
    elif isinstance(hosts, Iterable):
        entries = hosts.items() if isinstance(hosts, Mapping) else hosts
    else:
        raise TypeError(f"hosts must be a string such as 'a:4,b:4', or a list, not {hosts!r}")
    found = []
    for entry in entries:
        if isinstance(entry, tuple) and len(entry) == 2:
            entry = f"{entry[0]} slots={entry[1]}"
        if not isinstance(entry, str):
            raise TypeError(f"a host must be a string, or a name and its slots, not {entry!r}")
        try:
            found.append(_parse_entry(entry))
        except ValueError as error:
            raise ValueError(f"in the host {entry.strip()!r}: {error}") from None
    if not found:
        raise ValueError("the list of hosts is empty")
    return _merged(found)


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """Return the hosts of a file that has one on each line, as `parse_hosts` would."""
    text = read_text(path, "hostfile", MOST_MEBIBYTES)
    try:
        found = list(_parse_lines(text, 1))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not found:
        raise ValueError(f"the hostfile {path} names no host")
    return _merged(found)


def parse_listing(data: bytes, slots: int | None) -> list[Host]:
    """Return the hosts that a discovery script printed. One without a count has `slots`.

    As with Horovod, naming a host again adds nothing, except where lines are the only count.
    """
    found = list(_parse_lines(_decoded(data), slots or 0))
    lines = Counter(host.name.lower() for host in found if not host.slots)
    counted = (Host(host.name, host.slots or lines[host.name.lower()]) for host in found)
    return _merged(counted, max)


def check_fillable(hosts: Iterable[Host], source: str) -> None:
    """For a job in which every slot gets a process, where "node1:8080" would bring a host down."""
    for host in hosts:
        if host.slots > _MOST_SLOTS:
            raise ValueError(
                f"{source} gave {host.name} {host.slots} slots, and a host can have "
                f"{_MOST_SLOTS}: the number behind a colon is not a port"
            )


def read_text(path: str | os.PathLike[str], what: str, mebibytes: int) -> str:
    """Read a file of the user's, in UTF-8 or in what its byte-order mark says."""
    try:
        with open(path, "rb") as file:
            data = read_within(file, mebibytes)
    except OSError as error:
        raise ValueError(f"cannot read the {what} {path}: {error.strerror}") from None
    return _decoded(data)


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _parse_lines(text: str, default: int) -> Iterator[Host]:
    lines = re.split("\r\n|\r|\n", text, maxsplit=_MOST_LINES)
    if any(lines[_MOST_LINES:]):
        raise ValueError(f"line {_MOST_LINES + 1}: the limit is {_MOST_LINES:,} lines")
    for number, line in enumerate(lines, 1):
        # Files that were joined with cat have a byte-order mark in the middle.
        if entry := line.lstrip("\ufeff").partition("#")[0].strip():
            try:
                yield _parse_entry(entry, default)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None


def _parse_entry(entry: str, default: int = 1) -> Host:
    if len(entry) > _LONGEST_ENTRY:
        raise ValueError(f"a host's entry is limited to {_LONGEST_ENTRY:,} characters")
    word, *options = re.sub(r"\s*=\s*", "=", entry).split() or [""]
    name, slots = _split_host(word)
    given = {} if slots is None else {"slots": _slots(slots)}
    for option in options:
        key, equals, value = option.partition("=")
        key = key.lower().replace("-", "_")
        if not equals or key not in ("slots", "max_slots"):
            raise ValueError(f"{option!r} is not understood; {_FORMS}")
        if key in given:
            raise ValueError(f"{key} is given twice")
        given[key] = _slots(value)
    # Open MPI's limit on oversubscription, which there too stands in for a missing count.
    count = given.get("slots", given.get("max_slots", default))
    if count > given.get("max_slots", count):
        raise ValueError("slots is more than max_slots")
    return Host(name, count)


def _split_host(word: str) -> tuple[str, str | None]:
    if word.startswith("-"):
        raise ValueError(f"a host's name cannot start with '-', as {word!r} does")
    user, at, rest = word.rpartition("@")
    if at and not _USER.fullmatch(user):
        raise ValueError(f"{user!r} is not a user's name")
    slots: str | None
    if bracketed := _BRACKETED.fullmatch(rest):
        name, slots = _ipv6(bracketed[1]), bracketed[2]
    elif rest.count(":") > 1:
        name, slots = _ipv6(rest), None
    else:
        name, colon, count = rest.partition(":")
        slots = count if colon else None
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a host's name or address; {_FORMS}")
    return user + at + name, slots


def _ipv6(text: str) -> str:
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        address = None
    if address is None or not _NAME.fullmatch(address.scope_id or "none"):
        raise ValueError(
            f"{text!r} is not an IPv6 address; {_FORMS}, with an address in brackets before a colon"
        )
    return str(address)


def _slots(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text) > 0):
        raise ValueError(f"the number of slots must be a positive integer, not {text!r}")
    return int(text)


def _merged(hosts: Iterable[Host], combine: Callable[[int, int], int] = operator.add) -> list[Host]:
    merged: dict[str, Host] = {}
    for host in hosts:
        name, slots = merged.get(host.name.lower(), (host.name, 0))
        merged[host.name.lower()] = Host(name, combine(slots, host.slots))
    return list(merged.values())
