"""The libraries that can carry collectives in commlib's place."""

from importlib import import_module
from typing import Any

from commlib.doctor.facts import MpiFacts, TorchBackendFacts
from commlib.doctor.probes._compat import accelerator_type
from commlib.doctor.probes.child import step
from commlib.errors import CommError


def mpi() -> MpiFacts:
    step("loading the library of mpi4py")
    # Outside its launcher, some libraries abort when they are started.
    import_module("mpi4py").rc.initialize = False
    name, version = import_module("mpi4py.MPI").get_vendor()
    return MpiFacts(library=name, version=".".join(map(str, version)))


def of_torch(torch: Any) -> list[TorchBackendFacts]:
    """Describe the CPU, and an accelerator that commlib has no plugin for."""
    if not hasattr(torch, "distributed"):
        return []
    step("asking torch for its back ends")
    from commlib.communicator.backends.torch_backend import backend_for

    accelerator = accelerator_type(torch)
    kinds = {"cpu": 1}
    if accelerator != "cpu" and (accelerator != "cuda" or torch.version.hip):
        kinds[accelerator] = torch.get_device_module(accelerator).device_count()
    found = []
    for kind, count in kinds.items():
        try:
            backend = backend_for(kind)
        except CommError:
            backend = None
        found.append(TorchBackendFacts(device=kind, devices=count, backend=backend))
    return found
