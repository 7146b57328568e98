"""A network namespace whose loopback device also has an address that commlib takes for remote.

Ranks in it share a GPU, and still encrypt. It needs only Python, since a GPU host may lack `ip`.
Run as a program, this holds the namespace, or with a process id and a command enters it.
"""

import ctypes
import os
import socket
import struct
import subprocess
import sys

ADDRESS = "10.77.0.1"
_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000
_RTM_SETLINK, _RTM_NEWADDR = 19, 20
_REQUEST_AND_ACK, _CREATE = 5, 0x400
_LOOPBACK_INDEX, _IFF_UP, _IFA_LOCAL = 1, 1, 2


class PrivateNetwork:
    """It serves as a host of `harness.Job`, and as the cluster of a `Capture`."""

    address = ADDRESS

    def __init__(self):
        pipe = subprocess.PIPE
        command = [sys.executable, "-IS", __file__]
        self._holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.pid, self.switch = self._holder.pid, self
        said = self._holder.stdout.readline().strip()
        self.problem = None if said == "ready" else f"no network namespace can be made: {said}"

    def command(self, *words):
        return [sys.executable, "-IS", __file__, str(self.pid), *words]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate(timeout=60)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _configure(kind, flags, body):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(10)
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(error, f"netlink message {kind}: {os.strerror(error)}")


def _hold():
    try:
        _call("unshare", _CLONE_NEWNET | _CLONE_NEWUTS)
        link = struct.pack("BHiII", 0, 0, _LOOPBACK_INDEX, _IFF_UP, _IFF_UP)
        _configure(_RTM_SETLINK, _REQUEST_AND_ACK, link)
        address = struct.pack("BBBBIHH", socket.AF_INET, 32, 0, 0, _LOOPBACK_INDEX, 8, _IFA_LOCAL)
        _configure(_RTM_NEWADDR, _REQUEST_AND_ACK | _CREATE, address + socket.inet_aton(ADDRESS))
    except OSError as error:
        print(error)
        return
    print("ready", flush=True)
    sys.stdin.read()


def _enter(pid, *command):
    with open(f"/proc/{pid}/ns/net") as namespace:
        _call("setns", namespace.fileno(), _CLONE_NEWNET)
    os.execv(command[0], command)


if __name__ == "__main__":
    _enter(*sys.argv[1:]) if sys.argv[1:] else _hold()
