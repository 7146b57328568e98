"""An srun without PMI or PMIx: the ranks work out from its variables where rank 0 is."""

import errno
import hashlib
import os
import re
import socket

from commlib._rpc import Endpoint
from commlib.errors import CommError
from commlib.rendezvous import interfaces, master, network, variables
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.protocol import Hello
from commlib.rendezvous.schedulers.step_keys import StepKeys
from commlib.rendezvous.secret import how_to_share
from commlib.rendezvous.server import RendezvousServer
from commlib.settings import Settings

SIZE = "SLURM_STEP_NUM_TASKS"
_NODES = "SLURM_STEP_NODELIST"
_NODES_OF_A_COMPONENT = re.compile(r"SLURM_JOB_NODELIST_(HET|PACK)_GROUP_\d+")

# Below the ports that Linux gives to outgoing connections.
_DEFAULT_PORTS = range(20000, 30000)
_PORTS_TRIED = 8

_ADVICE = "Use srun --mpi=pmi2, or put the address of rank 0's node in MASTER_ADDR."

_RANGES = r"\[(\d+)(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_HOST = rf"(?:[^\[\],\s]|{_RANGES})+"


def join(settings: Settings) -> Rendezvous:
    """Rank 0 takes the first free one of the step's ports, and the others try them all."""
    rank, size = variables.rank_and_size("SLURM_PROCID", SIZE)
    step = f"{variables.integer('SLURM_JOB_ID', 0, 2**32)}.{variables.text('SLURM_STEP_ID')}"
    keys = StepKeys(step, settings)
    key = keys.own_key() if rank else b""
    ports = step_ports(step, settings.ports or _DEFAULT_PORTS)
    names = _candidates_for_task_0()
    with closed_on_error(RendezvousClient(Hello(rank, size), key, settings)) as client:
        if rank == 0:
            advice = how_to_share(settings, is_wrong_here=False)
            client.serve(RendezvousServer(_listen(ports), keys.look_up, size, advice))
        else:
            endpoints = [Endpoint(host, port) for host in _resolve(names) for port in ports]
            client.connect(endpoints, ServerKind.SCANNED)
    return client


def is_on_one_host() -> bool:
    return variables.text("SLURM_STEP_NUM_NODES") == "1"


def first_host(hosts: str) -> str:
    """Return the first name in a Slurm host list, such as `node[01-04,7],gpu[1-2]n[1-8]`."""
    if not (found := re.fullmatch(rf"({_HOST})(?:,{_HOST})*", hosts)):
        raise ValueError(f"{_NODES} must be a list such as node[01-04,7], not {hosts!r}")
    return re.sub(_RANGES, r"\1", found[1])


def step_ports(step: str, allowed: range) -> list[int]:
    """Return the ports at which a step's rank 0 may listen, spread evenly over `allowed`."""
    start = int.from_bytes(hashlib.sha256(step.encode()).digest()[:8])
    count = min(_PORTS_TRIED, len(allowed))
    return [allowed[(start + i * len(allowed) // count) % len(allowed)] for i in range(count)]


def _listen(ports: list[int]) -> socket.socket:
    # Which of this host's addresses its name has elsewhere cannot be known here.
    own = [local.address for local in interfaces.local_addresses()]
    address = LOOPBACK if is_on_one_host() else network.wildcard(own)
    for port in ports:
        try:
            return network.listen([Endpoint(address, port)])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CommError(f"rank 0 cannot listen on port {port}: {error.strerror}") from None
    raise CommError(
        f"rank 0 cannot listen: the ports {', '.join(map(str, ports))} of {socket.gethostname()} "
        "are all in use. Give COMMLIB_PORTS a wider range, or use srun --mpi=pmi2."
    )


def _candidates_for_task_0() -> list[str]:
    """Return the hosts that may have task 0. All are tried, since only it can prove the key."""
    if is_on_one_host():
        return [LOOPBACK]
    given = [master.name()] if master.name() else []
    if not (variables.text("SLURM_DISTRIBUTION") or "").startswith("arbitrary"):
        # A batch script's MASTER_ADDR need not be in this step. And in a heterogeneous job, the
        # step's list need not be in the order of its components.
        lists = [_NODES, *filter(_NODES_OF_A_COMPONENT.fullmatch, sorted(os.environ))]
        firsts = [first_host(variables.text(name) or "") for name in lists]
        return list(dict.fromkeys(given + firsts))
    if not given:
        raise CommError(f"srun --distribution=arbitrary does not say where rank 0 is. {_ADVICE}")
    return given


def _resolve(names: list[str]) -> list[str]:
    # A node's name in Slurm need not be a host name.
    if found := [endpoint.host for name in names for endpoint in network.resolve(name, 0)]:
        return found
    raise CommError(
        f"rank 0 is on {' or '.join(map(repr, names))}, but {socket.gethostname()} knows no such "
        f"host. {_ADVICE}"
    )
