"""The keys of a Slurm step that has neither PMI nor PMIx, and so no channel for public keys.

A task's key comes from its host's key file. For the case that rank 0's host has another, the task
sends its key in a credential of MUNGE, which Slurm itself authenticates with. The credential is
encrypted, proves which user made it, and can be decoded only by that user.
"""

import os
import re
import subprocess
from contextlib import suppress

from commlib._rpc import keys
from commlib._rpc.handshake import NamedKey
from commlib.rendezvous import variables
from commlib.rendezvous.secret import job_key
from commlib.settings import Settings

_LONGEST_REQUEST = 5.0
# Success, and a credential that is authentic but expired, from the future or used before. Those do
# no harm, since whoever presents one must still prove the key in it.
_AUTHENTIC = (0, 15, 16, 17)


class StepKeys:
    def __init__(self, step: str, settings: Settings) -> None:
        # All of a user's steps have one key file, and must not take each other for their own.
        self._step = step
        self._own = keys.derive(job_key(settings), b"slurm", step.encode())
        self._known = {_fingerprint(self._own): self._own}
        # A container's own numbers for its users need not be those that MUNGE sees.
        self._user = None if settings.secret else variables.text("SLURM_JOB_UID")
        self._prefix = f"commlib {step} ".encode()

    def own_key(self) -> NamedKey:
        """Return the key with which this task connects to rank 0."""
        return NamedKey(self._own, f"{self._step} {_fingerprint(self._own)} {self._encode()}")

    def look_up(self, name: str) -> bytes:
        """Rank 0's `KeyLookup`."""
        words = name.split(" ")
        if len(words) != 3 or words[0] != self._step:
            raise ConnectionError("another step")  # Its task goes on looking.
        _, fingerprint, credential = words
        if fingerprint not in self._known and (key := self._decode(credential)):
            self._known[_fingerprint(key)] = key
        # With a key that it does not have, the task is told that its secret is wrong.
        return self._known.get(fingerprint, self._own)

    def _encode(self) -> str:
        if self._user is None:
            return ""
        command = ["munge", "--cipher=aes128", f"--restrict-uid={self._user}"]
        return _run(command, self._prefix + self._own.hex().encode(), (0,)).decode().strip()

    def _decode(self, credential: str) -> bytes | None:
        if self._user is None or not credential:
            return None
        output = _run(["unmunge", "--keys=UID"], os.fsencode(credential), _AUTHENTIC)
        found = re.fullmatch(rb"UID: .*\((\d+)\)\n\n(commlib \S+ )([0-9a-f]{64})", output)
        if found and (found[1].decode(), found[2]) == (self._user, self._prefix):
            return bytes.fromhex(found[3].decode())
        return None


def _fingerprint(key: bytes) -> str:
    return keys.derive(key, b"fingerprint").hex()[:32]


def _run(command: list[str], data: bytes, statuses: tuple[int, ...]) -> bytes:
    """Return a command's output, or nothing where MUNGE is out of reach, as in a container."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, input=data, capture_output=True, timeout=_LONGEST_REQUEST)
        if done.returncode in statuses:
            return done.stdout
    return b""
