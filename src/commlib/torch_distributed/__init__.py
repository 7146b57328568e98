"""commlib as a back end of `torch.distributed`. docs/pytorch.md describes it.

torch.distributed.init_process_group("commlib")  # PyTorch imports this package itself
"""

import sys

from commlib.training.requirements import require

__all__ = ["register", "shrink"]


def register() -> None:
    """Make the back end known to PyTorch. Importing this package has done so already."""
    import torch.distributed as dist

    if not dist.is_available():
        raise ImportError("this build of PyTorch has no torch.distributed: install one that has")
    from commlib.torch_distributed.creation import register_backend

    register_backend()


def _is_run_as_command() -> bool:
    """Return whether Python is importing this package on its way to `__main__.py`."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].endswith(__name__)


# The command must not import PyTorch. That takes seconds, and with OMP_PROC_BIND or KMP_AFFINITY
# it binds the process to one CPU, which the program that replaces the process would inherit.
if not _is_run_as_command():
    # Before 2.7, PyTorch frees a Work that was written in Python while C++ still waits for it.
    require("torch", "2.7", conda="pytorch", pip="torch")
    register()

    from commlib.torch_distributed.recovery import shrink
