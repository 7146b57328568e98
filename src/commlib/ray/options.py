"""What a job asks of the cluster, and how long it waits for that."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from commlib._util import checks
from commlib.runtime.job import DEFAULT_START_TIMEOUT


@dataclass
class RaySettings:
    """What `RayExecutor.create_settings` returns.

    Args:
        timeout_s: Seconds that the workers may take to start, once they have room.
        placement_group_timeout_s: Seconds to wait for room. None is `timeout_s`.
        nics: The network interfaces to use: the `interface` setting.
        discovery: An object with `find_available_hosts_and_slots()`, which an elastic job with
            `override_discovery=False` asks for its nodes.

    Raises:
        TypeError: A timeout is not a number.
        ValueError: A timeout is not positive.
    """

    timeout_s: float = DEFAULT_START_TIMEOUT
    placement_group_timeout_s: float | None = None
    nics: Collection[str] | str | None = None
    discovery: Any = None

    def __post_init__(self) -> None:
        checks.number("timeout_s", self.timeout_s, above=0)
        checks.number("placement_group_timeout_s", self.placement_timeout, above=0)

    @property
    def placement_timeout(self) -> float:
        """The seconds to wait for room."""
        given = self.placement_group_timeout_s
        return self.timeout_s if given is None else given

    def variables(self) -> dict[str, str]:
        """Return the variables that give the workers these settings."""
        if not self.nics:
            return {}
        names = [self.nics] if isinstance(self.nics, str) else self.nics
        # The first that works is used, and a set's order would differ from run to run.
        return {"COMMLIB_INTERFACE": ",".join(sorted(names) if isinstance(names, set) else names)}


class WorkerResources(NamedTuple):
    """The resources of one worker."""

    cpus: float
    gpus: int

    @classmethod
    def checked(cls, cpus: float, use_gpu: bool, gpus: int | None) -> "WorkerResources":
        cpus = checks.number("cpus_per_worker", cpus, above=0)
        if gpus and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        if use_gpu and gpus is not None:
            gpus = checks.integer("gpus_per_worker", gpus, 1)  # NCCL refuses two ranks on one GPU.
        return cls(cpus, (gpus or 1) if use_gpu else 0)

    def bundle(self, workers: int = 1) -> dict[str, float]:
        return {"CPU": self.cpus * workers} | ({"GPU": self.gpus * workers} if self.gpus else {})

    def capacity(self, available: Mapping[str, float]) -> int:
        """Return the number of workers that `available` can hold."""
        # Ray counts in ten-thousandths, which floats do not hold exactly.
        shares = (available.get(name, 0) / amount for name, amount in self.bundle().items())
        return math.floor(min(shares) + 1e-6)

    def describe(self, available: Mapping[str, float]) -> str:
        """Name as much of `available` as matters to these workers."""
        return " and ".join(f"{available.get(name, 0):g} {name}" for name in self.bundle())
