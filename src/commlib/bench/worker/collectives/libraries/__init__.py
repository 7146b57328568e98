"""An adapter for each library under test. The library itself is imported only when it is chosen."""

from .base import Library
from .deepspeed import DeepSpeed
from .horovod import Horovod
from .mpi import Mpi
from .ours import Commlib, CommlibShared, CommlibTensors
from .torch import TorchDistributed

LIBRARIES: dict[str, type[Library]] = {
    "commlib": Commlib,
    "commlib-shared": CommlibShared,
    "commlib-tensors": CommlibTensors,
    "mpi": Mpi,
    "torch": TorchDistributed,
    "horovod": Horovod,
    "deepspeed": DeepSpeed,
}


def adapter(library: str) -> type[Library]:
    """Return the adapter for a `ProgramSpec.library`, such as "mpi" or "torch:gloo"."""
    return LIBRARIES[library.partition(":")[0]]
