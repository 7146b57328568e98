"""What the compiled methods for messages need from Python."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from commlib import _core
from commlib.communicator import devices
from commlib.communicator.waiting import wait_all

OBJECT = np.dtype(object)
# The ways in which `pickle` refuses an object.
PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)


class MessageInfo(NamedTuple):
    """A message that `Communicator.probe` has found.

    Attributes:
        src: The rank that sent it.
        tag: The tag that the sender gave.
        dtype: The NumPy dtype of its tensor. It equals `object` for a message of `send_object`.
        shape: The shape of its tensor, and empty for an object.
    """

    src: int
    tag: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def sendrecv_as_batch(
    comm: _core.Communicator,
    x: Any,
    dst: int | None,
    out: Any,
    src: int | _core.Wildcard | None,
    tag: int = 0,
) -> Any:
    """`sendrecv` for tensors on a device, whose two messages must be launched together."""
    if dst is not None and src is not None and _is_cuda(x) and _is_cuda(out):
        x = _core.apart_from(x, out)
    receive = send = None
    comm._start_batch()
    try:
        receive = None if src is None else comm.irecv(out, src, tag)
        send = None if dst is None else comm.isend(x, dst, tag)
    except BaseException:
        if receive is not None:
            receive.cancel()
        raise
    finally:
        comm._end_batch()
    received, _ = wait_all([receive, send])
    return out if src is None else received


def _is_cuda(x: Any) -> bool:
    return devices.is_on_gpu(x) and not devices.is_foreign(x)
