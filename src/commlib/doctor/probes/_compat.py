"""Every use of a framework's private names by the probes."""

from typing import Any

from commlib._util.compat import PrivateNames


def accelerator_type(torch: Any) -> str:
    """Return the type of device that this build of PyTorch is for, or else "cpu"."""
    return str(PrivateNames("torch", "2.5 to 2.14").get(torch._C, "_get_accelerator")().type)
