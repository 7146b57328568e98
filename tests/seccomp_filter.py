"""A seccomp filter against some system calls, as a container may have."""

import ctypes
import errno
import platform
import struct

import pytest

_MACHINES = "x86_64", "aarch64"
_NUMBERS = {
    "fallocate": (285, 47),
    "ftruncate": (77, 46),
    "madvise": (28, 233),
    "memfd_create": (319, 279),
    "mremap": (25, 216),
    "openat": (257, 56),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "pwrite64": (18, 68),
}
UNAVAILABLE = "this kernel has no seccomp filters, or the numbers of its system calls are unknown"
#: What the filter does with such a call.
ALLOW, REFUSE, KILL = 0x7FFF0000, 0x00050000 | errno.EPERM, 0x80000000


def forbid_tracing(job, ranks, action):
    """Put the main thread of those ranks under the filter, or skip the test."""
    calls = "ptrace", "process_vm_readv", "process_vm_writev"
    job.start(lambda _: forbid(calls, action), ranks, connect=False)
    if not all(job.results(ranks)):
        pytest.skip(UNAVAILABLE)


def forbid(calls, action=REFUSE):
    """Filter these calls in this thread and those that it starts. Return whether that worked."""
    if platform.machine() not in _MACHINES:
        return False
    numbers = [_NUMBERS[call][_MACHINES.index(platform.machine())] for call in calls]
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    program += [(jump_if_equal, len(numbers) - i, 0, number) for i, number in enumerate(numbers)]
    program += [(answer, 0, 0, ALLOW), (answer, 0, 0, action)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    set_no_new_privs, set_seccomp, filter_mode = 38, 22, 2
    libc.prctl(set_no_new_privs, word(1), word(0), word(0), word(0))
    filters = struct.pack("HP", len(program), ctypes.addressof(code))
    return libc.prctl(set_seccomp, word(filter_mode), filters) == 0
