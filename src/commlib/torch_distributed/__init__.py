"""commlib as a back end of `torch.distributed`. docs/torch-distributed.md describes it.

import commlib.torch_distributed  # PyTorch 2.14 and later find it without this line

torch.distributed.init_process_group("commlib")
"""

from commlib.training.requirements import require

# Before 2.7, PyTorch frees a Work that was written in Python while C++ still waits for it.
require("torch", "2.7", conda="pytorch", pip="torch")

__all__ = ["register", "shrink"]


def register() -> None:
    """Make the back end known to PyTorch. Importing this package has done so already."""
    import torch.distributed as dist

    if not dist.is_available():
        raise ImportError("this build of PyTorch has no torch.distributed: install one that has")
    from commlib.torch_distributed.creation import register_backend

    register_backend()


register()

from commlib.torch_distributed.recovery import shrink  # noqa: E402
