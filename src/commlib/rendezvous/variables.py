"""Reading the environment variables that place a process in a job."""

import ipaddress
import os

from commlib._rpc import Endpoint

LAUNCHER = "COMMLIB_LAUNCHER"
"""Set by `commlib run` to the endpoints of its rendezvous server, with commas between them."""
WORKER = "COMMLIB_WORKER"
"""Set only in an elastic job, to the number of the process."""


def text(name: str) -> str | None:
    """Return a variable's value, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def integer(name: str, low: int, high: int = 2**31 - 1) -> int:
    """Return a variable that must be an integer from `low` to `high`."""
    value = text(name) or ""
    if not (value.isdecimal() and low <= int(value) <= high):
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def rank_and_size(rank_name: str = "RANK", size_name: str = "WORLD_SIZE") -> tuple[int, int]:
    size = integer(size_name, 1)
    try:
        return integer(rank_name, 0, size - 1), size
    except ValueError as error:
        raise ValueError(f"{error} ({size_name} is {size})") from None


def worker() -> int | None:
    return None if text(WORKER) is None else integer(WORKER, 0)


def launcher_endpoints() -> tuple[Endpoint, ...]:
    """Return where the launcher may be reached. It is empty if none started this process."""
    value = text(LAUNCHER)
    endpoints = []
    for entry in value.split(",") if value else ():
        host, _, port = entry.strip().rpartition(":")
        try:
            ipaddress.ip_address(host := host.strip("[]"))
            if not (port.isdecimal() and int(port) < 2**16):
                raise ValueError(port)
        except ValueError:
            raise ValueError(
                f"{LAUNCHER} must be ADDRESS:PORT, or several with commas between them, as "
                f"commlib run sets it, not {value!r}"
            ) from None
        endpoints.append(Endpoint(host, int(port)))
    return tuple(endpoints)


def launcher() -> Endpoint | None:
    """Return the first of `launcher_endpoints`, which will do on the launcher's own host."""
    return next(iter(launcher_endpoints()), None)
