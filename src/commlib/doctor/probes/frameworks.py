"""Imports a framework, and passes one of its tensors through commlib."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import commlib
from commlib.doctor.facts import FrameworkFacts, JaxDistributedFacts
from commlib.doctor.probes import backends, plugins
from commlib.doctor.probes.child import ProbeError, step


class FrameworkApi(Protocol):
    module: Any

    def cuda_version(self) -> str | None:
        """Return the CUDA version that it was built for, or None for a build without CUDA."""

    def device_count(self) -> int: ...

    def tensor(self, values: Any, device: int | None) -> Any:
        """Copy a NumPy array to a CUDA device, or with None to the host."""

    def values(self, tensor: Any) -> Any:
        """Return a tensor as a list."""
        return tensor.tolist()


class _Torch(FrameworkApi):
    def __init__(self) -> None:
        self.module = import_module("torch")

    def cuda_version(self) -> str | None:
        version: str | None = self.module.version.cuda
        return version

    def device_count(self) -> int:
        # The count alone may come from NVML, which also sees devices that CUDA cannot use.
        return int(self.module.cuda.device_count()) if self.module.cuda.is_available() else 0

    def tensor(self, values: Any, device: int | None) -> Any:
        return self.module.tensor(values, device="cpu" if device is None else f"cuda:{device}")


class _TensorFlow(FrameworkApi):
    def __init__(self) -> None:
        self.module = import_module("tensorflow")

    def cuda_version(self) -> str | None:
        build = self.module.sysconfig.get_build_info()
        return str(build.get("cuda_version", "?")) if build.get("is_cuda_build") else None

    def device_count(self) -> int:
        return len(self.module.config.list_physical_devices("GPU"))

    def tensor(self, values: Any, device: int | None) -> Any:
        with self.module.device("CPU" if device is None else f"GPU:{device}"):
            return self.module.identity(values)

    def values(self, tensor: Any) -> Any:
        return tensor.numpy().tolist()


class _Jax(FrameworkApi):
    def __init__(self) -> None:
        self.module = import_module("jax")

    def cuda_version(self) -> str | None:
        # jaxlib is the same everywhere, and a second package brings CUDA.
        return next((major for major in ("13", "12") if find_spec(f"jax_cuda{major}_plugin")), None)

    def device_count(self) -> int:
        try:
            return len(self.module.local_devices(backend="cuda"))
        except RuntimeError:
            return 0

    def tensor(self, values: Any, device: int | None) -> Any:
        devices = self.module.local_devices(backend="cpu" if device is None else "cuda")
        return self.module.device_put(values, devices[device or 0])


FRAMEWORK_APIS: dict[str, type[FrameworkApi]] = {
    "torch": _Torch,
    "tensorflow": _TensorFlow,
    "jax": _Jax,
}


def probe(name: str) -> FrameworkFacts:
    step(f"importing {name}")
    import numpy as np

    api = FRAMEWORK_APIS[name]()
    step(f"asking {name} for its devices")
    cuda = api.cuda_version()
    devices = api.device_count() if cuda else 0
    step(f"reducing a tensor of {name}")
    values = np.arange(4, dtype=np.float32)
    with commlib.init() as comm:
        if api.values(comm.allreduce(api.tensor(values, None))) != values.tolist():
            raise ProbeError("the result is wrong")
    # The loader reuses a library that is loaded already, so the plugin gets the framework's NCCL.
    plugin = plugins.cuda() if cuda else None
    return FrameworkFacts(
        version=api.module.__version__,
        cuda=cuda,
        devices=devices,
        plugin=plugin,
        backends=backends.of_torch(api.module) if name == "torch" else [],
    )


def jax_distributed() -> JaxDistributedFacts:
    step("importing jax")
    import jax
    import numpy as np

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    try:
        from commlib.jax import distributed
        from commlib.jax.distributed import shim

        shim.find()
    except (ImportError, RuntimeError) as error:
        return JaxDistributedFacts(str(error))
    step("starting commlib.jax.distributed")
    distributed.initialize()
    try:
        step("running a collective of XLA's")
        gather = jax.pmap(lambda x: jax.lax.all_gather(x, "ranks"), "ranks")
        if gather(np.array([7])).tolist() != [[7]]:
            raise ProbeError("the result is wrong")
    finally:
        distributed.shutdown()
    return JaxDistributedFacts(None)
