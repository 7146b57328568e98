"""What a job asks of the cluster, and how long it waits for that."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from commlib.runtime.elastic.limits import check_count
from commlib.runtime.job import DEFAULT_START_TIMEOUT


@dataclass
class RaySettings:
    """What `RayExecutor.create_settings` returns."""

    timeout_s: float = DEFAULT_START_TIMEOUT
    """How long the workers may take to start, once they have room."""
    placement_group_timeout_s: float | None = None
    """How long to wait for room. None is `timeout_s`."""
    nics: Collection[str] | str | None = None
    """The `interface` setting."""
    discovery: Any = None
    """Has `find_available_hosts_and_slots()`. It is used with `override_discovery=False`."""

    def __post_init__(self) -> None:
        positive("timeout_s", self.timeout_s)
        positive("placement_group_timeout_s", self.placement_timeout)

    @property
    def placement_timeout(self) -> float:
        given = self.placement_group_timeout_s
        return self.timeout_s if given is None else given

    def variables(self) -> dict[str, str]:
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
        positive("cpus_per_worker", cpus)
        if gpus and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        if use_gpu and gpus is not None:
            check_count("gpus_per_worker", gpus)  # NCCL refuses two ranks on one GPU.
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


def positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
