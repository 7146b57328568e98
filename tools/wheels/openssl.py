"""The OpenSSL that the wheels link statically."""

import os
import shutil
import sys
from pathlib import Path


def relocatable_copy(folder: Path) -> Path:
    """Copy the environment's headers and archives to `folder`, without the environment's path.

    conda has written that path into libcrypto, as the place of openssl.cnf and of the providers. On
    a user's host anyone might own it. No file can lie under /dev/null.
    """
    prefix = os.fsencode(sys.prefix)
    # Of the same length, so that no offset in the archive moves.
    nowhere = b"/dev/null".ljust(len(prefix), b"/")
    shutil.copytree(Path(sys.prefix, "include/openssl"), folder / "include/openssl")
    (folder / "lib").mkdir()
    for name in ("lib/libssl.a", "lib/libcrypto.a"):
        (folder / name).write_bytes(Path(sys.prefix, name).read_bytes().replace(prefix, nowhere))
    return folder
