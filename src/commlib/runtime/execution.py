"""Running one job, from its first process to its last."""

import math
import os
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from commlib._rpc import Endpoint
from commlib._util.text import name_ranks
from commlib.errors import CommError
from commlib.rendezvous import interfaces, network, variables
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.role_server import RoleServer
from commlib.rendezvous.secret import new_secret
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime import addresses, environment, servers, signals
from commlib.runtime.call import Call
from commlib.runtime.crew import Crew
from commlib.runtime.events import Events, OutputClosed, Signalled
from commlib.runtime.job import Job
from commlib.runtime.layout import Share, lay_out
from commlib.runtime.order import Order
from commlib.runtime.relay import OutputRelay
from commlib.runtime.result import JobResult, conclude
from commlib.runtime.sinks import STREAM_NAMES, say
from commlib.runtime.supervisor import Supervisor
from commlib.settings import Settings


def execute(job: Job, call: Call | None = None) -> JobResult:
    """Run `job`, leaving no process behind. An OSError or a CommError means that it never began."""
    settings, layout = job.settings(), servers.with_servers(lay_out(job.n, job.hosts), job.servers)
    processes = layout[-1].ranks.stop
    give_up_at = time.monotonic() + (math.inf if job.timeout is None else job.timeout)
    events = Events()
    with ExitStack() as stack:
        stack.enter_context(
            signals.intercepted(lambda n: events.put(Signalled(n, time.monotonic())))
        )
        copies = {
            rank: [stack.enter_context(file) for file in open_copies(job, rank)]
            for rank in range(processes)
        }
        remote = [share.remote for share in layout]
        listener, endpoints = listen(settings, remote=any(remote), local=not all(remote))
        stack.enter_context(listener)
        secret = settings.secret or new_secret()
        hub = (RoleServer if job.servers else RendezvousServer)(
            listener, os.fsencode(secret), job.n
        )
        hub.serve_job()
        stack.callback(hub.close)

        relay = OutputRelay(processes, job.tag, copies, lambda: events.put(OutputClosed()))
        crew = Crew(layout, events.put, relay, call)
        supervisor = Supervisor(job.n, crew, hub, events, job.grace, give_up_at)
        stack.callback(relay.finish, supervisor.collect)
        with closing(crew):
            request = addresses.JoinToken(endpoints, secret, settings.interface, settings.ports)
            crew.connect(job.ssh, request, settings.heartbeat_timeout)
            if supervisor.await_hosts(job.start_timeout):
                _announce(crew, settings)
                crew.start(_orders(job, crew, request))
                relay.start()
                supervisor.supervise()
    supervisor.collect()
    return conclude(supervisor, crew, hub.exit_reports, relay)


def open_copies(job: Job, rank: int) -> list[BinaryIO]:
    """Return the files that also get a rank's stdout and stderr, if the job has such."""
    if job.output_folder is None:
        return []
    folder = Path(job.output_folder, f"rank.{rank:0{len(str(job.n - 1))}}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files = [stack.enter_context((folder / name).open("wb", 0)) for name in STREAM_NAMES]
            stack.pop_all()
    except OSError as error:
        raise CommError(f"cannot write output to {error.filename}: {error.strerror}") from None
    return list(files)


def listen(
    settings: Settings, *, remote: bool, local: bool
) -> tuple[socket.socket, list[Endpoint]]:
    """Open the hub's port, for ranks on other hosts, on this one, or both."""
    found: list[interfaces.Local] = []
    if remote:
        try:
            found = interfaces.candidates(settings.interface)
        except CommError:
            if local:
                raise
            found = interfaces.candidates(None)  # A login host need not be on the ranks' fabric.
    own = [each.address for each in found] or [LOOPBACK]
    listener = network.listen_for_hosts(own, settings.ports)
    return listener, [Endpoint(address, listener.getsockname()[1]) for address in own]


def _announce(crew: Crew, settings: Settings) -> None:
    names = {f"{socket.gethostname()} {network.identity()}": socket.gethostname()}
    if all(share.remote for share in crew.layout):
        names.clear()
    for share, host in crew.remote.items():
        assert host.route is not None
        if settings.log_level in ("info", "debug"):
            say([f"starting {name_ranks(share.ranks)} on {share.host} ({host.route.address})"])
        if share.serves:
            continue
        if host.route.identity in names and settings.log_level != "error":
            twins = f"{names[host.route.identity]} and {share.host}"
            say([f"warning: {twins} are one host, so its ranks share cores and local ranks"])
        names[host.route.identity] = share.host


def _orders(job: Job, crew: Crew, request: addresses.JoinToken) -> dict[Share, Order]:
    routes = {share: host.route for share, host in crew.remote.items() if host.route}
    if master := routes.get(crew.layout[0]):
        address, port = master.address, master.spare_port
    else:
        address = next((route.hub_address for route in routes.values()), LOOPBACK)
        port = addresses.spare_port(address, request.ports)
    # An inherited MASTER_PORT may be another job's.
    shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port), **job.env}
    shared |= servers.variables(crew.layout)
    shared[environment.SECRET] = request.secret
    forwarded = environment.forwarded(job.forward)
    places = environment.places([share for share in crew.layout if not share.serves])
    orders = {}
    for share in crew.layout:
        hub = request.hub[0]
        if share.remote:
            hub = hub._replace(host=routes[share].hub_address)
        env = (forwarded if share.remote else {}) | shared | {variables.LAUNCHER: str(hub)}
        if share.serves:
            orders[share] = servers.order(share, env)
            continue
        own = {rank: places[rank] for rank in share.ranks}
        orders[share] = Order(list(job.command), env, own, job.bind)
    return orders
