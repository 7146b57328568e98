"""Rendezvous through an mpi4py communicator."""

import functools
import itertools
import os
import sys
from array import array
from collections.abc import Callable
from typing import Any

from commlib._rpc import keys
from commlib._rpc.message import encode
from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous.external import ExternalRendezvous
from commlib.rendezvous.interface import Rendezvous, unpack
from commlib.rendezvous.protocol import Parts
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_PEERS = "the other processes of its MPI communicator"

# MPI cannot cancel a collective, and may still write to the buffers that these keep alive.
_abandoned: list[object] = []


def from_mpi(comm: Any, settings: Settings) -> Rendezvous:
    """Join the processes of `comm`, with its rank numbers."""
    # A program that has a communicator has imported this, and importing it would start MPI.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Comm) and comm == mpi.COMM_NULL:
        raise ValueError("mpi is COMM_NULL: this process is not in that communicator")
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(
            f"mpi must be an mpi4py intracommunicator, such as MPI.COMM_WORLD, not {comm!r}"
        )
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise CommError("init(mpi=...) must come between MPI.Init and MPI.Finalize")
    if comm.size == 1:
        return SingleRank()
    allgather = functools.partial(_allgather, comm, settings)
    secret = _agree_on_secret(comm.rank, allgather, settings)
    return ExternalRendezvous(comm.rank, comm.size, allgather, secret, settings)


def _agree_on_secret(
    rank: int, allgather: Callable[[bytes], list[bytes]], settings: Settings
) -> bytes:
    """Others may read MPI's traffic, so rank 0 seals a random key to each rank's public key."""
    pair = keys.KeyPair()
    public_keys = allgather(pair.public)
    if rank == 0:
        key = os.urandom(keys.KEY_SIZE)
        allgather(encode(Parts([pair.seal(key, each) for each in public_keys])))
    else:
        key = pair.unseal(unpack(Parts, allgather(b"")[0]).parts[rank], public_keys[0])
    secret = keys.derive(key, b"core", os.fsencode(settings.secret or ""))
    proofs = allgather(keys.derive(secret, b"proof"))
    # Every rank raises the same error, so that none is left waiting.
    if odd := [each for each, proof in enumerate(proofs) if proof != proofs[0]]:
        raise CommError(
            f"wrong secret: that of {name_ranks(odd)} is not rank 0's. Unset COMMLIB_SECRET: "
            "through MPI, the ranks agree on a secret by themselves."
        )
    return secret


def _allgather(comm: Any, settings: Settings, data: bytes) -> list[bytes]:
    # The blocking calls would ignore the timeout and Ctrl-C.
    own, sizes = array("q", [len(data)]), array("q", [0] * comm.size)
    _finish(comm.Iallgather(own, sizes), (own, sizes), comm.rank, settings)
    joined = bytearray(sum(sizes))
    _finish(comm.Iallgatherv(data, (joined, list(sizes))), (data, joined), comm.rank, settings)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [bytes(joined[start:end]) for start, end in bounds]


def _finish(request: Any, buffers: object, rank: int, settings: Settings) -> None:
    deadline = InitDeadline(settings)
    try:
        while not request.Test():
            if deadline.warning_due():
                deadline.warn(rank, _PEERS)
            if deadline.expired:
                raise CommTimeoutError(
                    f"rank {rank} waited {deadline.timeout:g} s in init for {_PEERS}"
                )
            deadline.pause()
    except BaseException:
        _abandoned.append((request, buffers))
        raise
