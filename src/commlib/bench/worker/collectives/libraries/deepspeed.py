"""DeepSpeed's allreduce through shared memory, which its tensor-parallel inference uses on CPUs."""

import importlib
import os
from pathlib import Path
from typing import Any

from ...protocol import ProgramSpec, UnsupportedError
from .base import Library

_CALLS = {
    # As DeepSpeed's row-parallel layers call it.
    "allreduce": "inference_all_reduce(x, group=group)",
    # The PyTorch operator behind that function, with none of DeepSpeed's Python.
    "allreduce/operator": "operator(x)",
    # Ranks would leave Gloo's barrier so far apart that the timing would include it.
    "barrier": "operator(zero)",
}


class DeepSpeed(Library):
    calls = _CALLS
    takes_arrays = False

    @staticmethod
    def load(spec: ProgramSpec) -> str:
        """The first use compiles the operator against PyTorch."""
        os.environ["DS_ACCELERATOR"] = "cpu"
        deepspeed, torch = map(importlib.import_module, ["deepspeed", "torch"])
        operator = importlib.import_module("deepspeed.comm.torch").build_shm_op()
        # In both cases DeepSpeed would call Gloo.
        if operator is None:
            raise ImportError("DeepSpeed cannot build its shared-memory operator here")
        if operator.vector_kernel_level() < 2:
            raise ImportError("DeepSpeed's shared-memory operator needs AVX-512")
        return f"DeepSpeed {deepspeed.__version__} with PyTorch {torch.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        import torch
        import torch.distributed as dist

        self.rank, self.size, self.local_rank = spec.torch_place()
        if os.environ.get("LOCAL_WORLD_SIZE") != str(self.size):
            raise RuntimeError("it needs all ranks on one host, under commlib run or torchrun")
        os.environ["LOCAL_SIZE"] = str(self.size)  # As DeepSpeed's own launcher sets it.
        dist.init_process_group("gloo", spec.store, rank=self.rank, world_size=self.size)
        comm = importlib.import_module("deepspeed.comm")
        try:
            comm.init_distributed("gloo")
            dist.barrier()
        finally:
            _buffer_path(self.rank).unlink(missing_ok=True)
        self.names = {
            "inference_all_reduce": comm.inference_all_reduce,
            "operator": torch.ops.deepspeed.inference_all_reduce_.default,
            "group": dist.group.WORLD,
            "zero": torch.zeros(1),
        }

    def argument(self, tensor: Any, dtype: str) -> Any:
        if dtype not in ("float16", "bfloat16", "float32"):
            raise UnsupportedError(f"has no {dtype}")
        return tensor

    def close(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()


def _buffer_path(rank: int) -> Path:
    """Return the file of a rank's 66 MiB of shared memory, which DeepSpeed never removes."""
    address, port = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    return Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{address}_{port}_{rank}")
