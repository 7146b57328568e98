"""Going on with `DistributedDataParallel` after a rank failure. See docs/elastic.md."""

from typing import Any

from commlib._util import checks, log
from commlib._util.text import counted
from commlib.errors import ExcludedError, PeerLostError
from commlib.rendezvous import elastic
from commlib.torch_distributed.recovery import default_group, progress, wrappers
from commlib.torch_distributed.recovery.replica import Replica
from commlib.torch_distributed.recovery.synchronization import Synchronizer

progress.count_optimizer_steps()


def shrink(*models: Any, step: int | None = None) -> int | None:
    """Make the surviving ranks the default group, and move DDP models to it.

    Every surviving rank must call it, usually after a `PeerLostError`. The ranks keep their order.
    All get the state of the one that had come furthest: the models' weights and buffers, and the
    state of their optimizers, learning-rate schedulers and gradient scalers, which need not be
    passed. Gradients become None, and all other process groups are destroyed.

    Args:
        *models: Each `DistributedDataParallel` model, or a module that holds one, such as the
            result of `torch.compile`. Anything else with `state_dict` and `load_state_dict` may
            come with them, and is made the same on all ranks too.
        step: The program's own count of the steps that this rank has finished.

    Returns:
        The step to go on from, which is the same on all ranks. That is the furthest rank's `step`.
        Without one it is how often the models' optimizer has stepped, or None if they have none.

    Raises:
        TypeError, ValueError: An argument is wrong, the optimizer is sharded, or the default group
            is not commlib's.
        MismatchError: The ranks passed different models, or have different optimizers.
        ExcludedError: The other ranks go on without this one.
        CommTimeoutError: A living rank did not call `shrink` in time.
    """
    step = None if step is None else checks.integer("step", step, 0)
    comm = default_group.communicator()
    replica = Replica(models)
    if step is None and replica.weights and progress.has_missed_steps:
        raise ValueError(
            "shrink cannot count the steps of an optimizer that is compiled and is not PyTorch's "
            "own: pass the program's count as `step=`"
        )
    synchronizer = Synchronizer(replica, progress.Position.here(comm, step, replica.holds_part_of))
    while True:
        # Some survivors may be waiting in those, for this rank.
        default_group.close_others()
        comm = comm.shrink()
        if launcher := elastic.connection():
            launcher.report(comm.members)
        try:
            wrappers.move(replica.wrappers, comm)
            step = synchronizer.run(comm)
            break
        except ExcludedError:
            raise
        except PeerLostError:
            continue
    if comm.rank == 0:
        since = "" if step is None else f" from step {step}"
        log.for_rank(0).warning("training goes on%s, on %s", since, counted(comm.size, "rank"))
    return step
