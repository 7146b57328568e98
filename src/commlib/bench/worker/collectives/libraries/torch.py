"""Any back end of `torch.distributed`."""

import importlib

from ...protocol import DEVICES, ProgramSpec, backend_title
from ..devices import Tensors
from .base import Library, members

_CALLS = {
    "allreduce": "all_reduce(x, group=group)",
    "allgather": "all_gather_single(y, x, group=group)",
    "allgather/lists": "all_gather(ys, x, group=group)",
    "alltoall": "all_to_all_single(y, x, group=group)",
    "barrier": "barrier(group)",
    "broadcast": "broadcast(x, 0, group)",
    "gather": "gather(x, ys or None, 0, group)",
    "reduce": "reduce(x, 0, group=group)",
    "scatter": "scatter(y, xs or None, 0, group)",
    "reducescatter": "reduce_scatter_single(y, x, group=group)",
    "reducescatter/lists": "reduce_scatter(y, xs, group=group)",
    "send": "send({}, partner, group)",
    "recv": "recv({}, partner, group)",
    "isend": "isend({}, partner, group)",
    "irecv": "irecv({}, partner, group)",
    "wait": "for request in {}: request.wait()",
}

# On a stream, two ranks that each receive first would wait for ever, unless in one batch.
_BATCHED = {
    "isend": "P2POp(isend, {}, partner, group)",
    "irecv": "P2POp(irecv, {}, partner, group)",
    "wait": "for request in batch_isend_irecv({}): request.wait()",
}


class TorchDistributed(Library):
    takes_arrays = False

    @staticmethod
    def load(spec: ProgramSpec) -> str:
        import torch.distributed

        importlib.import_module(DEVICES[spec.device])  # It may register the back end.
        backend, dist = _backend(spec), torch.distributed
        title = backend_title(backend)
        if backend == "commlib":
            importlib.import_module("commlib.torch_distributed")
        if not (dist.is_available() and dist.is_backend_available(backend)):
            raise ImportError(f"PyTorch {torch.__version__} was built without {title}")
        return f"{title} of PyTorch {torch.__version__}"

    def __init__(self, spec: ProgramSpec) -> None:
        import torch.distributed as dist

        self.rank, self.size, self.local_rank = spec.torch_place()
        Tensors(spec.device, self.local_rank)  # A group takes the current device.
        if dist.is_initialized():
            self._group = dist.new_group(backend=_backend(spec))
        else:
            dist.init_process_group(
                _backend(spec), spec.store, rank=self.rank, world_size=self.size
            )
            self._group = None
        self.calls = _CALLS if spec.device == "cpu" else _CALLS | _BATCHED
        self.names = members(
            dist,
            "all_gather all_reduce all_to_all_single barrier broadcast gather reduce "
            "reduce_scatter scatter send recv isend irecv P2POp batch_isend_irecv",
        )
        self.names["group"] = self._group
        for name, older in [
            ("all_gather_single", "all_gather_into_tensor"),
            ("reduce_scatter_single", "reduce_scatter_tensor"),
        ]:
            self.names[name] = getattr(dist, name, None) or getattr(dist, older)

    def close(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group(self._group)


def _backend(spec: ProgramSpec) -> str:
    return spec.library.partition(":")[2]
