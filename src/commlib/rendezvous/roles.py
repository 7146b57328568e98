"""Rendezvous of workers and parameter servers, by our variables or by BytePS's.

The workers first find each other as in any job, so servers work with every launcher.
"""

import enum
import functools
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from commlib._rpc import Channel, Endpoint, dial
from commlib.errors import CommError
from commlib.rendezvous import exit_report, interfaces, network, variables
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.protocol import Hello, Present, ServerHello
from commlib.rendezvous.role_server import RoleServer
from commlib.rendezvous.secret import job_key
from commlib.rendezvous.single import SingleRank
from commlib.settings import Settings

SERVERS = "COMMLIB_SERVERS"
ADDRESS = "COMMLIB_SERVER_ADDRESS"
SERVER_RANK = "COMMLIB_SERVER_RANK"
"""Set by `commlib run`, so that it and the job know a server by the same number."""

_ROLES = ("worker", "server", "scheduler")


class Owner(enum.Enum):
    """Who runs the rendezvous server."""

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
        return _dmlc_address()
    raise ValueError(
        f"workers and servers need a rendezvous address: set {ADDRESS} on all of them to rank 0's "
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
    return as_worker(_dmlc_address(), host * per_host + local, hosts * per_host, 0, settings)


def as_worker(
    address: ServerAddress, rank: int, workers: int, servers: int, settings: Settings
) -> Rendezvous:
    key = job_key(settings)
    if rank == 0 and address.owner is Owner.RANK_0:
        serve(address, key, os.getpid())
    client = _connect(address, Hello(rank, workers, servers=servers), settings, is_open=False)
    if address.owner is Owner.SCHEDULER:
        assert client.server is not None
        with closed_on_error(client):
            _be_present(client.server, key, os.getpid())
    return client


def as_server(address: ServerAddress, settings: Settings, is_again: bool) -> Rendezvous:
    """Wait for the workers' next `init`. If it `is_again`, a closed port will not open."""
    is_launched = address.owner is Owner.LAUNCHER
    rank = variables.integer(SERVER_RANK, 1) if variables.text(SERVER_RANK) else None
    if is_launched and rank is not None:
        exit_report.send_at_exit(rank, address.endpoints[0], job_key(settings))
    # A script may work for long before it needs the servers, and the launcher ends them.
    timeout = math.inf if is_launched else settings.timeout
    quiet = replace(settings, timeout=timeout, log_level="error")
    return _connect(address, ServerHello(rank), quiet, is_open=is_again)


@functools.cache
def serve(address: ServerAddress, key: bytes, pid: int) -> RoleServer:
    """Serve rendezvous for this process's lifetime, so that parameter servers know when to end."""
    role_server = RoleServer(_listen(address), key)
    role_server.serve_job()
    return role_server


@functools.cache
def _be_present(scheduler: Endpoint, key: bytes, pid: int) -> Channel:
    """The connection ends with this process, and the scheduler with the last of them."""
    channel = dial(scheduler, key)
    channel.send(Present())
    return channel


def _connect(
    address: ServerAddress, hello: Hello | ServerHello, settings: Settings, is_open: bool
) -> RendezvousClient:
    kind = ServerKind.ANNOUNCED if is_open else ServerKind.MASTER
    if address.owner is Owner.LAUNCHER:
        kind = ServerKind.LAUNCHER
    client = RendezvousClient(hello, job_key(settings), settings, address.owner.value)
    with closed_on_error(client):
        client.connect(address.endpoints, kind)
    return client


def _dmlc_address() -> ServerAddress:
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


def _listen(address: ServerAddress) -> socket.socket:
    endpoints: Sequence[Endpoint] = address.endpoints
    first = endpoints[0]
    # A host's own name often resolves to loopback, or to all of its addresses.
    is_own_name = address.name not in (first.host, "localhost")
    if is_own_name and (len(endpoints) > 1 or network.is_loopback(first.host)):
        own = [local.address for local in interfaces.local_addresses()]
        endpoints = [Endpoint(network.wildcard(own), first.port)]
    try:
        return network.listen(endpoints)
    except OSError as error:
        raise CommError(
            f"{address.owner.value} cannot listen on {address.name}, port {first.port}: "
            f"{os.strerror(error.errno or 0)}"
        ) from None
