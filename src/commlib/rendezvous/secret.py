"""Where a job's secret comes from."""

import os
import stat
from contextlib import suppress

from commlib._util.files import read_within
from commlib.errors import CommError
from commlib.settings import Settings


def new_secret() -> str:
    """Return 256 random bits, as text that fits in a variable or a file."""
    return os.urandom(32).hex()


def job_key(settings: Settings) -> bytes:
    """Return the secret that was set, or else the one in the user's key file."""
    if settings.secret is not None:
        return os.fsencode(settings.secret)
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    if not os.path.isabs(folder):
        raise CommError("there is no home folder for a key file; set COMMLIB_SECRET on every rank")
    path = os.path.join(folder, "commlib", "key")
    try:
        if not os.path.exists(path):
            _create(path)
        return _read(path)
    except OSError as error:
        raise CommError(
            f"cannot use the key file {path}: {error.strerror}. "
            "Set COMMLIB_SECRET to the same value on every rank instead."
        ) from None


def _create(path: str) -> None:
    # Ranks race to get here. A link appears whole and never replaces a file, so all of them
    # read the winner's key, on NFS too.
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            file.write(new_secret() + "\n")
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        key = read_within(file, mebibytes=1).strip()
    if status.st_uid != os.geteuid():
        raise CommError(f"the key file {path} belongs to another user; set COMMLIB_SECRET instead")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise CommError(f"other users can access the key file {path}; run chmod 600 on it")
    if not key:
        raise CommError(f"the key file {path} is empty; delete it, and a new one will be made")
    return key
