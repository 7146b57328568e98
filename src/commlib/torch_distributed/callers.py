"""Two things that PyTorch does not tell a process group written in Python.

They are read from the frames of its functions that call the group, which changes nothing in
PyTorch, and works however the program has imported those functions.
"""

import sys
from typing import Any

from torch.distributed import P2POp, distributed_c10d

_MOST_FRAMES = 10


def backend_of_each_device() -> dict[str, str] | None:
    """Return the back-end string of the group that is being made, as {"cpu": "gloo", ...}."""
    config = _variable("_new_process_group_helper", "backend_config")
    return None if config is None else dict(config.get_device_backend_map())


def current_batch() -> list[P2POp] | None:
    """Return the argument of `batch_isend_irecv`, if that is what posts this message.

    Some releases, 2.7 and 2.10 among them, coalesce only for a group that is not of a subclass.
    """
    batch: list[P2POp] | None = _variable("batch_isend_irecv", "p2p_op_list")
    return batch


def _variable(function: str, name: str) -> Any:
    frame = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame.f_code.co_name == function and frame.f_globals is vars(distributed_c10d):
            return frame.f_locals.get(name)
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None
