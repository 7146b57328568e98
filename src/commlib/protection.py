"""What protects each path between a job's hosts, for the log and doctor. See docs/security.md."""

from typing import NamedTuple

from commlib.settings import Settings

TLS = "encrypted and authenticated by TLS 1.3"
SHORTEST_SAFE_SECRET = 24
"""In characters. One captured handshake lets its reader test any number of guesses."""
THROUGH_LIBRARY = "MPI or PyTorch's store, which shows the ranks' addresses but no secret"
_UNPROTECTED = "commlib neither encrypts nor authenticates"


class Protection(NamedTuple):
    path: str
    is_protected: bool
    description: str

    def __str__(self) -> str:
        return f"{self.path}: {self.description}"


def describe(
    settings: Settings, rendezvous: str, *, uses_ucx: bool, nccl: tuple[bool, str] | None
) -> list[Protection]:
    """Return each path's protection.

    `rendezvous` describes that path. `nccl` says whether NCCL's network is encrypted and what it
    is, or is None without the CUDA plugin.
    """
    encrypts = settings.encryption != "off"
    tcp = f"commlib's TCP, {TLS}" if encrypts else "commlib's TCP, in clear (encryption is off)"
    if not uses_ucx:
        data = Protection("data", encrypts, tcp)
    elif settings.transport == "ucx":
        how = f"UCX's RDMA or its own TCP, which {_UNPROTECTED} (transport is ucx)"
        data = Protection("data", False, how)
    else:
        data = Protection("data", False, f"RDMA, which {_UNPROTECTED}")
    return [
        Protection("rendezvous", True, rendezvous),
        Protection("control", True, TLS),
        data,
        Protection("objects", encrypts, tcp),
        *_gpu(settings, nccl),
        _backends(settings, uses_ucx),
    ]


def _gpu(settings: Settings, nccl: tuple[bool, str] | None) -> list[Protection]:
    if settings.backend == "torch":
        return [
            Protection("gpu", False, f"PyTorch's NCCL, which {_UNPROTECTED} (backend is torch)")
        ]
    return [Protection("gpu", nccl[0], f"NCCL uses {nccl[1]}")] if nccl else []


def _backends(settings: Settings, uses_ucx: bool) -> Protection:
    if settings.backend != "auto":
        library = "MPI" if settings.backend == "mpi" else "PyTorch's back ends"
        how = f"collectives go to {library}, which {_UNPROTECTED} (backend is {settings.backend})"
    elif uses_ucx or settings.encryption == "off":
        how = f"a device with no plugin uses its own library, which {_UNPROTECTED}"
    else:
        how = "none is used; a device with no plugin sends its tensors through commlib's TCP"
        return Protection("backends", True, how)
    return Protection("backends", False, how)
