"""Where a job's secret comes from."""

import errno
import os
import pwd
import shlex
import socket
import stat
import tempfile
from contextlib import suppress

from commlib._util.files import read_within
from commlib.errors import CommError
from commlib.settings import Settings

_IN_HOME = ".config/commlib/key"


def new_secret() -> str:
    """Return 256 random bits, as text that fits in a variable or a file."""
    return os.urandom(32).hex()


def job_key(settings: Settings) -> bytes:
    """Return the secret that was set, or else the one in the user's key file."""
    if settings.secret is not None:
        return os.fsencode(settings.secret)
    try:
        return _read(key_file())
    except OSError as error:
        where = f" {error.filename}" if error.filename else ""
        raise CommError(
            f"cannot use the key file{where}: {error.strerror}. "
            "Set COMMLIB_SECRET to the same value on every rank instead."
        ) from None


def how_to_share(settings: Settings, *, is_wrong_here: bool) -> str:
    """Return what to do about a rank whose secret is not rank 0's.

    It names no host but this one. Other names would be unproven, and could send the key anywhere.
    """
    if settings.secret is not None:
        return "Give every rank the same COMMLIB_SECRET, or none."
    host, which = (socket.gethostname(), "") if is_wrong_here else ("HOST", ", for each other HOST")
    return (
        f"Give all ranks one COMMLIB_SECRET, or run this once on rank 0's host{which}: "
        f"{_copy_command(host, is_wrong_here)}"
    )


def _copy_command(host: str, is_wrong_here: bool) -> str:
    path = key_file()
    if _is_in_login_home(path):  # The other host's may have another path.
        return f"scp -p ~/{_IN_HOME} {shlex.quote(f'{host}:{_IN_HOME}')}"
    if path.endswith("/commlib/key"):
        return shlex.join(["scp", "-p", path, f"{host}:{path}"])
    # This host has no usable home folder. Only the other one can tell whether it has one.
    theirs = f'"$(ls -U ~/{_IN_HOME} {shlex.quote(path)} 2>/dev/null | head -n 1)"'
    if is_wrong_here:
        return f"scp -p {theirs} {shlex.quote(f'{host}:{path}')}"
    return f"{shlex.join(['ssh', host, f'cat > {theirs}'])} < {shlex.quote(path)}"


def _is_in_login_home(path: str) -> bool:
    """Return whether ssh finds the key file at its usual place, whatever the job's `HOME` is."""
    try:
        return path == os.path.join(pwd.getpwuid(os.geteuid()).pw_dir, _IN_HOME)
    except KeyError:
        return False


def key_file() -> str:
    """Return its path, having made it if it is missing."""
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    if os.path.isabs(folder):
        with suppress(OSError):
            return _own_file_in(os.path.join(folder, "commlib"))
    # With no usable home folder, the ranks of one host still need a key in common.
    folder = os.path.join(tempfile.gettempdir(), f"commlib-key-{os.geteuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EACCES, "another user can change its folder", folder)
    return _own_file_in(folder)


def _own_file_in(folder: str) -> str:
    path = os.path.join(folder, "key")
    if not os.path.exists(path):
        _create(path)
    if os.stat(path).st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", path)
    return path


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
