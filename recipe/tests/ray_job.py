"""A job of two workers on a Ray that this script starts.

Even with its usage statistics off, Ray asks for cloud metadata, so the script first moves to a
network of its own.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile

import numpy as np
import ray

import commlib
from commlib.ray import RayExecutor

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def isolate():
    for flags in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        if subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0:
            os.execvp("unshare", ["unshare", *flags, sys.executable, __file__, "isolated"])
    print("commlib.ray imports. The job is SKIPPED: this builder allows no network namespace.")


def total():
    with commlib.init() as comm:
        return int(comm.allreduce(np.array(comm.rank + 1)))


def job():
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    # With their usual low priority, the workers would starve on a busy builder.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        small = {"num_cpus": 2, "object_store_memory": 80_000_000, "include_dashboard": False}
        with ray.init("local", _temp_dir=folder, **small), RayExecutor(num_workers=2) as executor:
            executor.start()
            assert executor.run(total) == [3, 3]
    print("two Ray workers agreed on their sum")


job() if sys.argv[1:] == ["isolated"] else isolate()
