"""The communicators of the groups that `new_group` makes."""

from typing import Any

import torch.distributed as dist

from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.communicator.group import subgroup
from commlib.communicator.start import connect
from commlib.errors import CommTimeoutError
from commlib.rendezvous import from_store
from commlib.settings import Settings
from commlib.torch_distributed.creation import _compat
from commlib.torch_distributed.group import ProcessGroup

# So that the name still fits the core's limit beside it, as a rule.
_LONGEST_DESCRIPTION = 100


def open_subgroup(options: Any, settings: Settings) -> Communicator:
    """Connect the members of the group that PyTorch's back-end `options` describe.

    Under a default group of commlib's, the group joins its job, and needs no store. Under another
    back end's, it is a job of its own.
    """
    ranks = list(options.global_ranks_in_group)
    name = _name(options.group_id, _compat.description_of_new_group())
    if isinstance(world := dist.group.WORLD, ProcessGroup):
        return subgroup(world._sequences.cpu.comm, ranks, name, settings)
    try:
        job = connect(from_store(options.store, options.group_rank, len(ranks), settings), settings)
    except CommTimeoutError as error:
        missing = sorted(ranks[rank] for rank in error.ranks)
        raise CommTimeoutError(
            f"timed out after {settings.timeout:g} s waiting for {name_ranks(missing)} in "
            f"start-up of group {name}",
            missing,
        ) from None
    with job:
        return subgroup(job, range(job.size), name, settings, global_ranks=ranks)


def _name(name: str, description: object) -> str:
    """Return "2", or "2 ('mesh_tp')". `repr` escapes what a terminal would act on."""
    if description is None or description == "undefined":
        return name
    return f"{name} ({str(description)[:_LONGEST_DESCRIPTION]!r})"
