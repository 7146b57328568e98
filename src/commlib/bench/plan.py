"""What a benchmark measures."""

import math
from dataclasses import dataclass
from typing import Any

from commlib.bench.worker.protocol import WorkerSpec
from commlib.runtime.hosts import Host

#: The bytes in one element of each type that can be timed.
DTYPES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}


@dataclass(frozen=True)
class Plan:
    ranks: int = 2
    sizes: tuple[int, ...] = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
    dtype: str = "float32"
    transport: str = "auto"
    #: With the transport "ucx": the transports that UCX may use, as in UCX_TLS, or "" for any.
    ucx_tls: str = "sm"
    rounds: int = 9
    #: How long a candidate's turn in a round lasts.
    seconds: float = 0.02
    #: When to give up on a size, in seconds.
    timeout: float = 15.0
    device: str = "cpu"
    #: The untimed and the timed passes of a turn, or None to fit them to `seconds`.
    warmup: int | None = None
    iterations: int | None = None
    #: Where the ranks run, if not on this host, and the words of the ssh command that leads there.
    hosts: tuple[Host, ...] = ()
    ssh: tuple[str, ...] = ()
    #: Whether the clock stops when a call returns, and not when the device has finished it.
    host_time: bool = False
    #: Whether NCCL may run between ranks that share a GPU.
    share_gpus: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "ranks", "rounds", "seconds", "timeout")
        for name, least in [("warmup", 0), ("iterations", 1)]:
            if (count := getattr(self, name)) is not None and count < least:
                raise ValueError(f"{name} must be at least {least}, not {count}")
        if self.hosts and (slots := sum(host.slots for host in self.hosts)) < self.ranks:
            raise ValueError(f"the hosts have {slots} slots, too few for {self.ranks} ranks")
        require_cuda_to_share(self.share_gpus, self.device)
        if self.share_gpus and self.hosts:
            raise ValueError("--share-gpus keeps NCCL on loopback, so it does not go with hosts")
        if self.seconds >= self.timeout:
            raise ValueError(
                f"seconds ({self.seconds:g}) must be less than timeout ({self.timeout:g})"
            )
        for size in self.sizes:
            if size % DTYPES[self.dtype]:
                raise ValueError(f"{size} bytes is not a whole number of {self.dtype} elements")

    def worker_spec(self, library: str, **more: Any) -> WorkerSpec:
        more |= {"host_time": self.host_time, "share_gpus": self.share_gpus}
        return WorkerSpec(library, self.dtype, self.device, **more)


def require_cuda_to_share(share_gpus: bool, device: str) -> None:
    if share_gpus and device != "cuda":
        raise ValueError("--share-gpus needs --device cuda")


def require_positive(plan: object, *names: str) -> None:
    for name in names:
        if not 0 < (value := getattr(plan, name)) < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value}")
