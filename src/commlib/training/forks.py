"""Giving a forked child its own copy of the buckets, which are in memory that the ranks share.

The child's copy takes the same addresses, so every tensor that views a bucket behaves as one in
ordinary memory does. The parent makes it before the fork, while it has the values of that moment.
"""

import ctypes
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None)
_Pointer, _Size, _Int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes = _Pointer, _Size, _Int, _Int, _Int, ctypes.c_long
_libc.mremap.argtypes = _Pointer, _Size, _Size, _Int, _Pointer
_libc.mmap.restype = _libc.mremap.restype = _Pointer
_libc.munmap.argtypes = _Pointer, _Size
_libc.mprotect.argtypes = _Pointer, _Size, _Int
_libc.memcmp.argtypes = _Pointer, _Pointer, _Size

_arrays: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()
# By the address of the array: the copy's address, and the size in whole pages. A data loader
# forks several workers in a row, which then share one copy until they write to it.
_copies: dict[int, tuple[int, int]] = {}
_lock = threading.Lock()  # for both, and held across a fork, which any thread may make


def keep_from_children(array: NDArray[Any]) -> NDArray[Any]:
    """Take a whole array from `Communicator.empty`, and return it."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base  # which lives as long as any view does
    if array.nbytes and array.ctypes.data % mmap.PAGESIZE == 0:
        with _lock:
            _arrays[array.ctypes.data] = owner
    return array


def free_copies() -> None:
    if _copies:
        with _lock:
            _free_copies()


def _free_copies() -> None:
    while _copies:
        _libc.munmap(*_copies.popitem()[1])


def _whole_pages(array: NDArray[Any]) -> int:
    return -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _copy_before_fork() -> None:
    _lock.acquire()
    arrays = dict(_arrays)
    sizes = {address: _whole_pages(array) for address, array in arrays.items()}
    if any(sizes.get(address) != size for address, (_, size) in _copies.items()):
        _free_copies()
    for address, size in sizes.items():
        if address not in _copies:
            access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            if (copy := _libc.mmap(None, size, access, kind, -1, 0)) == _FAILED:
                continue
            _copies[address] = copy, size
        if _libc.memcmp(copy := _copies[address][0], address, size):
            ctypes.memmove(copy, address, size)


def _switch_in_child() -> None:
    _lock.release()
    for address, array in dict(_arrays).items():
        copy, size = _copies.pop(address, (None, _whole_pages(array)))
        flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
        if copy is None or _libc.mremap(copy, size, size, flags, address) == _FAILED:
            # Memory has run out. A write now ends the child, and does not reach the parent.
            _libc.mprotect(address, size, mmap.PROT_READ)
    _arrays.clear()
    _free_copies()


os.register_at_fork(
    before=_copy_before_fork, after_in_parent=_lock.release, after_in_child=_switch_in_child
)
