"""Where workers and parameter servers meet, by our variables or by BytePS's.

The workers meet first as they always do, so servers go with any way of starting those.
"""

import enum
import functools
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from commlib.errors import CommError
from commlib.rendezvous import exit_report, interfaces, network, variables
from commlib.rendezvous.channel import Channel, Kind
from commlib.rendezvous.client import ServerKind, closed_on_error
from commlib.rendezvous.dial import dial
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import Endpoint
from commlib.rendezvous.role_server import RoleClient, RoleServer
from commlib.rendezvous.secret import job_key
from commlib.rendezvous.single import SingleRank
from commlib.settings import Settings

SERVERS = "COMMLIB_SERVERS"
ADDRESS = "COMMLIB_SERVER_ADDRESS"
SERVER_RANK = "COMMLIB_SERVER_RANK"
"""Set by `commlib run`, so that it and the job know a server by the same number."""

_ROLES = ("worker", "server", "scheduler")


class Owner(enum.Enum):
    """Who runs the role_server."""

    LAUNCHER = "the launcher"
    RANK_0 = "rank 0"
    SCHEDULER = "the scheduler"


class ServerAddress(NamedTuple):
    owner: Owner
    name: str
    endpoints: tuple[Endpoint, ...]


def dmlc_role() -> str | None:
    """Return this process's role in a job of BytePS's kind. Our launcher overrules those."""
    role = variables.text("DMLC_ROLE")
    if role is None or variables.text(variables.LAUNCHER):
        return None
    if role.lower() not in _ROLES:
        raise ValueError(f"DMLC_ROLE must be one of {', '.join(_ROLES)}, not {role!r}")
    return role.lower()


def dmlc_is_distributed() -> bool:
    """BytePS runs a job of one host with no scheduler and no server, unless it is forced."""
    is_forced = variables.text("BYTEPS_FORCE_DISTRIBUTED") not in (None, "0")
    return variables.integer("DMLC_NUM_WORKER", 1) > 1 or is_forced


def server_count() -> int:
    """As a worker, return how many servers the job has."""
    if variables.text(SERVERS):
        return variables.integer(SERVERS, 0)
    if dmlc_role() == "worker" and variables.text("DMLC_NUM_SERVER") and dmlc_is_distributed():
        return variables.integer("DMLC_NUM_SERVER", 0)
    return 0


def find() -> ServerAddress:
    if address := variables.text(ADDRESS):
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"the servers' address must be HOST:PORT, not {address!r}")
        return _resolved(Owner.RANK_0, host, int(port))
    if endpoints := variables.launcher_endpoints():
        return ServerAddress(Owner.LAUNCHER, "", endpoints)
    if dmlc_role():
        return _dmlc_site()
    raise ValueError(
        f"workers and servers need a place to meet: set {ADDRESS} on all of them to rank 0's "
        "HOST:PORT, or use commlib run --servers"
    )


def from_dmlc(settings: Settings) -> Rendezvous | None:
    """The workers of a job that BytePS's variables describe, without its servers."""
    if (role := dmlc_role()) is None or variables.text("DMLC_NUM_WORKER") is None:
        return None
    if role != "worker":
        raise ValueError(f"DMLC_ROLE is {role}: run `commlib server` here, and not the script")
    local, per_host = 0, 1
    if variables.text("BYTEPS_LOCAL_SIZE"):
        local, per_host = variables.rank_and_size("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE")
    host, hosts = 0, variables.integer("DMLC_NUM_WORKER", 1)
    if hosts > 1:
        host, hosts = variables.rank_and_size("DMLC_WORKER_ID", "DMLC_NUM_WORKER")
    if hosts * per_host == 1:
        return SingleRank()
    return as_worker(_dmlc_site(), host * per_host + local, hosts * per_host, 0, settings)


def as_worker(
    site: ServerAddress, rank: int, workers: int, servers: int, settings: Settings
) -> RoleClient:
    key = job_key(settings)
    if rank == 0 and site.owner is Owner.RANK_0:
        serve(site, key, os.getpid())
    hello = {"rank": rank, "size": workers, "servers": servers}
    visitor = _visit(site, hello, settings, is_open=site.owner is Owner.LAUNCHER)
    if site.owner is Owner.SCHEDULER:
        assert visitor.hub is not None
        with closed_on_error(visitor):
            _be_present(visitor.hub, key, os.getpid())
    return visitor


def as_server(site: ServerAddress, settings: Settings, is_again: bool) -> RoleClient:
    """Wait for the workers' next `init`. If it `is_again`, a closed role_server will not open."""
    is_launched = site.owner is Owner.LAUNCHER
    rank = variables.integer(SERVER_RANK, 1) if variables.text(SERVER_RANK) else None
    if is_launched and rank is not None:
        exit_report.send_at_exit(rank, site.endpoints[0], job_key(settings))
    # A script may work for long before it needs the servers, and the launcher ends them.
    timeout = math.inf if is_launched else settings.timeout
    quiet = replace(settings, timeout=timeout, log_level="error")
    return _visit(site, {"role": "server", "rank": rank}, quiet, is_launched or is_again)


@functools.cache
def serve(site: ServerAddress, key: bytes, pid: int) -> RoleServer:
    """Run the role_server for as long as this process lives, so that the servers know when to end."""
    role_server = RoleServer(_listen(site), key)
    role_server.serve_job()
    return role_server


@functools.cache
def _be_present(scheduler: Endpoint, key: bytes, pid: int) -> Channel:
    """The connection ends with this process, and the scheduler with the last of them."""
    channel = dial(scheduler, key, lambda: 0.2)
    channel.send_fields(Kind.HELLO, role="present")
    return channel


def _visit(
    site: ServerAddress, hello: dict[str, Any], settings: Settings, is_open: bool
) -> RoleClient:
    host = ServerKind.ANNOUNCED if is_open else ServerKind.MASTER
    visitor = RoleClient(hello, job_key(settings), settings, site.owner.value)
    with closed_on_error(visitor):
        visitor.connect(
            site.endpoints, ServerKind.LAUNCHER if site.owner is Owner.LAUNCHER else host
        )
    return visitor


def _dmlc_site() -> ServerAddress:
    port = variables.integer("DMLC_PS_ROOT_PORT", 1, 65535)
    if dmlc_role() == "worker" and not dmlc_is_distributed():
        return _resolved(Owner.RANK_0, network.LOOPBACK, port)
    if (host := variables.text("DMLC_PS_ROOT_URI")) is None:
        raise ValueError("DMLC_PS_ROOT_URI must name the scheduler's host, but is not set")
    return _resolved(Owner.SCHEDULER, host, port)


def _resolved(owner: Owner, host: str, port: int) -> ServerAddress:
    host = host.strip("[]")
    if not (endpoints := network.resolve(host, port)):
        raise ValueError(f"{host!r}, where {owner.value} should be, is no address or known host")
    return ServerAddress(owner, host, tuple(endpoints))


def _listen(site: ServerAddress) -> socket.socket:
    endpoints: Sequence[Endpoint] = site.endpoints
    first = endpoints[0]
    # A host often knows its own name as loopback, or as every address that it has.
    is_own_name = site.name not in (first.host, "localhost")
    if is_own_name and (len(endpoints) > 1 or network.is_loopback(first.host)):
        own = [local.address for local in interfaces.local_addresses()]
        endpoints = [Endpoint(network.wildcard(own), first.port)]
    try:
        return network.listen(endpoints)
    except OSError as error:
        raise CommError(
            f"{site.owner.value} cannot listen on {site.name}, port {first.port}: "
            f"{os.strerror(error.errno or 0)}"
        ) from None
