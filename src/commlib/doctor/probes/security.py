"""OpenSSL, the key file and NCCL's network, on this host or on several."""

import os
from dataclasses import replace

import commlib
from commlib._rpc import keys, library
from commlib.doctor.facts import HostsFacts, KeyFileFacts, SecurityFacts
from commlib.doctor.probes.child import ProbeError, step
from commlib.errors import CommError
from commlib.protection import SHORTEST_SAFE_SECRET
from commlib.rendezvous import secret
from commlib.settings import Settings


def this_host(encryption: str) -> SecurityFacts:
    from commlib.communicator import nccl

    version = library.load().commlib_openssl_version().decode()
    step("reading the key file")
    key_file = _key_file()
    step("choosing NCCL's network")
    network = nccl.network(encryption)
    is_encrypted, description = network or (False, None)
    return SecurityFacts(version, key_file, description, is_encrypted, None)


def several_hosts(hosts: list[str], variables: dict[str, str], encryption: str) -> HostsFacts:
    """Run a job with one rank on each. Its secret is new, and its connections are encrypted."""
    step("a job with a rank on each host")
    os.environ.update(variables)
    slots = [(host, 1) for host in hosts]
    try:
        return HostsFacts(commlib.run(_rank, len(hosts), args=(encryption,), hosts=slots))
    except (commlib.RankError, CommError) as error:
        raise ProbeError(error) from None


def _rank(encryption: str) -> SecurityFacts:
    with commlib.init() as comm:
        return replace(this_host(encryption), transport=comm.transport)


def _key_file() -> KeyFileFacts:
    try:
        key = secret.job_key(Settings())
    except CommError as error:
        return KeyFileFacts(None, str(error), None)
    # A fingerprint would let its reader test guesses at a short key.
    is_long = len(key) >= SHORTEST_SAFE_SECRET
    fingerprint = keys.derive(key, b"fingerprint")[:6].hex() if is_long else None
    return KeyFileFacts(secret.key_file(), None, fingerprint)
