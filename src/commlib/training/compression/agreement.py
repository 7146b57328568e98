"""The small exchange that comes before a compressed allreduce changes anything."""

import hashlib

import numpy as np

from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.errors import MismatchError


def agree(
    comm: Communicator, call: str, step: int = 0, is_nonfinite: bool = False
) -> tuple[int, bool]:
    """Check that all ranks make this `call`. Return the latest step, and whether any is spoilt."""
    digest = int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest(), "little")
    most = comm.allreduce(np.array([digest, -digest, step, is_nonfinite], np.int64), "max").tolist()
    if most[0] == -most[1]:
        return most[2], bool(most[3])
    rows: dict[str, list[int]] = {}
    for rank, theirs in enumerate(comm.allgather_object(call)):
        rows.setdefault(theirs, []).append(rank)
    width = max(len(name_ranks(ranks)) for ranks in rows.values())
    lines = (f"  {name_ranks(ranks):{width}}  {text}\n" for text, ranks in rows.items())
    raise MismatchError(
        f"the ranks disagree on a compressed allreduce\n{''.join(lines)}"
        "No tensor was changed, and the job can go on."
    )
