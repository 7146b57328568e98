"""A seccomp filter against the calls that reach into another process, as a container may have."""

import ctypes
import errno
import platform
import struct

import pytest

# ptrace, process_vm_readv and process_vm_writev.
_TRACING_CALLS = {"x86_64": (101, 310, 311), "aarch64": (117, 270, 271)}
#: What the filter does with such a call.
REFUSE, KILL = 0x00050000 | errno.EPERM, 0x80000000


def forbid_tracing(job, ranks, action):
    """Put the main thread of those ranks under the filter, or skip the test."""
    if platform.machine() not in _TRACING_CALLS:
        pytest.skip("unknown system call numbers")
    job.start(lambda _: _install(action), ranks, connect=False)
    if not all(job.results(ranks)):
        pytest.skip("this kernel has no seccomp filters")


def _install(action):
    numbers = _TRACING_CALLS[platform.machine()]
    load_number, jump_if_equal, answer, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    program = [(load_number, 0, 0, 0)]
    program += [(jump_if_equal, len(numbers) - i, 0, number) for i, number in enumerate(numbers)]
    program += [(answer, 0, 0, allow), (answer, 0, 0, action)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    set_no_new_privs, set_seccomp, filter_mode = 38, 22, 2
    libc.prctl(set_no_new_privs, word(1), word(0), word(0), word(0))
    filters = struct.pack("HP", len(program), ctypes.addressof(code))
    return libc.prctl(set_seccomp, word(filter_mode), filters) == 0
