"""After `join`, giving the ranks that missed an optimizer's steps the result of those steps."""

import weakref

from commlib.torch import operations
from commlib.torch.state import broadcast_optimizer_state, broadcast_parameters
from commlib.torch.wrappers import Adasumming, GradientAveraging
from commlib.training import basics

_optimizers: weakref.WeakSet[Adasumming | GradientAveraging] = weakref.WeakSet()


def keep_up(optimizer: Adasumming | GradientAveraging) -> None:
    """Take an optimizer over all ranks, which should keep their weights equal."""
    _optimizers.add(optimizer)


def _catch_up(root: int) -> None:
    named = {x._name: x for x in _optimizers if x._name and x._check and x._check.is_on}
    everyones = basics.allgather_object(
        {name: optimizer._steps_since_join for name, optimizer in named.items()}, "steps"
    )
    # One that the program has dropped may be gone on only some ranks.
    for name in sorted(set(named).intersection(*everyones)):
        optimizer = named[name]
        optimizer._steps_since_join = 0
        if len({steps[name] for steps in everyones}) == 1:
            continue
        broadcast_parameters(optimizer._trained(), root)
        if not isinstance(optimizer, Adasumming):  # whose state is each rank's own
            broadcast_optimizer_state(optimizer, root)


operations.after_uneven_join.append(_catch_up)
