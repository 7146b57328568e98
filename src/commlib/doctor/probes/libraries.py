"""Which files of a shared library are loaded, and which others could have been."""

import ctypes
import glob
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from commlib.doctor.facts import LibraryFiles
from commlib.doctor.probes.child import step

CUDA_LIBRARIES = ("libcudart", "libnccl")


def loaded(library: str) -> list[str]:
    """Return the files of `library` that this process has mapped."""
    with open("/proc/self/maps", "rb") as maps:
        paths = [os.fsdecode(line.rstrip(b"\n").split(maxsplit=5)[-1]) for line in maps]
    return list(dict.fromkeys(path for path in paths if _is_file_of(library, path)))


def file_of(function: Any) -> str:
    """Return the path by which the loader found a `ctypes` function's library, links included."""
    info = (ctypes.c_char_p * 4)()  # A Dl_info, whose first field is the file's name.
    ctypes.CDLL("libdl.so.2").dladdr(function, info)
    return os.fsdecode(info[0] or "")


def on_search_path() -> LibraryFiles:
    """Return the files of each CUDA library. This is a probe, since a dead mount hangs it."""
    step("searching the library path")
    paths = [path for folder in _folders() for path in _listing(folder)] + _loader_cache()
    files = {
        library: distinct(path for path in paths if _is_file_of(library, path))
        for library in CUDA_LIBRARIES
    }
    return LibraryFiles(files)


def distinct(paths: Iterable[str]) -> list[str]:
    """Return one real path for each file, however many symbolic or hard links lead to it."""
    files: dict[tuple[int, int], str] = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                files.setdefault((status.st_dev, status.st_ino), os.path.realpath(path))
    return list(files.values())


def _is_file_of(library: str, path: str) -> bool:
    # A wheel's own copy has a hash in its name. libnccl-net.so is another library.
    return bool(re.fullmatch(rf"{library}(-[0-9a-f]{{8}})?\.so(\.\d+)*", os.path.basename(path)))


def _folders() -> Iterator[str]:
    yield from filter(None, re.split("[:;]", os.environ.get("LD_LIBRARY_PATH", "")))
    yield os.path.join(sys.prefix, "lib")
    for entry in filter(None, sys.path):  # NVIDIA's wheels
        yield from sorted(glob.glob(os.path.join(glob.escape(entry), "nvidia", "*", "lib")))


def _listing(folder: str) -> list[str]:
    with suppress(OSError):
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    return []


def _loader_cache() -> list[str]:
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin") or "ldconfig"
    with suppress(OSError):
        listing = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout
        return re.findall(r" => (.+)", os.fsdecode(listing))
    return []
