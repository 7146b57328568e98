"""What the training benchmark measures."""

from dataclasses import dataclass

from commlib.bench.plan import require_cuda_to_share, require_positive

#: The default batch on each device. A CPU's is small, so that communication stands out from noise.
BATCHES = {"cpu": 1, "cuda": 512}


@dataclass(frozen=True)
class Plan:
    ranks: int = 2
    device: str = "cpu"
    layers: int = 12
    #: Sequences for each rank in a step.
    batch: int = BATCHES["cpu"]
    rounds: int = 15
    #: Timed steps in one turn.
    steps: int = 3
    #: Steps of a tiny model over which memory must stay flat.
    soak: int = 10_000
    #: When to give up on one request to the ranks, in seconds.
    timeout: float = 120.0
    #: Whether NCCL may run between ranks that share a GPU.
    share_gpus: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "ranks", "layers", "batch", "rounds", "steps", "soak", "timeout")
        require_cuda_to_share(self.share_gpus, self.device)
