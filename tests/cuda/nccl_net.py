"""Drives the network plugin as NCCL's documentation says that NCCL does.

It declares the table by itself, so that it does not share a mistake with the plugin's header.
"""

import ctypes
import functools
import ipaddress
import struct
import time
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int, c_uint64, c_ulong, c_void_p

import numpy as np
from harness import wait_until

SYSTEM_ERROR, INTERNAL_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 3, 5, 6
HOST_MEMORY, CUDA_MEMORY = 1, 2
HANDLE_SIZE = 128
MAX_REQUESTS = 32
_WARNING = 2

# The plugin's one format has one argument, which is passed like a fixed one on Linux.
_Logger = CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p, c_char_p)
_INTS, _POINTERS = POINTER(c_int), POINTER(c_void_p)


class Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("pciPath", c_char_p),
        ("guid", c_uint64),
        ("ptrSupport", c_int),
        ("speed", c_int),
        ("port", c_int),
        ("latency", c_float),
        ("maxComms", c_int),
        ("maxRecvs", c_int),
    )


_FUNCTIONS = {
    "init": [_Logger],
    "devices": [_INTS],
    "getProperties": [c_int, POINTER(Properties)],
    "listen": [c_int, c_void_p, _POINTERS],
    "connect": [c_int, c_void_p, _POINTERS],
    "accept": [c_void_p, _POINTERS],
    "regMr": [c_void_p, c_void_p, c_int, c_int, _POINTERS],
    "regMrDmaBuf": [],
    "deregMr": [c_void_p, c_void_p],
    "isend": [c_void_p, c_void_p, c_int, c_int, c_void_p, _POINTERS],
    "irecv": [c_void_p, c_int, _POINTERS, _INTS, _INTS, _POINTERS, _POINTERS],
    "iflush": [c_void_p, c_int, _POINTERS, _INTS, _POINTERS, _POINTERS],
    "test": [c_void_p, _INTS, _INTS],
    "closeSend": [c_void_p],
    "closeRecv": [c_void_p],
    "closeListen": [c_void_p],
}


class _Table(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, CFUNCTYPE(c_int, *arguments)) for name, arguments in _FUNCTIONS.items()),
    )


class NetError(Exception):
    def __init__(self, result, message):
        super().__init__(message)
        self.result = result


_warnings = []
notes = []
"""What the plugin has logged below the level of a warning."""


@_Logger
def _log(level, _subsystems, _file, _line, form, text):
    (_warnings if level == _WARNING else notes).append((form % text).decode())


@functools.cache
def table():
    found = _Table.in_dll(ctypes.CDLL("libnccl-net.so"), "ncclNetPlugin_v6")
    assert found.init(_log) == 0
    return found


def call(name, *arguments):
    if result := getattr(table(), name)(*arguments):
        raise NetError(result, _warnings[-1])


def _make(name, *arguments):
    made = c_void_p(1)  # NCCL does not always clear it.
    call(name, *arguments, byref(made))
    return made.value


def listen():
    """Return the listener and its handle."""
    handle = ctypes.create_string_buffer(b"\xff" * (HANDLE_SIZE + 8), HANDLE_SIZE + 8)
    listener = _make("listen", 0, handle)
    assert listener
    assert handle.raw[HANDLE_SIZE:] == b"\xff" * 8
    return listener, handle.raw[:HANDLE_SIZE]


def try_connect(handle):
    return _make("connect", 0, ctypes.create_string_buffer(handle, HANDLE_SIZE))


def try_accept(listener):
    return _make("accept", listener)


def until(attempt, *arguments):
    """Repeat a call until it gives something."""
    results = []
    wait_until(lambda: results.append(attempt(*arguments)) or results[-1] is not None)
    return results[-1]


def connect(comm, on_its_way=lambda handle: handle):
    """Return this rank's end of a connection from rank 0 to rank 1."""
    listener, handle = listen() if comm.rank else (None, bytes(HANDLE_SIZE))
    handle = comm.broadcast(np.frombuffer(handle, "uint8").copy(), root=1).tobytes()
    if comm.rank == 0:
        return until(try_connect, on_its_way(handle))
    receiver = until(try_accept, listener)
    call("closeListen", listener)
    return receiver


def register(connection, array, kind=HOST_MEMORY):
    return _make("regMr", connection, array.ctypes.data, array.nbytes, kind)


def isend(sender, array, tag=0):
    return _make("isend", sender, array.ctypes.data, array.nbytes, tag, register(sender, array))


def irecv(receiver, *arrays, tag=0):
    pointers, ints = c_void_p * len(arrays), c_int * len(arrays)
    return _make(
        "irecv",
        receiver,
        len(arrays),
        pointers(*(array.ctypes.data for array in arrays)),
        ints(*(array.nbytes for array in arrays)),
        ints(*[tag] * len(arrays)),
        pointers(*(register(receiver, array) for array in arrays)),
    )


def test(request):
    """Return the size of the message, or None if it is not done."""
    done, sizes = c_int(7), (c_int * 2)(-1, -1)
    call("test", request, byref(done), sizes)
    assert sizes[1] == -1
    return sizes[0] if done.value else None


def wait(request, seconds=60):
    deadline = time.monotonic() + seconds
    while (size := test(request)) is None:
        assert time.monotonic() < deadline, "the request did not finish"
        time.sleep(1e-4)
    return size


# ---- What a reader of NCCL's bootstrap sockets knows ----

_ADDRESS = slice(32, 50)


def address_in(handle):
    packed, port = struct.unpack("!16sH", handle[_ADDRESS])
    ip = ipaddress.IPv6Address(packed)
    return str(ip.ipv4_mapped or ip), port


def redirected(handle, host, port):
    packed = struct.pack("!16sH", ipaddress.IPv6Address(f"::ffff:{host}").packed, port)
    return handle[: _ADDRESS.start] + packed + handle[_ADDRESS.stop :]
