"""The harness's Job with ranks that a real mpiexec starts. This file is also what they run."""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import pytest
from harness import DEADLINE, Job, serve

LOOPBACK_ONLY = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "shm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
OPTIONS = {
    "openmpi": ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"],
}


def mpi_prefix(library):
    """Return the environment that has it, or skip the test."""
    variable = f"TEST_{library.upper()}"
    if variable not in os.environ:
        pytest.skip(f"{variable} names no environment with {library}; the make targets set it")
    return Path(os.environ[variable])


def find_mpi(library):
    """Return its mpiexec with options, and the folder of its mpi4py, or skip the test."""
    prefix = mpi_prefix(library)
    packages = prefix / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    if not packages.is_dir():
        pytest.skip(f"the mpi4py of {library} was built for another Python")
    return [str(prefix / "bin" / "mpiexec"), *OPTIONS[library]], packages


class MpiJob(Job):
    def _launch(self):
        mpiexec, packages = find_mpi(self.transport)
        address = f"commlib-test-{os.urandom(16).hex()}"
        script = [sys.executable, __file__, str(packages), address, str(self._logs[0].parent)]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")
            listener.listen(self.size)
            listener.settimeout(DEADLINE)
            command = [*mpiexec, "-n", str(self.size), *script]
            self._processes = [
                subprocess.Popen(command, env=os.environ | LOOPBACK_ONLY, stdin=subprocess.DEVNULL)
            ]
            pipes = [Connection(listener.accept()[0].detach()) for _ in range(self.size)]
        self._pipes = sorted(pipes, key=Connection.recv)
        self.results()

    def stop(self):
        for pipe in self._pipes:
            pipe.close()
        for mpiexec in self._processes:
            try:
                mpiexec.wait(5)
            except subprocess.TimeoutExpired:
                mpiexec.terminate()  # which ends its ranks
                mpiexec.wait(DEADLINE)
        self._processes, self._pipes = [], []
        self._port.close()

    def _show_stacks(self, rank):
        """The ranks are mpiexec's children, whose ids are not known here."""

    def _reply(self, rank):
        try:
            return cloudpickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            return False, "ended\n"


if __name__ == "__main__":
    packages, address, folder = sys.argv[1:]
    sys.path.append(packages)
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    link = socket.socket(socket.AF_UNIX)
    link.connect(f"\0{address}")
    pipe = Connection(link.detach())
    pipe.send(rank)
    serve(rank, pipe, Path(folder, f"rank{rank}.err"), None)
