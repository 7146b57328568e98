"""Real processes for the tests of rendezvous and the launcher, with a deadline on every wait."""

import os
import random
import socket
import subprocess
import sys
import textwrap
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

DEADLINE = 200.0
# On an idle machine, `eventually` and `finish` end before a default heartbeat timeout would.
_IDLE_DEADLINE = 30.0
COMMLIB = [sys.executable, "-m", "commlib"]

JOB_VARIABLES = ("COMMLIB_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE", "OMPI_", "PMI_", "SLURM_")
_TUNING_VARIABLES = ("OMP_", "MKL_", "OPENBLAS_", "PYTHONUNBUFFERED")
# Below the ports that the kernel hands out by itself, and below PyTorch's default.
_PORTS = range(20_000, 29_000)
_port_locks: deque[socket.socket] = deque()

# Every script starts with this.
PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
from commlib.errors import *
from commlib.rendezvous import join
from commlib.settings import Settings
rank = int(os.environ.get("RANK", 0))
def wait_for(name):
    deadline = time.monotonic() + 200
    while not Path(name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.01)
"""


def eventually(condition: Callable[[], object], seconds: float = _IDLE_DEADLINE) -> None:
    """Wait for a condition, for `seconds` of `load_adjusted_time` and for `DEADLINE` at most."""
    adjusted_end, end = load_adjusted_time() + seconds, time.monotonic() + DEADLINE
    while not condition():
        in_time = load_adjusted_time() < adjusted_end and time.monotonic() < end
        assert in_time, "the condition never held"
        time.sleep(0.01)


def load_adjusted_time() -> float:
    """Return seconds on a clock that runs at a twentieth of its speed while the CPUs are busy.

    An upper bound on it is exact on an idle machine, and so wide on a loaded one that only a hang
    breaks it. Processes that may use the same CPUs can compare their readings.
    """
    cpus = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    with open("/proc/stat") as lines:
        ticks = sum(int(row[4]) for row in map(str.split, lines) if row[0] in cpus)
    idle = ticks / os.sysconf("SC_CLK_TCK") / len(cpus)
    return idle + (time.monotonic() - idle) / 20


def free_port() -> int:
    """Return an unused port, which neither the kernel nor a concurrent test will be given."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0commlib-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock.close()
            continue
        _port_locks.append(lock)
        if len(_port_locks) > 32:  # The test that took the oldest has ended.
            _port_locks.popleft().close()
        return port
    raise OSError(f"found no free port in {_PORTS}")


def until_dropped(connection: socket.socket) -> bytes:
    """Return all that arrives before the other end hangs up."""
    connection.settimeout(DEADLINE)
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(4096):
            received += data
    return received


def state_of(pid: int) -> str | None:
    """Return the kernel's letter for a process's state, or None if it has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


class Process(subprocess.Popen):
    """A process whose output goes to files, so that it can be read at any time."""

    def __init__(self, argv: list[str], log: Path, **options) -> None:
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            super().__init__(argv, **defaults | options)

    @property
    def raw(self) -> bytes:
        return self._out.read_bytes()

    @property
    def out(self) -> str:
        return self.raw.decode(errors="replace")

    @property
    def err(self) -> str:
        return self._err.read_bytes().decode(errors="replace")

    @property
    def lines(self) -> list[str]:
        """The lines of stdout, sorted, and so grouped by their tags."""
        return sorted(self.out.splitlines())

    @property
    def last_error_line(self) -> str:
        return self.err.splitlines()[-1]

    def finish(self, status: int = 0) -> "Process":
        with suppress(AssertionError):  # The next assertion says more.
            eventually(lambda: self.poll() is not None)
        assert self.returncode == status, f"status {self.returncode}\n{self.err}"
        return self


class Spawner:
    """Starts processes in one folder, and kills those that are still running at the end."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = free_port()
        self._started: list[Process] = []

    def __enter__(self) -> "Spawner":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            with process:
                process.kill()

    def start(self, argv: list[str], env: dict[str, object] | None = None, **options) -> Process:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(JOB_VARIABLES + _TUNING_VARIABLES)
        }
        own = {"XDG_CONFIG_HOME": self.folder / "config"} | (env or {})
        environment = inherited | {name: str(value) for name, value in own.items()}
        log = self.folder / f"process{len(self._started)}"
        self._started.append(Process(argv, log, env=environment, cwd=self.folder, **options))
        return self._started[-1]

    def by_hand(self, code: str, rank: int, size: int, **env: object) -> Process:
        """Start one rank of a job that has no launcher."""
        place = {"RANK": rank, "WORLD_SIZE": size}
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        return self.start(python(code), place | master | env)

    def launch(self, code: str, n: int = 2, *flags: str, **options) -> Process:
        return self.start([*COMMLIB, "run", "-n", str(n), *flags, *python(code)], **options)

    def pids(self, n: int) -> list[int]:
        """Wait for `n` ranks to run `ANNOUNCE`, and return their process ids."""
        links = [self.folder / f"pid{rank}" for rank in range(n)]
        eventually(lambda: all(link.is_symlink() for link in links))
        return [int(os.readlink(link)) for link in links]


# A link appears with its content, where a file would be empty for a moment.
ANNOUNCE = "os.symlink(str(os.getpid()), f'pid{rank}')"


def python(code: str) -> list[str]:
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
