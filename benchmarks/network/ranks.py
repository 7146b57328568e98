"""Starting a program once for each rank, on the hosts of a cluster."""

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence

from commlib.runtime import sessions
from tools.cluster import Host


def launcher(hosts: Sequence[Host], servers: Sequence[Host] = ()) -> list[str]:
    """Return a command that runs its arguments as a rank on each of `hosts`, and waits for all."""
    lines = [
        f"export WORLD_SIZE={len(hosts)} MASTER_ADDR={hosts[0].address} MASTER_PORT=29500",
        "export COMMLIB_SECRET=$(cat /proc/sys/kernel/random/uuid)",
    ]
    if servers:
        lines.append(f"export COMMLIB_SERVERS={len(servers)}")
        lines.append(f"export COMMLIB_SERVER_ADDRESS={hosts[0].address}:29600")
    for host in servers:
        server = host.command(sys.executable, "-m", "commlib", "server")
        lines.append(f'{shlex.join(server)} & ranks="$ranks $!"')
    for rank, host in enumerate(hosts):
        lines.append(f'RANK={rank} {shlex.join(host.command())} "$@" & ranks="$ranks $!"')
    lines.append("status=0; for rank in $ranks; do wait $rank || status=$?; done; exit $status")
    return ["sh", "-c", "\n".join(["ranks=", *lines]), "launcher"]


def output_of(command: Sequence[str], seconds: float, env: Mapping[str, str] | None = None) -> str:
    """Return what a launcher's ranks print. At the time limit they are ended with it."""
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True)
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        if process.poll() is None:
            sessions.kill({process.pid})
            process.poll()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return output.decode()


def consecutive(hosts: Sequence[Host], ranks_on_each: int) -> list[Host]:
    return [host for host in hosts for _ in range(ranks_on_each)]
