"""Room for a large job's open files."""

import resource
from contextlib import suppress

# At worst a rank has an ssh to itself, a rendezvous connection, two logs and a reply.
_FILES_FOR_A_RANK = 9
_SPARE_FILES = 256


def allow_files(n: int) -> None:
    """Raise this process's soft limit on open files, if `n` ranks may need more."""
    wanted = _FILES_FOR_A_RANK * n + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
