"""What the providers of Ray and Spark have in common."""

from collections.abc import Iterable


class MachineNames:
    """Gives each machine a name of its own: its host name, with a number if that is taken."""

    def __init__(self) -> None:
        self._identities: dict[str, list[str]] = {}

    def name(self, hostname: str, identity: str) -> str:
        namesakes = self._identities.setdefault(hostname, [])
        if identity not in namesakes:
            namesakes.append(identity)
        index = namesakes.index(identity)
        return f"{hostname}-{index + 1}" if index else hostname


def gpu_variables(gpus_by_local_rank: Iterable[Iterable[str]]) -> dict[str, str]:
    """Return what shows a worker all of its machine's GPUs that belong to the job.

    NCCL reaches a neighbour's GPU directly only if it can see it.
    """
    visible = dict.fromkeys(gpu for gpus in gpus_by_local_rank for gpu in gpus)
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible)} if visible else {}
