"""A channel on anaconda.org, or on whichever server anaconda-client is set up for."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from . import ReleaseError
from .packages import Package
from .programs import run
from .versions import Version


class HostedChannel:
    def __init__(self, owner: str, label: str) -> None:
        self._owner = owner
        self._label = label

    def __str__(self) -> str:
        return f"anaconda:{self._owner}/{self._label}"

    def check(self) -> None:
        if not self._api.token:
            raise ReleaseError(
                f"{self} needs a token: set ANACONDA_API_TOKEN, or run anaconda login"
            )
        # With no name this asks whose the token is, which fails if it has expired.
        self._exists("user")
        if not self._exists("user", self._owner):
            raise ReleaseError(f"{self._api.domain} has no user or organisation {self._owner}")

    def has_version(self, version: Version) -> bool:
        return self._exists("release", self._owner, "libcommlib", str(version))

    def add(self, packages: Sequence[Package]) -> list[Package]:
        new = [
            package
            for package in packages
            if not self._exists(
                "distribution", self._owner, package.name, package.version, package.key
            )
        ]
        if new:
            # --skip-existing, in case another upload gets there first.
            options = [f"--user={self._owner}", f"--label={self._label}", "--skip-existing"]
            run(
                *(sys.executable, "-m", "binstar_client.scripts.cli", "upload", *options),
                *(package.path.absolute() for package in new),
                minutes=60,
                # The command that wraps it asks questions, and may pick another server than _api.
                variables={"ANACONDA_CLIENT_FORCE_STANDALONE": "1"},
            )
        return new

    @functools.cached_property
    def _api(self) -> Any:
        try:
            from binstar_client.utils import get_server_api
        except ImportError:
            raise ReleaseError(f"{self} needs anaconda-client, which `make` provides") from None
        api = get_server_api()
        # Its requests have no timeout.
        api.session.request = functools.partial(api.session.request, timeout=60)
        return api

    def _exists(self, kind: str, *name: str) -> bool:
        look_up = getattr(self._api, kind)
        from binstar_client.errors import BinstarError, NotFound

        try:
            look_up(*name)
        except NotFound:
            return False
        except (BinstarError, OSError) as error:
            raise ReleaseError(f"cannot use {self} at {self._api.domain}: {error}") from None
        return True
