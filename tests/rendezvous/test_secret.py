import os
import pwd
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from commlib.errors import CommError
from commlib.rendezvous.secret import how_to_share, job_key
from commlib.settings import Settings


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "commlib" / "key"


def test_a_given_secret_needs_no_file(key_file):
    assert job_key(Settings(secret="sésame")) == "sésame".encode()
    assert not key_file.parent.exists()


def test_racing_ranks_agree_on_one_private_key(key_file):
    together = threading.Barrier(16, timeout=30)

    def race(_):
        together.wait()
        return job_key(Settings())

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(race, range(16))) == {key_file.read_bytes().strip()}
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert list(key_file.parent.iterdir()) == [key_file]


def test_a_key_that_others_can_read_is_refused(key_file):
    job_key(Settings())
    key_file.chmod(0o644)
    with pytest.raises(CommError, match="chmod 600"):
        job_key(Settings())


def test_an_empty_key_is_refused(key_file):
    job_key(Settings())
    key_file.write_text("\n")
    with pytest.raises(CommError, match="is empty"):
        job_key(Settings())


@pytest.fixture
def fallback(key_file, tmp_path, monkeypatch):
    """The key file's folder when there is none at home."""
    key_file.parent.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"commlib-key-{os.geteuid()}"


def test_one_host_needs_no_usable_home_folder(fallback):
    assert job_key(Settings()) == job_key(Settings()) == (fallback / "key").read_bytes().strip()
    assert fallback.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["open", "link"])
def test_a_temporary_folder_that_others_could_change_is_refused(fallback, tmp_path, kind):
    if kind == "link":
        fallback.symlink_to(tmp_path)
    else:
        fallback.mkdir()
        fallback.chmod(0o777)
    with pytest.raises(CommError, match=r"another user can change its folder\. Set COMMLIB_SECRET"):
        job_key(Settings())


def test_a_huge_key_file_is_refused(key_file):
    job_key(Settings())
    key_file.write_bytes(b"k" * (2**20 + 1))
    with pytest.raises(CommError, match="larger than the limit of 1 MiB"):
        job_key(Settings())


@pytest.mark.parametrize("is_wrong_here", [False, True])
def test_the_advice_holds_where_home_folders_have_other_paths(tmp_path, monkeypatch, is_wrong_here):
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(tmp_path / "login")))
    host = socket.gethostname() if is_wrong_here else "HOST"

    def command(home):
        monkeypatch.setenv("HOME", str(tmp_path / home))
        return how_to_share(Settings(), is_wrong_here=is_wrong_here).rpartition(": ")[2]

    assert command("login") == f"scp -p ~/.config/commlib/key {host}:.config/commlib/key"
    path = tmp_path / "set-by-the-job/.config/commlib/key"
    assert command("set-by-the-job") == f"scp -p {path} {host}:{path}"


@pytest.mark.parametrize("other_has_home", [False, True])
@pytest.mark.parametrize("is_wrong_here", [False, True])
def test_a_host_with_no_home_folder_advises_a_command_that_works(
    fallback, tmp_path, is_wrong_here, other_has_home
):
    command = how_to_share(Settings(), is_wrong_here=is_wrong_here).partition(": ")[2]
    # The other host's files are under "other", and the command's remote part runs there.
    ours, other = fallback / "key", tmp_path / "other"
    theirs = other / (".config/commlib/key" if other_has_home else "temporary")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    expected = "theirs" if is_wrong_here else ours.read_text()
    command = command.replace(f"{ours} 2>", f"{other}/temporary 2>")
    local = 'scp() { cp "$2" "${3#*:}"; }; ssh() { sh -c "$2"; }; '
    subprocess.run(["sh", "-c", local + command], env=os.environ | {"HOME": str(other)}, check=True)
    assert ours.read_text() == theirs.read_text() == expected
