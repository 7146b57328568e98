"""After `join`, giving the ranks that missed an optimizer's steps the result of those steps."""

import weakref

from commlib.torch import operations
from commlib.torch.state import broadcast_optimizer_state, broadcast_parameters
from commlib.torch.wrappers import AdasumWrapper, AveragingWrapper
from commlib.training import basics

_optimizers: weakref.WeakSet[AdasumWrapper | AveragingWrapper] = weakref.WeakSet()


def sync_after_join(optimizer: AdasumWrapper | AveragingWrapper) -> None:
    """Take an optimizer over all ranks, which should keep their weights equal."""
    _optimizers.add(optimizer)


def _sync_optimizers(root: int) -> None:
    named = {x._name: x for x in _optimizers if x._name and x._check and x._check.is_on}
    gathered = basics.allgather_object(
        {name: optimizer._steps_since_join for name, optimizer in named.items()}, "steps"
    )
    # One that the program has dropped may be gone on only some ranks.
    for name in sorted(set(named).intersection(*gathered)):
        optimizer = named[name]
        optimizer._steps_since_join = 0
        if len({steps[name] for steps in gathered}) == 1:
            continue
        broadcast_parameters(optimizer._trained(), root)
        if not isinstance(optimizer, AdasumWrapper):  # whose state is each rank's own
            broadcast_optimizer_state(optimizer, root)


operations.after_uneven_join.append(_sync_optimizers)
