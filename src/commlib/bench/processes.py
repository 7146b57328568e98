"""Runs a worker in any Python environment, with a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from commlib.bench.worker.protocol import START_TIMEOUT, WorkerSpec

#: The name under which any environment can import this package, without commlib.
PACKAGE = "commlib_bench"

_LOG = "output.log"
_GRACE_SECONDS = 5


class UnavailableError(Exception):
    """A library cannot be run. The message says why."""


def worker_command(python: str, action: str, spec: WorkerSpec) -> list[str]:
    script = Path(__file__).with_name("start_worker.py")
    return [python, str(script), action, json.dumps(asdict(spec))]


def library_version(python: str, spec: WorkerSpec) -> str:
    """Return the name and version of the job's library as `python` imports it."""
    with scratch() as folder:
        status, line = _run(worker_command(python, "version", spec), {}, folder, START_TIMEOUT)
    if status != 0:
        raise UnavailableError(f"{python}: {line or 'it could not be loaded'}")
    return line


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Make a folder for `start`."""
    with tempfile.TemporaryDirectory(prefix="commlib-bench-") as name:
        Path(name, PACKAGE).symlink_to(Path(__file__).parent)
        yield Path(name)


def _run(
    command: list[str], env: Mapping[str, str], folder: Path, timeout: float
) -> tuple[int, str]:
    """Return a command's exit status and the last line of text that it printed."""
    process = start(command, env, folder)
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return -signal.SIGTERM, f"it did not end in {timeout:g} s"
    finally:
        stop(process)
    return status, last_line(folder)


def start(command: list[str], env: Mapping[str, str], folder: Path) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    try:
        with (folder / _LOG).open("wb") as output:
            return subprocess.Popen(
                command,
                # Idle BLAS and OpenMP threads would spin on the ranks' cores.
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": search_path, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        raise UnavailableError(f"{command[0]}: {error.strerror}") from None


def last_line(folder: Path) -> str:
    """Return the last line of text that the command in `folder` printed."""
    lines = (folder / _LOG).read_text(errors="replace").splitlines()
    return next((line.strip() for line in reversed(lines) if line.strip("-= \t")), "")


def stop(process: subprocess.Popen[bytes]) -> None:
    # SIGTERM first: a launcher needs the chance to end ranks that are outside its group.
    for signum in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signum)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
