"""What one seed stands for."""

import random
from dataclasses import dataclass

HEARTBEAT_TIMEOUT = 3.0
INIT_TIMEOUT = 10.0
"""Until rendezvous is over there is no heartbeat, and only `timeout` ends a wait."""


def variables_on_one_host(transport: str) -> dict[str, str]:
    return {
        "COMMLIB_INTERFACE": "lo",
        "COMMLIB_TRANSPORT": transport,
        "COMMLIB_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT),
        "COMMLIB_TIMEOUT": "inf",  # which must not be what ends a hang
    }


@dataclass(frozen=True)
class Plan:
    seed: int
    hosts: tuple[int, ...]
    """By rank."""
    transport: str
    streams: int
    launched: bool
    """By `commlib run` over ssh, and otherwise by hand, where no launcher helps a rank to end."""
    fault: str
    victim: int
    in_init: bool
    trigger: int
    """The victim's step, or how often it has entered or left `init` and its exchanges."""
    delay: float | None
    """Seconds from the trigger to the fault. With None the victim waits for it there."""
    recovery: float | None
    """Seconds from the first error until the victim wakes, or its link is back."""

    @classmethod
    def of(cls, seed: int) -> "Plan":
        rng = random.Random(seed)
        fault = rng.choice(["kill", "freeze", "cut"])
        count = rng.randint(2 if fault == "cut" else 1, 4)
        hosts = [host for host in range(count) for _ in range(rng.randint(1 + (count == 1), 3))]
        launched = rng.random() < 0.2
        if not launched and rng.random() < 0.3:
            rng.shuffle(hosts)
        in_init = rng.random() < 0.35
        return cls(
            seed=seed,
            hosts=tuple(hosts),
            transport=rng.choice(["auto", "auto", "tcp"]),
            streams=rng.choice([1, 1, 3]),
            launched=launched,
            fault=fault,
            victim=rng.randrange(len(hosts)),
            in_init=in_init,
            trigger=rng.randrange(7 if in_init else 30),
            delay=None if rng.random() < 0.4 else 10 ** rng.uniform(-4, -1.7),
            recovery=rng.uniform(0, 0.5) if fault != "kill" and rng.random() < 0.5 else None,
        )

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def affected(self) -> set[int]:
        """The ranks that the others should lose."""
        if self.fault != "cut":
            return {self.victim}
        return {rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.victim]}

    @property
    def variables(self) -> dict[str, str]:
        return {
            "COMMLIB_TRANSPORT": self.transport,
            "COMMLIB_STREAMS": str(self.streams),
            "COMMLIB_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT),
            # Where it is not needed, it must not be what ends a hang.
            "COMMLIB_TIMEOUT": str(INIT_TIMEOUT) if self.in_init else "inf",
        }

    def __str__(self) -> str:
        moment = f"{'point' if self.in_init else 'step'} {self.trigger}{' of init' * self.in_init}"
        moment = f"at {moment}" if self.delay is None else f"{self.delay:.4f} s after {moment}"
        return (
            f"seed {self.seed}: {self.fault} rank {self.victim} {moment}; "
            f"hosts {''.join(map(str, self.hosts))}, {self.transport}"
            f"{', launched' * self.launched}{', recovers' * (self.recovery is not None)}"
        )
