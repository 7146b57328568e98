"""The ways to train under test, behind one interface. Each is imported only when it is chosen."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from ..protocol import ProgramSpec
from ..sharing import share_gpu


class Library:
    """Ranks that compute and never communicate: what the others are measured against."""

    #: The module with Horovod's API, for the libraries that have one.
    hvd: Any = None

    @staticmethod
    def load() -> str:
        """Import the library without starting it, and return its name and version."""
        return f"PyTorch {torch.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        #: Keyword arguments for the library's wrapper of the model or optimizer.
        self.options = spec.options
        if spec.share_gpus:
            share_gpu()
        self.rank, self.size = self._place()
        self.device = _take_device(spec, self.rank, self.size)

    def _place(self) -> tuple[int, int]:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        """Return the model and optimizer that a script would train with."""
        return model, optimizer


def _take_device(spec: ProgramSpec, rank: int, size: int) -> Any:
    if spec.device == "cpu":
        return torch.device("cpu")
    if (found := torch.cuda.device_count()) < (1 if spec.share_gpus else size):
        raise RuntimeError(
            f"--device cuda needs a GPU for each rank: PyTorch {torch.__version__} finds {found}, "
            f"and -n is {size}" + ". With --share-gpus, one is enough" * (found > 0)
        )
    torch.cuda.set_device(rank % found)
    return torch.device("cuda", rank % found)


def _load_commlib(module: str) -> str:
    importlib.import_module(module)
    return f"commlib {importlib.import_module('commlib').__version__}"


class Ddp(Library):
    backend: str

    def __init__(self, spec: ProgramSpec) -> None:
        super().__init__(spec)
        torch.distributed.init_process_group(
            self.backend, spec.store, rank=self.rank, world_size=self.size
        )

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        return torch.nn.parallel.DistributedDataParallel(model, **self.options), optimizer


class DdpGloo(Ddp):
    backend = "gloo"


class DdpNccl(Ddp):
    backend = "nccl"


class DdpCommlib(Ddp):
    backend = "commlib"

    @staticmethod
    def load() -> str:
        return _load_commlib("commlib.torch_distributed")


class HorovodApi(Library):
    module: str

    def _place(self) -> tuple[int, int]:
        self.hvd = importlib.import_module(self.module)
        self.hvd.init()
        return self.hvd.rank(), self.hvd.size()

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        return model, self.hvd.DistributedOptimizer(
            optimizer, named_parameters=model.named_parameters(), **self.options
        )


class CommlibOptimizer(HorovodApi):
    module = "commlib.torch"

    @staticmethod
    def load() -> str:
        return _load_commlib("commlib.torch")


class Horovod(HorovodApi):
    module = "horovod.torch"

    @staticmethod
    def load() -> str:
        if importlib.import_module("horovod.torch").init.__module__.startswith("commlib"):
            raise ImportError("this horovod is commlib's alias, not Horovod itself")
        return f"Horovod {importlib.import_module('horovod').__version__} with {Library.load()}"


LIBRARIES: dict[str, type[Library]] = {
    "none": Library,
    "ddp-commlib": DdpCommlib,
    "optimizer": CommlibOptimizer,
    "gloo": DdpGloo,
    "nccl": DdpNccl,
    "horovod": Horovod,
}
