"""PMIx, which Open MPI's mpirun and `srun --mpi=pmix` serve.

Its wire protocol is private, so its C library is used, in a process of its own. There its
calls can be given up on, and its threads and its libevent and hwloc stay out of the rank.

That process finalizes its session, but its connection stays open for as long as the rank
lives, because MPI may yet start. A server that sees a client disconnect takes that rank out of the
barriers under way, and now and then, just after it finalizes, out of all later ones (PMIx 5.0).
MPI_Init and MPI_Finalize then fail or hang.
"""

import atexit
import os
import re
import select
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import variables

_LIBRARY = "libpmix.so.2"
_LONGEST_REQUEST = 60.0
_SECONDS_TO_FINALIZE = 10.0


class Unavailable(CommError):
    """This process cannot speak to the PMIx server."""


def is_offered() -> bool:
    return bool(variables.text("PMIX_NAMESPACE") and variables.text("PMIX_RANK"))


class Client:
    """A `BootstrapStore`."""

    def __init__(self) -> None:
        if not is_offered():
            raise Unavailable("Open MPI's mpirun started this process, but offers it no PMIx")
        self._words: dict[int, str | None] = {}  # None for one that has been asked for
        program = str(Path(__file__).with_name("pmix_helper.py"))
        receiver, sender = socket.socketpair()
        with receiver, sender:
            self._helper = subprocess.Popen(
                [sys.executable, "-I", "-S", program, str(sender.fileno()), *_libraries()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[sender.fileno()],
            )
            self._owner = os.getpid()
            atexit.register(self.release)
            try:
                self.rank, self.size = map(int, self._await("ready").split())
                _keep_connections(receiver)
            except BaseException:
                self.release()
                raise

    def post(self, word: str) -> None:
        self._request(f"post {word}")
        self._await("posted")

    def read(self, rank: int) -> str | None:
        if rank not in self._words:
            self._words[rank] = None
            self._request(f"get {rank}")
        while self._words[rank] is None and (answer := self._next("word", 0)) is not None:
            owner, _, word = answer.partition(" ")
            self._words[int(owner)] = word
        return self._words[rank]

    def release(self) -> None:
        if os.getpid() != self._owner or self._helper.returncode is not None:
            return
        # A line, and not the pipe's end, which a fork of this process would hold open.
        with self._helper, suppress(subprocess.TimeoutExpired):
            try:
                self._helper.communicate(b"\n", _SECONDS_TO_FINALIZE)
            finally:
                self._helper.kill()

    def _request(self, line: str) -> None:
        assert self._helper.stdin
        with suppress(BrokenPipeError):  # Its last line says why.
            self._helper.stdin.write(f"{line}\n".encode())

    def _await(self, expected: str) -> str:
        deadline = Deadline(_LONGEST_REQUEST)
        while (answer := self._next(expected, deadline.poll_interval())) is None:
            if deadline.expired:
                raise _failure(f"no answer within {deadline.timeout:g} s")
        return answer

    def _next(self, expected: str, seconds: float) -> str | None:
        assert self._helper.stdout
        poller = select.poll()
        poller.register(self._helper.stdout, select.POLLIN)
        if not poller.poll(seconds * 1000):
            return None
        # A line is written whole.
        kind, _, rest = self._helper.stdout.readline().decode().strip().partition(" ")
        if kind != expected:
            raise _failure(rest or f"its library ended with status {self._helper.wait()}")
        return str(rest)


def _keep_connections(receiver: socket.socket) -> None:
    # Bare descriptors outlast Python's clean-up, which comes before mpi4py's MPI_Finalize.
    receiver.setblocking(False)
    with suppress(BlockingIOError):
        while descriptors := socket.recv_fds(receiver, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)


def _libraries() -> list[str]:
    """Return where the library may be. The launcher's own is sure to suit its server."""
    folders = (variables.text("OMPI_LIBDIR_LOC"), os.path.join(sys.prefix, "lib"))
    installed = [os.path.join(folder, _LIBRARY) for folder in folders if folder]
    return [*_loaded_by_ancestors(), *filter(os.path.exists, installed), _LIBRARY]


def _loaded_by_ancestors() -> list[str]:
    pid = os.getppid()
    with suppress(OSError):  # Slurm's daemon is root's, and a container hides its host's.
        while pid > 1:
            maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
            if found := re.search(r"/.*/libpmix\.so[.\d]*$", maps, re.MULTILINE):
                return [found[0]]
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return []


def _failure(cause: str) -> Unavailable:
    return Unavailable(f"commlib cannot use the launcher's PMIx server: {cause}")
