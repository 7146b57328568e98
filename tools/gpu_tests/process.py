"""Runs a command until a deadline, and copies its output as it comes."""

import codecs
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

#: How long a late command gets between SIGINT and SIGKILL.
GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    folder: Path,
    deadline: float,
    write: Callable[[str], None],
) -> int | None:
    """Return the exit status, or None if it was stopped at `deadline`, a `time.monotonic()`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    # A file, because a rank that outlives the command would keep a pipe open.
    with tempfile.NamedTemporaryFile("ab") as output, open(output.name, "rb") as reader:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                write(decoder.decode(reader.read()))
                time.sleep(_POLL_SECONDS)
        finally:
            _stop(process)
            write(decoder.decode(reader.read(), final=True))
    return status


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the command and all that it started, so that nothing keeps the GPU busy."""
    # A launcher's ranks are outside the group, and cannot be found once their parent has ended.
    started = _descendants(process.pid) if process.poll() is None else []
    try:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            _wait(process)
    finally:
        for target in [-process.pid, *started]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(target, signal.SIGKILL)
    _wait(process)


def _wait(process: subprocess.Popen[bytes]) -> None:
    # A process that is stuck in the driver may never end.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


def _descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.name))
    found = [root]
    for pid in found:
        found += children.get(pid, [])
    return found[1:]
