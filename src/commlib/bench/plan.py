"""Where a benchmark runs, and for how long."""

import math
from dataclasses import dataclass

from commlib._util import checks
from commlib.runtime.hosts import Host


@dataclass(frozen=True)
class Plan:
    """What all workloads have in common. Each holds its own options, such as sizes or layers."""

    ranks: int = 2
    #: Where the ranks run, if not on this host, and the words of the ssh command that leads there.
    hosts: tuple[Host, ...] = ()
    ssh: tuple[str, ...] = ()
    device: str = "cpu"
    #: Whether NCCL may run between ranks that share a GPU.
    share_gpus: bool = False
    transport: str = "auto"
    #: With the transport "ucx": the transports that UCX may use, as in UCX_TLS, or "" for any.
    ucx_tls: str = "sm"
    #: In a round, each setting of each candidate is measured once, for about `seconds`.
    rounds: int = 9
    seconds: float = 0.02
    #: The seconds after which to give up on a measurement, and on a library that is starting.
    timeout: float = 15.0
    start_timeout: float = 120.0

    def __post_init__(self) -> None:
        for name in ("ranks", "rounds"):
            checks.integer(name, getattr(self, name), 1)
        for name in ("seconds", "timeout"):
            checks.number(name, getattr(self, name), above=0, below=math.inf)
        if self.hosts and (slots := sum(host.slots for host in self.hosts)) < self.ranks:
            raise ValueError(f"the hosts have {slots} slots, too few for {self.ranks} ranks")
        if self.share_gpus and self.device != "cuda":
            raise ValueError("--share-gpus needs --device cuda")
        if self.share_gpus and self.hosts:
            raise ValueError("--share-gpus keeps NCCL on loopback, so it does not go with hosts")
        if self.seconds >= self.timeout:
            raise ValueError(
                f"seconds ({self.seconds:g}) must be less than timeout ({self.timeout:g})"
            )
