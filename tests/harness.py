"""Real rank processes that run functions for the tests, and NumPy's result for each collective."""

import ctypes
import faulthandler
import functools
import importlib.util
import mmap
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
from spawning import JOB_VARIABLES

# An emulated machine needs longer.
DEADLINE = float(os.environ.get("TEST_DEADLINE", 300))
# For a timeout that a test waits out. Ranks on a loaded machine still finish `init` within it.
SHORT_TIMEOUT = 4.0

# These leave the choice to `auto`. "shm+ucx" needs an RDMA port, and "mixed" is kept from any.
_ON_TWO_HOSTS = ("mixed", "shm+ucx")
# The external back ends, which tests name in place of a transport, and the setting for each.
EXTERNAL_BACKENDS = {"gloo": "torch", "openmpi": "mpi", "mpich": "mpi"}
# Once a rank has failed, the others get this long. The one with the cause may be the slowest.
_SECONDS_AFTER_A_FAILURE = 15.0
# The signal at which a rank writes its threads' stacks. No test sends it.
_SHOW_STACKS = signal.SIGRTMAX

# Forks of one warm process start in milliseconds, so a test can afford to kill its ranks.
_PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = [
    "cloudpickle",
    "commlib.communicator",
    "ml_dtypes",
    "numpy.random",
    "numpy.testing",
    "pytest",
]
_PROCESSES.set_forkserver_preload(PRELOADED)


def require(transport: str) -> None:
    """Skip the test if it needs the UCX plugin, and that was not built."""
    from commlib import _core

    if "ucx" in transport and "not installed" in (problem := _core.check_plugin("ucx")[1] or ""):
        pytest.skip(problem)
    if transport == "gloo" and not importlib.util.find_spec("torch"):
        pytest.skip("Gloo comes with PyTorch, which is not installed")


def host_of(rank: int, transport: str) -> int:
    """Two hosts interleave, so that no algorithm can count on contiguous ranks."""
    return int(rank % 3 == 1) if transport in _ON_TWO_HOSTS else 0


class Job:
    """`size` processes, which find each other through RANK, WORLD_SIZE and MASTER_PORT."""

    def __init__(
        self, size: int, folder: Path, transport: str = "shm", hosts: list | None = None
    ) -> None:
        require(transport)
        self.hosts = hosts
        self.size = size
        self.transport = transport
        self._logs = [folder / f"rank{rank}.err" for rank in range(size)]
        self._pipes: list[Connection] = []
        self._processes = []
        # Bound but not listening: rank 0 can use the port, and nobody else is given it.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self._secret = os.urandom(16).hex()
        self._launch()

    def _launch(self) -> None:
        for rank, log in enumerate(self._logs):
            ours, theirs = _PROCESSES.Pipe()
            arguments = (rank, theirs, log, self.hosts and self.hosts[rank].pid)
            process = _PROCESSES.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        # So that a short timeout need not cover the start of a process.
        self.results()

    @property
    def stopped(self) -> bool:
        return not self._processes

    def run(self, fn: Callable, *, connect: bool = True, **settings: object) -> list:
        """Call `fn(comm)` on every rank, and return the results in rank order."""
        self.start(fn, connect=connect, **settings)
        return self.results()

    def start(
        self,
        fn: Callable,
        ranks: Iterable[int] | None = None,
        *,
        connect: bool = True,
        **settings: object,
    ) -> None:
        """Have ranks begin `fn(comm)`, or `fn(rank)` where `connect` is false.

        `comm` comes from `init(**settings)`, and is kept for as long as the settings stay the same.
        """
        # Test modules have no name under which a rank could import them.
        cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
        code = cloudpickle.dumps(fn)
        for rank in range(self.size) if ranks is None else ranks:
            self._pipes[rank].send((code, self._variables(rank), settings if connect else None))

    def results(self, ranks: Iterable[int] | None = None, seconds: float = DEADLINE) -> list:
        """Wait for ranks to finish. If any fails or is late, stop the job and fail the test."""
        ranks = list(range(self.size) if ranks is None else ranks)
        waiting = {self._pipes[rank]: rank for rank in ranks}
        values, failures = {}, {}
        deadline = time.monotonic() + seconds
        try:
            while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    succeeded, value = self._reply(rank)
                    (values if succeeded else failures)[rank] = value
                if failures:
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
            for rank in waiting.values():
                self._show_stacks(rank)
                failures[rank] = "did not finish\n"
            if failures:
                report = (
                    f"rank {r} {text}{self.stderr(r)[-6000:]}" for r, text in failures.items()
                )
                title = f"{self.size} ranks over {self.transport}:\n"
                raise AssertionError(title + "\n".join(report))
        except BaseException:
            self.stop()
            raise
        return [values[rank] for rank in ranks]

    def pid(self, rank: int) -> int:
        return self._processes[rank].pid

    def stderr(self, rank: int) -> str:
        return self._logs[rank].read_bytes().decode(errors="replace")

    def stop(self) -> None:
        for process in self._processes:
            if process.is_alive():
                process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(DEADLINE)
            process.close()
            pipe.close()
        self._processes, self._pipes = [], []
        self._port.close()

    def _show_stacks(self, rank: int) -> None:
        """Make a rank write its stacks to its log, and wait for them. A frozen rank cannot."""
        if not (self._processes[rank].is_alive() and self._logs[rank].exists()):
            return
        before = shown = self.stderr(rank)
        os.kill(self.pid(rank), _SHOW_STACKS)
        for _ in range(25):
            time.sleep(0.2)
            earlier, shown = shown, self.stderr(rank)
            if before != shown == earlier:
                return

    def _reply(self, rank: int) -> tuple[bool, Any]:
        try:
            return cloudpickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self._processes[rank].join(DEADLINE)
            return False, f"ended with status {self._processes[rank].exitcode}\n"

    def _variables(self, rank: int) -> dict[str, str]:
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._port.getsockname()[1]),
            "COMMLIB_SECRET": self._secret,
            "COMMLIB_TIMEOUT": str(2 * DEADLINE),
            "COMMLIB_TRANSPORT": "auto" if self.transport in _ON_TWO_HOSTS else self.transport,
            "COMMLIB_HOST_ID": f"host{host_of(rank, self.transport)}",
        } | ({"UCX_NET_DEVICES": "lo"} if self.transport == "mixed" else {})
        variables["COMMLIB_BACKEND"] = EXTERNAL_BACKENDS.get(self.transport, "")
        if self.transport in EXTERNAL_BACKENDS:
            variables["COMMLIB_TRANSPORT"] = "shm"
        if self.hosts:
            variables |= {"MASTER_ADDR": self.hosts[0].address, "COMMLIB_HOST_ID": ""}
            variables |= {"COMMLIB_TRANSPORT": "auto"} if self.transport == "shm" else {}
        return variables


class Pool:
    """One job of each size, started when first needed and again after a failure."""

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self._folders = folders
        self._jobs: dict[tuple[int, str | None], Job] = {}

    def on_ranks(self, transport: str, size: int, **settings: object) -> Callable[[Callable], list]:
        """Return a decorator that runs a function on each rank, and gives the list of results."""
        require(transport)
        library = transport if EXTERNAL_BACKENDS.get(transport) == "mpi" else None
        job = self._jobs.get((size, library))
        if job is None or job.stopped:
            job = self._jobs[size, library] = self._start(size, library)
        job.transport = transport
        return functools.partial(job.run, **settings)

    def _start(self, size: int, library: str | None) -> Job:
        if library is None:
            return Job(size, self._folders.mktemp("ranks"))
        from mpi_job import MpiJob

        return MpiJob(size, self._folders.mktemp("ranks"), library)

    def stop(self) -> None:
        for job in self._jobs.values():
            job.stop()


def _enter_host(pid: int) -> None:
    """Take the network and the host name of that process. /etc/hosts stays the machine's."""
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")


def serve(rank: int, pipe: Connection, log: Path, host: int | None) -> None:
    import commlib

    if host:
        _enter_host(host)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    faulthandler.enable(2)
    faulthandler.register(_SHOW_STACKS, 2)
    for name in [name for name in os.environ if name.startswith(JOB_VARIABLES)]:
        del os.environ[name]
    # Forks would have the same addresses, and so hide a pointer used in the wrong process.
    offset = mmap.mmap(-1, (rank + 1) << 21)

    pipe.send_bytes(cloudpickle.dumps((True, None)))  # The rank is ready.
    comm = made_with = None
    while True:
        try:
            code, variables, settings = pipe.recv()
        except EOFError:
            return offset.close()
        try:
            os.environ.update(variables)
            if settings is not None and made_with != (variables, settings):
                if comm is not None:
                    comm.close()
                comm, made_with = commlib.init(**settings), (variables, settings)
            result = cloudpickle.loads(code)(rank if settings is None else comm)
            pipe.send_bytes(cloudpickle.dumps((True, result)))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, f"failed:\n{traceback.format_exc()}")))


# ---- Inputs, and the results that NumPy gives for them ----

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype("float16"), BFLOAT16)
FLOATS = (*HALVES, np.dtype("float32"), np.dtype("float64"))
COMPLEX = (np.dtype("complex64"), np.dtype("complex128"))
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (np.dtype("bool"), *INTEGERS, *FLOATS, *COMPLEX)

_UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
_BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def ops_for(dtype: np.dtype) -> list[str]:
    if dtype in COMPLEX:
        return ["sum", "mean", "prod"]
    return ["sum", "min", "max", "prod"] + (["mean"] if dtype in FLOATS else [*_BITWISE])


def sample(shape: int | tuple[int, ...], dtype: Any, *seed: int) -> np.ndarray:
    """Random values. Floats are such that five can be added or multiplied in any order, exactly."""
    rng, dtype = np.random.default_rng([*seed, 0]), np.dtype(dtype)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    if dtype.kind == "b":
        return np.array(rng.integers(0, 2, shape, dtype))
    values = rng.integers(-3, 4, shape, np.int8)
    if dtype in COMPLEX:
        values = values + 1j * rng.integers(-3, 4, shape, np.int8)
    return np.array(values).astype(dtype)


def samples(size: int, shape: int | tuple[int, ...], dtype: Any, *seed: int) -> list[np.ndarray]:
    """One `sample` for each rank."""
    return [sample(shape, dtype, rank, *seed) for rank in range(size)]


def reduced(inputs: list[np.ndarray], op: str = "sum") -> np.ndarray:
    """Reduce in rank order, with 16-bit floats widened to float32 and rounded once."""
    dtype = inputs[0].dtype
    wide = np.dtype("float32") if dtype in HALVES else dtype
    with np.errstate(all="ignore"):
        total = np.array(
            functools.reduce((_UFUNCS | _BITWISE)[op], (x.astype(wide) for x in inputs))
        )
        if op == "mean":
            # NumPy divides a complex number by multiplying, which rounds twice.
            parts = total.reshape(-1).view(total.real.dtype)
            parts /= len(inputs)
        return total.astype(dtype)


def assert_same(actual: np.ndarray, expected: np.ndarray) -> None:
    """Require an array of the same dtype, shape and values. A NaN equals a NaN."""
    assert type(actual) is np.ndarray, type(actual)
    assert actual.dtype == expected.dtype, f"{actual.dtype} is not {expected.dtype}"
    assert actual.dtype.type is expected.dtype.type, actual.dtype.type
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    with np.errstate(invalid="ignore"):
        if actual.dtype == BFLOAT16:
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        if not np.array_equal(actual, expected):
            np.testing.assert_array_equal(actual, expected)


def call(comm: Any, name: str, blocking: bool, *args: object, **kwargs: object) -> Any:
    """Make a call in its blocking or its non-blocking form, and return the result."""
    if blocking:
        return getattr(comm, name)(*args, **kwargs)
    return getattr(comm, f"i{name}")(*args, **kwargs).wait(DEADLINE)


def assert_works(comm: Any) -> None:
    """A collective check that the ranks are still in step."""
    inputs = samples(comm.size, 100, "int32")
    assert_same(comm.allreduce(inputs[comm.rank]), reduced(inputs))


def check_every_collective(comm: Any, count: int, dtype: Any, blocking: bool = True) -> None:
    """Make each call on `count` elements, and compare its result with NumPy's."""
    inputs = samples(comm.size, count, dtype, count)
    x, root = inputs[comm.rank], count % comm.size
    total, joined = reduced(inputs), np.concatenate(inputs)
    shares = [np.array_split(values, comm.size)[comm.rank] for values in inputs]

    def check(name, x, expected, **arguments):
        try:
            result = call(comm, name, blocking, x, **arguments)
            if expected is None:
                assert result is None
            else:
                assert_same(result, expected)
        except BaseException as error:
            error.add_note(f"in {name} of {count} elements of {dtype}")
            raise

    at_root = comm.rank == root
    check("allreduce", x, total)
    check("reduce", x, total if at_root else None, root=root)
    check("reduce_scatter", x, reduced(shares))
    check("broadcast", x.copy(), inputs[root], root=root)
    check("allgather", x, joined)
    check("gather", x, joined if at_root else None, root=root)
    check("scatter", x if at_root else None, shares[root], root=root)
    check("alltoall", x, np.concatenate(shares))
    check("scan", x, reduced(inputs[: comm.rank + 1]))
    cuts = sorted(np.random.default_rng(count).integers(0, count + 1, comm.size - 1))
    splits = [len(part) for part in np.split(x, cuts)]
    check("reduce_scatter", x, np.split(total, cuts)[comm.rank], splits=splits)
    check("scatter", x, np.split(inputs[root], cuts)[comm.rank], root=root, splits=splits)
    sending = comm.isend(x, (comm.rank + 1) % comm.size)
    check("recv", np.zeros_like(x), inputs[comm.rank - 1], src=(comm.rank - 1) % comm.size)
    sending.wait()
    check("allreduce", x, total, out=x)


def wait_until(condition: Callable[[], object], seconds: float = DEADLINE / 2) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
