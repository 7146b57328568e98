"""One rank of the scale benchmark. Prints what it cost to join and reduce, as a line of JSON."""

import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import commlib

_SIZES = (2, 1 << 16, 1 << 21)
_SECONDS = 300


def _sockets() -> int:
    found = 0
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found += os.readlink(entry).startswith("socket:")
    return found


def _resident() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def _wait_for_all(folder: Path) -> None:
    """So that the time to start Python, for all ranks on a few cores, is not counted."""
    (folder / os.environ["RANK"]).touch()
    deadline = time.monotonic() + _SECONDS
    while len(os.listdir(folder)) < int(os.environ["WORLD_SIZE"]):
        if time.monotonic() > deadline:
            raise TimeoutError("not all ranks have started")
        time.sleep(0.02)


def main(folder: Path) -> None:
    init, x = commlib.init, np.ones(max(_SIZES), np.int32)
    _wait_for_all(folder)
    memory, start = _resident(), time.monotonic()
    with init(timeout=_SECONDS) as comm:
        joined = time.monotonic()
        for count in _SIZES:
            part = x[:count]
            part.fill(comm.rank)
            comm.allreduce(part, out=part)
            if not part.min() == part.max() == sum(range(comm.size)):
                raise AssertionError(f"a wrong sum of {count} elements")
        costs = {"sockets": _sockets(), "memory": _resident() - memory}
        comm.barrier()
    os.write(1, json.dumps({"start": start, "joined": joined, **costs}).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
