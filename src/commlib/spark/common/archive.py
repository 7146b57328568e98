"""The container of checkpoints and saved stages: a ZIP file with a versioned manifest.

Its directory comes last and each member has a checksum, so a partly written or damaged file
is always detected. That needs no rename, which object stores lack.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

_MANIFEST = "manifest.json"

Parts = dict[str, bytes]


class DamagedArchiveError(ValueError):
    """The bytes are not a complete archive."""


class Format(NamedTuple):
    name: str
    version: int

    def write(self, fields: Mapping[str, Any], parts: Mapping[str, bytes]) -> bytes:
        manifest = {"format": self.name, "version": self.version, "parts": list(parts), **fields}
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
            for name, data in parts.items():
                archive.writestr(name, data)
        return file.getvalue()

    def read(self, data: bytes, origin: str) -> tuple[dict[str, Any], Parts]:
        """Return the manifest and the parts. `origin` names the file in an error."""
        manifest = json.loads(_members(data, [_MANIFEST], origin)[_MANIFEST])
        if not isinstance(manifest, dict) or manifest.get("format") != self.name:
            raise ValueError(f"{origin} is not a {self.name}")
        if manifest["version"] > self.version:
            raise ValueError(
                f"{origin} is a {self.name} of version {manifest['version']}, and this commlib "
                f"reads up to version {self.version}: upgrade commlib"
            )
        return manifest, _members(data, manifest["parts"], origin)


def _members(data: bytes, names: list[str], origin: str) -> Parts:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: archive.read(name) for name in names}
    except MemoryError:
        raise
    except Exception as error:  # zipfile has a different one for each field that may be wrong.
        raise DamagedArchiveError(f"{origin} is incomplete or damaged ({error})") from None
