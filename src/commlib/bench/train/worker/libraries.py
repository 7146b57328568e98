"""The ways to train under test, behind one interface. Each is imported only when it is chosen."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

from ...worker.sharing import share_gpu
from .protocol import WorkerSpec


class Library:
    """Ranks that compute and never communicate: what the others are measured against."""

    #: The module with Horovod's API, for the libraries that have one.
    hvd: Any = None

    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self.spec = spec
        self.version = f"PyTorch {torch.__version__}"
        if spec.share_gpus:
            share_gpu()
        self.rank, self.size = self._place()
        self.device = _take_device(spec, self.rank)

    def _place(self) -> tuple[int, int]:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        """Return the model and optimizer that a script would train with."""
        return model, optimizer


def _take_device(spec: WorkerSpec, rank: int) -> Any:
    if spec.device == "cpu":
        return torch.device("cpu")
    if (found := torch.cuda.device_count()) < (1 if spec.share_gpus else spec.ranks):
        raise RuntimeError(
            f"--device cuda needs a GPU for each rank: PyTorch {torch.__version__} finds {found}, "
            f"and -n is {spec.ranks}" + ". With --share-gpus, one is enough" * (found > 0)
        )
    torch.cuda.set_device(rank % found)
    return torch.device("cuda", rank % found)


class Ddp(Library):
    backend: str

    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        # A TCP store would listen on every address.
        store = torch.distributed.FileStore(str(folder / "store"), self.size)
        torch.distributed.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.size
        )

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        return torch.nn.parallel.DistributedDataParallel(model, **self.spec.options), optimizer


class DdpGloo(Ddp):
    backend = "gloo"


class DdpNccl(Ddp):
    backend = "nccl"


class DdpCommlib(Ddp):
    backend = "commlib"

    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        importlib.import_module("commlib.torch_distributed")
        super().__init__(spec, folder)
        self.version = f"commlib {sys.modules['commlib'].__version__}"


class HorovodApi(Library):
    def _place(self) -> tuple[int, int]:
        self.hvd.init()
        return self.hvd.rank(), self.hvd.size()

    def distribute(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        return model, self.hvd.DistributedOptimizer(
            optimizer, named_parameters=model.named_parameters(), **self.spec.options
        )


class CommlibOptimizer(HorovodApi):
    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self.hvd = importlib.import_module("commlib.torch")
        super().__init__(spec, folder)
        self.version = f"commlib {sys.modules['commlib'].__version__}"


class Horovod(HorovodApi):
    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self.hvd = importlib.import_module("horovod.torch")
        if "commlib" in sys.modules:
            raise ImportError("this horovod is commlib's alias, not Horovod itself")
        super().__init__(spec, folder)
        self.version = f"Horovod {sys.modules['horovod'].__version__} with {self.version}"


LIBRARIES: dict[str, type[Library]] = {
    "none": Library,
    "ddp-commlib": DdpCommlib,
    "optimizer": CommlibOptimizer,
    "gloo": DdpGloo,
    "nccl": DdpNccl,
    "horovod": Horovod,
}
