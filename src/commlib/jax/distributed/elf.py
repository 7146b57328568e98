"""Finds a loaded library's unexported variables, through the symbol table in its file."""

import ctypes
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

_HEADER = struct.Struct("=40xQ12xH2x")  # where the sections are listed, and how many there are
_SECTION = struct.Struct("=4xIQ8xQQI20x")  # type, flags, offset, size, link
_SYMBOL = np.dtype(
    [("name", "u4"), ("info", "u1"), ("_", "u1"), ("section", "u2"), ("at", "u8"), ("size", "u8")]
)
_SHT_SYMTAB, _SHF_WRITE, _STT_OBJECT = 2, 1, 1
_RTLD_DI_LINKMAP = 2


class Variable(NamedTuple):
    address: int
    size: int


def variables(library: Path, prefix: str) -> dict[str, Variable] | None:
    """Return the writable variables whose names start so, or None if the library is stripped."""
    base = _load_address(library)
    with library.open("rb") as file:
        # It has hundreds of megabytes, of which only the pages that are used get read.
        image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if image[: _HEADER.size] != ctypes.string_at(base, _HEADER.size):
        raise RuntimeError(f"{library} has changed since this process loaded it")
    table, count = _HEADER.unpack_from(image)
    sections = list(_SECTION.iter_unpack(image[table : table + count * _SECTION.size]))
    found = next((section for section in sections if section[0] == _SHT_SYMTAB), None)
    if found is None:
        return None
    _, _, offset, size, link = found
    symbols = np.frombuffer(image, _SYMBOL, size // _SYMBOL.itemsize, offset)
    writable = [index for index, section in enumerate(sections) if section[1] & _SHF_WRITE]
    symbols = symbols[(symbols["info"] & 15 == _STT_OBJECT) & np.isin(symbols["section"], writable)]

    wanted, result = prefix.encode(), {}
    for name, _, _, _, at, size in symbols.tolist():
        start = sections[link][2] + name
        if image[start : start + len(wanted)] == wanted:
            result[image[start : image.find(b"\0", start)].decode()] = Variable(base + at, size)
    return result


def _load_address(library: Path) -> int:
    handle = ctypes.c_void_p(ctypes.CDLL(str(library), os.RTLD_NOLOAD)._handle)
    link_map = ctypes.POINTER(ctypes.c_size_t)()  # The address is its first field.
    ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return int(link_map[0])
