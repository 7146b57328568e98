"""The PMI-1 wire protocol, which MPICH's mpirun and `srun --mpi=pmi2` serve.

A request and its answer are each one line of `key=value` words. Only the name service is used,
because a value that is `put` shows only after a barrier of all ranks.
"""

import atexit
import ctypes
import os
import re
import select
import socket
import stat
from contextlib import suppress
from pathlib import Path

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import variables
from commlib.rendezvous.schedulers.others import ADVICE

MAX_LINE = 4096

# No request of ours waits for another rank.
_LONGEST_REQUEST = 60.0
_SECONDS_TO_FINALIZE = 5.0


def is_offered() -> bool:
    return bool(variables.text("PMI_FD") or variables.text("PMI_PORT"))


def _parse(line: bytes) -> dict[str, str]:
    """Return the fields of an answer. A message may add words that are not fields."""
    words = (word.partition("=") for word in line.decode("ascii", "replace").split())
    return {key: value for key, equals, value in words if equals}


class Client:
    """A `BootstrapStore`. It finalizes only as the process ends, so that MPI can still start."""

    def __init__(self) -> None:
        self._seconds = _LONGEST_REQUEST
        self._received = b""
        inherited = variables.text("PMI_FD") is not None
        if inherited:
            self.rank, self.size = variables.rank_and_size("PMI_RANK", "PMI_SIZE")
            self._socket = _inherited(variables.integer("PMI_FD", 0))
        else:
            self._socket = _connected(variables.text("PMI_PORT") or "")
        try:
            if not inherited:
                self.rank, self.size = self._introduce(variables.integer("PMI_ID", 0))
            self._ask("init pmi_version=1 pmi_subversion=1", "response_to_init")
            # Several jobs may share one name server.
            job = self._ask("get_my_kvsname", "my_kvsname").get("kvsname", "")
        except BaseException:
            self._socket.close()
            raise
        self._service = f"commlib-{job}"
        atexit.register(self._finalize, os.getpid())

    def post(self, word: str) -> None:
        self._ask(f"publish_name service={self._service}-{self.rank} port={word}", "publish_result")

    def read(self, rank: int) -> str | None:
        self._send(f"lookup_name service={self._service}-{rank}")
        answer = self._answer("lookup_result")
        return answer.get("port") if _succeeded(answer) else None

    def release(self) -> None:
        """The connection stays open, to finalize at exit."""

    def _introduce(self, identity: int) -> tuple[int, int]:
        self._ask(f"initack pmiid={identity}", "initack")
        told = self._answer("set") | self._answer("set") | self._answer("set")
        if not (told.get("rank", "").isdecimal() and told.get("size", "").isdecimal()):
            raise _failure("it gave no rank and size")
        return int(told["rank"]), int(told["size"])

    def _finalize(self, owner: int) -> None:
        # mpirun takes an exit without this for a crash, and kills the other ranks.
        if os.getpid() == owner and not _mpi_has_started():
            self._seconds = _SECONDS_TO_FINALIZE
            with suppress(CommError):
                self._ask("finalize", "finalize_ack")
        self._socket.close()

    def _ask(self, request: str, expected: str) -> dict[str, str]:
        self._send(request)
        answer = self._answer(expected)
        if not _succeeded(answer):
            raise _failure(f"it refused {request.split()[0]}")
        return answer

    def _send(self, request: str) -> None:
        try:
            self._socket.sendall(f"cmd={request}\n".encode(), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise _failure(str(error.strerror)) from None

    def _answer(self, expected: str) -> dict[str, str]:
        deadline = Deadline(self._seconds)
        # The socket stays blocking: MPI may come to share it, and expects that.
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while b"\n" not in self._received:
            if len(self._received) >= MAX_LINE:
                raise _failure(f"it sent a line of more than {MAX_LINE} bytes")
            if deadline.expired:
                raise _failure(f"it did not answer within {deadline.timeout:g} s")
            if poller.poll(deadline.poll_interval() * 1000):
                data = b""
                with suppress(OSError):
                    data = self._socket.recv(MAX_LINE - len(self._received))
                if not data:
                    raise _failure("it closed the connection")
                self._received += data
        line, _, self._received = self._received.partition(b"\n")
        if line.endswith(b"not implemented"):  # Flux's server has no name service.
            raise _failure(f"it cannot tell the tasks where rank 0 is. {ADVICE}")
        answer = _parse(line)
        if answer.get("cmd") != expected:
            raise _failure(f"it answered {answer.get('cmd')!r} in place of {expected!r}")
        return answer


def _succeeded(answer: dict[str, str]) -> bool:
    # The name service of Slurm says `info`, and gives no `rc`.
    return answer.get("rc", "0") == "0" and answer.get("info", "ok") == "ok"


def _inherited(descriptor: int) -> socket.socket:
    # In a rank's child the number may have come to mean a file of Python's own.
    with suppress(OSError):
        if os.get_inheritable(descriptor) and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return socket.socket(fileno=os.dup(descriptor))
    raise CommError(
        f"PMI_FD={descriptor} is not a connection to the launcher: something between it and this "
        "process closed it. If this process is not a rank, set WORLD_SIZE=1 to run alone."
    )


def _connected(where: str) -> socket.socket:
    host, _, port = where.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"PMI_PORT must be HOST:PORT, not {where!r}")
    try:
        return socket.create_connection((host, int(port)), _LONGEST_REQUEST)
    except OSError as error:
        raise _failure(f"{where}: {error.strerror or error}") from None


def _failure(cause: str) -> CommError:
    return CommError(f"the launcher's PMI server failed during init: {cause}")


def _mpi_has_started() -> bool:
    """If it has, it sends `finalize` itself."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for path in set(re.findall(r"/.*/libmpi[^/\n]*\.so[.\d]*$", maps, re.MULTILINE)):
        started = ctypes.c_int(0)
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(started))
        if started:
            return True
    return False
