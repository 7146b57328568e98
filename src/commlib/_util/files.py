"""Reading a file of the user's, which may be of any size."""

import errno
from typing import BinaryIO


def read_within(file: BinaryIO, mebibytes: int) -> bytes:
    """Return the file's bytes. One that is too long raises OSError, and is not read to its end."""
    data = file.read((mebibytes << 20) + 1)
    if len(data) > mebibytes << 20:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {mebibytes} MiB")
    return data
