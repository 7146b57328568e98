"""A release's source: its address, and its checksum."""

import hashlib
import http.client
import io
import re
import tarfile
import time
import urllib.request
import zlib
from urllib.parse import urlsplit

from . import ReleaseError
from .recipe import VERSION_IN_URL
from .versions import Version

_READ_TIMEOUT = 60
_DOWNLOAD_TIMEOUT = 600


def template(given: str) -> str:
    """Turn an address with {version} in it into the recipe's form."""
    parts = re.split(r"\{\{ *version *\}\}|\{version\}", given)
    # Nothing that Jinja or YAML would take for its own, since the recipe is both.
    plain = re.fullmatch(r"(https?|file)://[\w.~:/?@&=%+,-]+", "0".join(parts), re.ASCII)
    if len(parts) == 1 or not plain:
        raise ReleaseError(
            f"{given!r} must be an http, https or file address with {{version}} in it, "
            "and any special character percent-encoded"
        )
    if "@" in urlsplit("0".join(parts)).netloc:
        raise ReleaseError(
            "the address has a user name or password, which the recipe would publish"
        )
    return VERSION_IN_URL.join(parts)


def template_of_repository(repository: str) -> str:
    """Where GitHub or GitLab serves a tag as a tarball."""
    found = re.fullmatch(
        r"(?:\w+://)?(?:[^/]*@)?(github\.com|gitlab\.com)(?::\d+)?[:/](.+?)(?:\.git)?/?", repository
    )
    if not found:
        raise ReleaseError(
            "only a repository on github.com or gitlab.com has a known address for its tarballs: "
            "give one with --url, with {version} in it"
        )
    host, path = found.groups()
    if host == "github.com":
        return template(f"https://{host}/{path}/archive/refs/tags/v{{version}}.tar.gz")
    name = path.rpartition("/")[2]
    return template(f"https://{host}/{path}/-/archive/v{{version}}/{name}-v{{version}}.tar.gz")


def checksum(url_template: str, version: Version) -> str:
    """Download a release, make sure that it is this one, and return its SHA-256."""
    url = url_template.replace(VERSION_IN_URL, str(version))
    try:
        data = _download(url)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ReleaseError(f"cannot download {url}: {error}") from None
    # A server may answer with a page that asks for a login, or stop half-way, and still say 200.
    try:
        held = _version_in(data)
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        raise ReleaseError(f"{url} is not a whole tar archive") from None
    except ReleaseError as error:
        raise ReleaseError(f"{url} is not a release: {error}") from None
    if held != version:
        raise ReleaseError(f"{url} holds version {held}, but its tag is {version.tag}")
    return hashlib.sha256(data).hexdigest()


def _download(url: str) -> bytes:
    deadline = time.monotonic() + _DOWNLOAD_TIMEOUT
    data = bytearray()
    with urllib.request.urlopen(url, timeout=_READ_TIMEOUT) as response:
        while chunk := response.read1():
            data += chunk
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_DOWNLOAD_TIMEOUT} s")
    return bytes(data)


def _version_in(data: bytes) -> Version:
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members = [m for m in archive if re.fullmatch(r"([^/]+/)?pyproject\.toml", m.name)]
        # The compression's own checksum comes after the last member.
        assert archive.fileobj
        archive.fileobj.read(-1)
        file = archive.extractfile(members[0]) if members else None
        if not file:
            raise ReleaseError("it has no pyproject.toml")
        return Version.of_project(file.read().decode(errors="replace"))
